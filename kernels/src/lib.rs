//! Building blocks for GPU kernels that reduce and copy across ranks, over NCCL's symmetric memory.
//!
//! The same source compiles to PTX and runs on the CPU back end. A complete all-reduce:
//!
//! ```
//! use symfuse_kernels::{Block, DevComm, LsaBarrier, SymPtr, Timeout, kernel, lsa_reduce_sum_copy};
//!
//! kernel! {
//!     /// Each block of each rank sums `share` elements and hands the result to every rank.
//!     #[max_threads(512)]
//!     pub unsafe fn all_reduce(comm: DevComm, data: SymPtr<f32>, share: u64) -> Result<(), Timeout> {
//!         let (block, team) = (Block::this(), comm.lsa_team());
//!         let mine = data.add(u64::from(block.index() * team.size() + team.rank()) * share);
//!         // SAFETY: the shares are disjoint, and the barriers fence them off from other work.
//!         unsafe {
//!             let mut barrier = LsaBarrier::open(block, &comm, block.index());
//!             barrier.sync()?;
//!             lsa_reduce_sum_copy(block, mine.over(team), mine.over(team), share);
//!             barrier.sync()
//!         }
//!     }
//! }
//! ```
//!
//! # The contract of the building blocks
//!
//! Types cannot prove what another rank does, so the blocks are `unsafe`. The caller ensures that:
//!
//! 1. Every thread of the group makes the call, with the same arguments.
//! 2. Each side has at least one pointer. A closure gives the same pointer for the same index.
//! 3. Every pointer is aligned for its element and valid for `count` elements on this rank.
//! 4. A destination is either exactly a source, or overlaps no source and no other destination.
//! 5. Nobody else writes a source, or touches a destination, during the call. The blocks do not
//!    synchronise, and any thread of the group may handle any element. So put [`Coop::sync`]
//!    between a call and other use of its memory, or an [`LsaBarrier`] if other ranks are involved.

#![no_std]
#![cfg_attr(target_arch = "nvptx64", feature(asm_experimental_arch))]

#[cfg(not(target_arch = "nvptx64"))]
extern crate std;

#[doc(hidden)]
pub mod abi;
pub mod all_reduce;
mod arch;
mod average;
mod barrier;
mod blocks;
mod board;
mod checks;
mod comm;
mod coop;
mod count;
mod desk;
mod element;
#[cfg(feature = "entries")]
#[doc(hidden)]
pub mod entries;
mod failure;
mod fault;
mod float;
mod fragment;
mod hooks;
mod kernel;
mod lanes;
mod mailbox;
mod multimem;
mod op;
mod operand;
mod overlap;
mod pack;
mod patience;
mod pointer;
mod reduce_copy;
mod team;
mod unrolled;
mod wide;
mod window;

#[cfg(not(target_arch = "nvptx64"))]
#[doc(hidden)]
pub use arch::cpu::simulator;
pub use average::SumOver;
pub use barrier::LsaBarrier;
pub use blocks::*;
pub use board::Board;
pub use bytemuck;
pub use comm::DevComm;
pub use coop::{Block, Coop, Thread, Tile, Unrolled, Warp, WarpSpan};
pub use count::Count;
pub use element::Element;
pub use failure::poison;
pub use fault::{Fault, FaultKind};
pub use float::{mul_add, sqrt};
pub use float8::{F8E4M3, F8E5M2};
pub use fragment::{FRAGMENT_LEN, Fragment};
pub use half::{bf16, f16};
pub use hooks::{Hooks, hooks, lsa_reduce_map_copy};
#[cfg(not(target_arch = "nvptx64"))]
pub use kernel::Kernel;
pub use mailbox::{Mailbox, Shots};
pub use multimem::{MulticastPtr, Multimem, MultimemCopy, MultimemHandle, MultimemSum};
pub use op::{Max, Min, Op, Product, Sum, SumInF32};
pub use operand::{Destination, FromFn, Source, Strided, from_fn, strided, strided_bytes};
pub use overlap::{await_earlier_kernels, let_next_kernel_start};
pub use patience::Timeout;
#[cfg(not(symfuse_lacks = "bulk_copy"))]
pub use reduce_copy::lsa_bulk_copy;
pub use team::Team;
pub use window::{Peers, SymPtr, Window};
