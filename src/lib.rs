//! Fused GPU communication kernels in Rust, over NCCL's symmetric memory.
//!
//! This crate is the host interface. Device code is in [`kernels`], and `symfuse-builder` compiles it to PTX.
//! The default feature `collectives` adds the ready-made collectives, and `moe` a mixture of experts' dispatch and combine.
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

#[cfg(feature = "collectives")]
pub use symfuse_collectives::{
    self as collectives, Algorithm, Average, BufferKind, Calls, Collective, CollectiveOptions, Collectives, Complex,
    Group, NormElement, NormWeight, Normed, Operator, Plan, PreMulSum, RawCall, RmsNorm, ScaledElement, group,
};
pub use symfuse_host::*;
pub use symfuse_kernels as kernels;
pub use symfuse_kernels::{
    Element, ElementType, F8E4M3, F8E5M2, Fault, FaultKind, Max, Min, Product, ReduceOp, Sum, bf16, f16,
};
#[cfg(feature = "moe")]
pub use symfuse_moe as moe;

/// Compiles and runs the examples in the manual.
#[cfg(doctest)]
#[doc = concat!(
    include_str!("../README.md"),
    include_str!("../docs/device-api.md"),
    include_str!("../docs/toolbox.md"),
    include_str!("../docs/simulator.md"),
    include_str!("../docs/host-api.md"),
    include_str!("../docs/collectives.md"),
    include_str!("../docs/fused-kernels.md"),
    include_str!("../docs/guarantees.md"),
)]
struct Manual;

#[cfg(all(doctest, feature = "moe"))]
#[doc = include_str!("../docs/moe.md")]
struct MoeManual;
