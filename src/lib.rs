//! Fused GPU communication kernels in Rust, over NCCL's symmetric memory.
//!
//! This crate is the host interface, with the ready-made kernels embedded. Device code is in
//! [`kernels`], and `symfuse-builder` compiles it to PTX.
//!
//! ```
//! use symfuse::{CollectiveOptions, Collectives, Options, Sum, World, bf16};
//!
//! // On GPUs: `World::gpu(&[0, 1], &Options::new())`.
//! let world = World::cpu(2, &Options::new())?;
//! let sums = world.each(|comm| {
//!     let (mut send, mut recv) = (comm.alloc(3)?, comm.alloc(3)?);
//!     let collectives = Collectives::new(comm, &CollectiveOptions::new())?;
//!     send.write(&[1.0, 2.0, 3.0].map(bf16::from_f32))?;
//!     collectives.all_reduce(&send, &mut recv, Sum)?;
//!     recv.read()
//! })?;
//! assert_eq!(sums[1], [2.0, 4.0, 6.0].map(bf16::from_f32));
//! # Ok::<(), symfuse::Error>(())
//! ```

pub use symfuse_host::*;
pub use symfuse_kernels as kernels;
pub use symfuse_kernels::{Element, F8E4M3, F8E5M2, Fault, FaultKind, bf16, f16};

/// Compiles and runs the examples in the manual.
#[cfg(doctest)]
#[doc = concat!(
    include_str!("../README.md"),
    include_str!("../docs/device-api.md"),
    include_str!("../docs/host-api.md"),
    include_str!("../docs/collectives.md"),
    include_str!("../docs/fused-kernels.md"),
    include_str!("../docs/guarantees.md"),
)]
struct Manual;
