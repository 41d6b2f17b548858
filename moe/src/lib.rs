//! Mixture-of-experts dispatch and combine within a node, and an all-to-all whose counts are in device memory. They use
//! only what a program's own kernels can: the device API, and an [`Executor`](symfuse_host::Executor)'s checked calls.
//!
//! ```
//! use symfuse_host::{Options, World};
//! use symfuse_kernels::ElementType;
//! use symfuse_moe::{Layout, Moe, MoeOptions, Received, Results, Routes, Shape, Tokens};
//!
//! // On GPUs: `World::gpu(&[0, 1], &Options::new())`.
//! let sums = World::cpu(2, &Options::new())?.each(|comm| {
//!     let shape = Shape { max_tokens: 1, hidden: 3, experts: 4, top_k: 2 };
//!     let moe = Moe::new(comm, &MoeOptions::new(shape, Layout::ByExpert).element(ElementType::F32))?;
//!     let (mut token, mut ids, mut weights) = (comm.alloc_local(3)?, comm.alloc_local(2)?, comm.alloc_local(2)?);
//!     token.write(&[1.0f32, 2.0, 3.0])?;
//!     ids.write(&[3i32, 0])?;
//!     weights.write(&[0.5, 1.5])?;
//!
//!     let (mut rows, mut origins) = (comm.alloc_local::<f32>(moe.max_rows() * 3)?, comm.alloc_local(moe.max_rows())?);
//!     let (mut counts, mut offsets) = (comm.alloc_local(2)?, comm.alloc_local(3)?);
//!     let received = Received::by_expert(&mut rows, &mut counts, &mut offsets, &mut origins);
//!     moe.dispatch(Tokens::new(&token), Routes::new(&ids), received)?;
//!     // The experts would work on the rows here.
//!     moe.combine(Results::by_expert(&rows, &offsets, &origins), Routes::new(&ids).weights(&weights), &mut token)?;
//!     token.read()
//! })?;
//! assert_eq!(sums[1], [2.0, 4.0, 6.0]);
//! # Ok::<(), symfuse_host::Error>(())
//! ```

mod all_to_all;
mod arguments;
mod calls;
mod channel;
mod checks;
mod grid;
mod moe;
mod options;

pub use all_to_all::{AllToAll, AllToAllOptions};
pub use arguments::{Integer, Received, Results, Routes, Tokens};
pub use calls::on_stream::MoeCalls;
pub use moe::Moe;
pub use options::{Layout, MoeOptions, Shape};
use symfuse_host::{Ptx, include_ptx};
pub use symfuse_moe_kernels::{MAX_EXPERTS, MAX_TOP_K, SCALE_GROUP};

/// The kernels, for sm_80 and sm_90. Later GPUs run those of sm_90.
pub static PTX: Ptx = include_ptx!("moe");
