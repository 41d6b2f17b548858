//! Copies of evenly spaced parts, such as those to and from staging memory.

use bytemuck::{Pod, Zeroable};

use crate::arch::thread;
use crate::arch::unroll::inlined;
use crate::coop::Block;
use crate::fault::Timeout;
use crate::memory::comm::DevComm;
use crate::memory::pointer::GlobalPtr;
use crate::memory::team::Team;
use crate::memory::window::SymPtr;
use crate::reduce::core_loop::Turn;
use crate::sync::barrier::LsaBarrier;
use crate::sync::overlap::await_earlier_kernels;
use crate::types::element::Element;
use crate::types::op::Sum;

/// A flag of [`Parts`]: the data goes to `to` on every rank of the LSA team, not only on this one.
pub const TO_ALL: u32 = 1;
/// A flag of [`Parts`]: the copy touches peers' memory, so it runs between barriers.
pub const FENCED: u32 = 4;

/// Evenly spaced parts of global memory, and where they go. A step may span ranks, so that each part is on another.
#[doc(alias = "symfuseParts")]
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Parts {
    /// The address of the first part.
    pub from: u64,
    /// The bytes from one part to the next.
    pub from_step: u64,
    /// Where the first part goes. Without [`TO_ALL`] it may be [any address](SymPtr::local_only).
    pub to: SymPtr<u8>,
    /// The bytes from there to where the next goes.
    pub to_step: u64,
    /// The elements in a part.
    pub count: u64,
    /// The elements in all parts together: the last ones may be short.
    pub total: u64,
    /// How many parts there are.
    pub parts: u32,
    /// [`TO_ALL`] and [`FENCED`].
    pub flags: u32,
}

impl Parts {
    /// Copies parts whose elements are bytes. It is a whole kernel's body.
    ///
    /// # Errors
    ///
    /// [`Timeout`] if a rank is missing, or an [earlier launch](DevComm::inheriting_failure) has failed.
    ///
    /// # Safety
    ///
    /// Every thread of the grid makes the call, and the parts keep the
    /// [contract of the primitives](crate#the-contract-of-the-primitives). With [`FENCED`] all ranks
    /// launch the same grid, and there is a barrier for each block.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub unsafe fn copy(self, comm: &DevComm) -> Result<(), Timeout> {
        let block = Block::this();
        let to_ranks = if self.flags & TO_ALL != 0 { comm.lsa_team() } else { Team::new(1, 0, 1) };
        // SAFETY: the same contract.
        unsafe {
            let mut work = inlined(
                #[inline(always)]
                |()| {
                    self.for_own_parts::<u8>(
                        comm,
                        #[inline(always)]
                        |turn, from, to, count| turn.reduce_copy(block, from, to.over(to_ranks), Sum, count),
                    );
                },
            );
            await_earlier_kernels(comm);
            if self.flags & FENCED == 0 {
                return comm.inheriting_failure(
                    #[inline(always)]
                    || work(()),
                );
            }
            LsaBarrier::open(block, comm, block.index()).around(
                #[inline(always)]
                || work(()),
            )
        }
    }

    /// Calls `visit(turn, from, to, count)` for each part that this block works on, with its [`Turn`] among
    /// the blocks that share the part.
    ///
    /// The blocks are dealt out to the parts, so that all parts move at once. Each rank starts at its own.
    #[inline(always)]
    pub fn for_own_parts<T: Element>(self, comm: &DevComm, visit: impl Fn(Turn, GlobalPtr<T>, SymPtr<T>, u64)) {
        let (blocks, parts) = (Block::this().count().max(1), self.parts.max(1));
        let (turns, mut task) = ((blocks / parts).max(1), Block::this().index());
        while task < turns * parts {
            thread::keep_rolled();
            let part = u64::from((task + comm.lsa_team().rank()) % parts);
            let count = self.total.saturating_sub(part * self.count).min(self.count);
            let from = GlobalPtr::new(self.from + part * self.from_step);
            if count > 0 {
                visit(Turn { index: task / parts, of: turns }, from, self.to.add(part * self.to_step).cast(), count);
            }
            task += blocks;
        }
    }
}
