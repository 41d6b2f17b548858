//! The ready-made collectives. They use only what a program's own kernels can: the device API, and an
//! [`Executor`](symfuse_host::Executor)'s checked calls.
//!
//! ```
//! use symfuse_collectives::{CollectiveOptions, Collectives, Sum};
//! use symfuse_host::{Options, World};
//!
//! // On GPUs: `World::gpu(&[0, 1, 2, 3], &Options::new())`.
//! let world = World::cpu(4, &Options::new())?;
//! let sums = world.each(|comm| {
//!     let mut data = comm.alloc::<f32>(1000)?;
//!     let collectives = Collectives::new(comm, &CollectiveOptions::new())?;
//!     data.write(&[comm.rank() as f32; 1000])?;
//!     collectives.all_reduce_in_place(&mut data, Sum)?;
//!     data.read()
//! })?;
//! assert_eq!(sums, vec![vec![6.0; 1000]; 4]);
//! # Ok::<(), symfuse_host::Error>(())
//! ```

mod algorithm;
mod calls;
mod collective;
mod collectives;
mod fused;
mod group;
mod loading;
mod lsa;
mod methods;
mod operator;
mod options;
mod plain;
mod raw;
mod scratch;
mod set_up;
mod tuning;

pub use algorithm::{Algorithm, BufferKind};
pub use calls::Calls;
pub use collective::Collective;
pub use collectives::Collectives;
pub use fused::{NormElement, NormWeight, Normed, RmsNorm, ScaledElement};
pub use group::{Group, group};
pub use num_complex::Complex;
pub use operator::{Average, Operator, PreMulSum};
pub use options::CollectiveOptions;
pub use raw::RawCall;
use symfuse_host::{Ptx, include_ptx};
pub use symfuse_kernels::{Max, Min, Product, ReduceOp, Sum};
pub use tuning::Plan;
#[doc(hidden)]
pub use tuning::file as tuning_file;

/// The kernels of the plain collectives, whose entries `symfuse_kernels.h` describes.
pub static PTX: Ptx = include_ptx!("symfuse");

/// The fused kernels, for sm_80 and sm_90. Later GPUs run those of sm_90.
pub static FUSED_PTX: Ptx = include_ptx!("fused");
