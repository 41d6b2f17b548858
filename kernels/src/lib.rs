//! Primitives for GPU kernels that reduce and copy across ranks, over NCCL's symmetric memory.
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
//! # The contract of the primitives
//!
//! The primitives are [`lsa_reduce_sum_copy`] and NCCL's fourteen other names for reducing and copying.
//! Types cannot prove what another rank does, so they are `unsafe`. The caller ensures that:
//!
//! 1. Every thread of the group makes the call, with the same arguments.
//! 2. Each side has at least one pointer. A closure gives the same pointer for the same index.
//! 3. Every pointer is aligned for its element and valid for `count` elements on this rank.
//! 4. A destination is either exactly a source, or overlaps no source and no other destination.
//! 5. Nobody else writes a source, or touches a destination, during the call. The primitives do not
//!    synchronise, and any thread of the group may handle any element. So put [`Coop::sync`]
//!    between a call and other use of its memory, or an [`LsaBarrier`] if other ranks are involved.

#![no_std]
#![cfg_attr(target_arch = "nvptx64", feature(asm_experimental_arch))]

#[cfg(not(target_arch = "nvptx64"))]
extern crate std;

// The layers, lowest first: abi, arch, types, math, print, fault, checks, coop, memory, reduce, sync, kernel, support, all_reduce.
#[doc(hidden)]
pub mod abi;
pub mod all_reduce;
mod arch;
mod checks;
mod coop;
mod fault;
mod kernel;
pub mod math;
mod memory;
mod print;
mod reduce;
mod support;
mod sync;
mod types;

pub use bytemuck;
pub use float8::{F8E4M3, F8E5M2};
pub use half::{bf16, f16};

pub use self::arch::order::{Order, Scope};
pub use self::arch::unroll::{keep_rolled, pinned};
pub use self::coop::{Ballot, Block, Coop, Thread, Tile, Unrolled, Warp, WarpSpan, WholeWarp};
pub use self::fault::{Fault, FaultKind, Timeout};
#[cfg(not(target_arch = "nvptx64"))]
#[doc(hidden)]
pub use self::kernel::export;
pub use self::kernel::use_all_registers;
pub use self::memory::atomic::{Atomic, fence};
pub use self::memory::comm::DevComm;
pub use self::memory::multimem::{MulticastPtr, Multimem, MultimemCopy, MultimemHandle, MultimemSum};
pub use self::memory::operand::{Destination, FromFn, Source, Strided, from_fn, strided, strided_bytes};
pub use self::memory::pointer::GlobalPtr;
pub use self::memory::shared::SharedMemory;
pub use self::memory::slice::{Slice, SliceMut};
pub use self::memory::team::Team;
pub use self::memory::window::{Peers, SymPtr, Window};
pub use self::reduce::core_loop::Turn;
#[cfg(not(symfuse_lacks = "bulk_copy"))]
pub use self::reduce::core_loop::bulk::lsa_bulk_copy;
pub use self::reduce::fill::fill;
pub use self::reduce::fragment::{FRAGMENT_LEN, Fragment};
pub use self::reduce::hooks::{Hooks, hooks, lsa_reduce_map_copy};
pub use self::reduce::prefetch::prefetch;
pub use self::reduce::primitives::*;
pub use self::support::parts::{FENCED, Parts, TO_ALL};
pub use self::sync::barrier::LsaBarrier;
pub use self::sync::board::Board;
pub use self::sync::dense::DenseMailbox;
pub use self::sync::failure::poison;
pub use self::sync::grid::GridBarrier;
pub use self::sync::mailbox::{Flow, Mailbox, Shots};
pub use self::sync::overlap::{await_earlier_kernels, let_next_kernel_start};
pub use self::sync::phases::PhaseBarrier;
pub use self::sync::ring::{Ring, Rings, Share, Span};
pub use self::sync::signal::{Signal, Signals};
pub use self::types::average::SumOver;
pub use self::types::count::Count;
pub use self::types::element::{Element, ElementType};
pub use self::types::float::{div, mul_add, sqrt};
pub use self::types::op::{Max, Min, Op, Product, Sum, SumInF32};
pub use self::types::reduce_op::ReduceOp;
#[cfg(not(target_arch = "nvptx64"))]
pub use self::{
    kernel::{Kernel, export::ParameterKind},
    support::SupportKernels,
};

/// What this crate's macros expand to.
#[doc(hidden)]
pub mod __macros {
    pub use crate::arch::unroll::inlined;
    #[cfg(not(target_arch = "nvptx64"))]
    pub use crate::fault::report_violations;
    pub use crate::kernel::KernelResult;
    #[cfg(target_arch = "nvptx64")]
    pub use crate::kernel::mark_max_threads;
    pub use crate::print::print;
}
