//! Small values that the blocks of one grid pass each other.
//!
//! A slot is a [packet](super::mailbox) whose stamp is 1. Launches use two banks of slots in turn,
//! and each wipes the other bank for the next. The top bit of a counter tells whose turn it is: what
//! the blocks add to it on opening comes to that bit, so it flips only with the last of them.

use bytemuck::Pod;

use crate::abi::{self, PACKET_BYTES};
use crate::arch::pack::{from_word, into_word};
use crate::arch::{memory, thread, trace};
use crate::coop::{Block, Coop};
use crate::fault::{self, FaultKind, Timeout};
use crate::memory::comm::DevComm;
use crate::sync::call_check::NOBODY;
use crate::sync::deadline::Deadline;
use crate::sync::grid::{TURN, share_of_turn};

const POSTED: u64 = 1 << 32;

/// This rank's notice board: slots that are empty at the start of a kernel, in which any thread can
/// post up to 8 bytes for any other. That takes one trip to memory, where a grid-wide sync takes three.
///
/// It suits a row that several blocks share. It orders no other accesses. The host asks for one
/// with `Requirements::board_slots`.
#[derive(Debug)]
pub struct Board {
    comm: abi::DevComm,
    bank: u32,
}

impl Board {
    /// Opens it, and syncs the block. The block's first thread waits for a trip to memory.
    ///
    /// # Safety
    ///
    /// - `comm` is the one that this kernel was launched with.
    /// - Every thread of the grid makes the call once.
    /// - All blocks can run at the same time, and no other kernel is using this board.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    #[track_caller]
    pub unsafe fn open(&DevComm(comm): &DevComm) -> Self {
        let _line = trace::line();
        let (block, share) = (Block::this(), share_of_turn());
        // SAFETY: a communicator with slots has the counter, the whole block is here, and nobody uses the other bank.
        unsafe {
            let asks = block.thread_rank() == 0 && comm.board_slots > 0;
            let board =
                Self { comm, bank: block.sync_all(!asks || memory::add_to_flag(comm.board(), share) >= TURN).into() };
            // The last threads are the likeliest to be idle.
            let (each, from_end) =
                (comm.board_slots.div_ceil(block.count().max(1)), block.size() - 1 - block.thread_rank());
            let mut slot = block.index() * each + from_end;
            while slot < comm.board_slots.min((block.index() + 1) * each) {
                thread::keep_rolled();
                memory::store_packet(board.address(1, slot), [0; 2]);
                slot += block.size();
            }
            board
        }
    }

    /// Fills a slot. Each may be filled once in a kernel.
    #[inline(always)]
    #[track_caller]
    pub fn post<V: Pod>(&self, slot: u32, value: V) {
        let _line = trace::line();
        if self.has(slot) {
            let word = into_word(value);
            // SAFETY: the slot exists.
            unsafe { memory::store_packet(self.address(0, slot), [POSTED | word & 0xffff_ffff, POSTED | word >> 32]) }
        }
    }

    /// Waits until a slot is filled.
    ///
    /// # Errors
    ///
    /// [`Timeout`], on this thread alone. [`Coop::all_ok`] lets a group agree on the outcome.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    #[track_caller]
    pub fn read<V: Pod>(&self, slot: u32) -> Result<V, Timeout> {
        let _line = trace::line();
        let mut deadline = Deadline::default();
        if !self.has(slot) {
            return Err(Timeout);
        }
        loop {
            thread::keep_rolled();
            // SAFETY: the slot exists, and `comm` is live.
            unsafe {
                let [low, high] = memory::load_packet(self.address(0, slot));
                if low & high & POSTED != 0 {
                    return Ok(from_word(low & 0xffff_ffff | high << 32));
                }
                if deadline.has_passed(&self.comm, NOBODY) {
                    fault::raise_to(self.comm.fault_sink, FaultKind::EmptySlot, [slot.into(), 0]);
                    return Err(Timeout);
                }
            }
        }
    }

    #[inline(always)]
    fn has(&self, slot: u32) -> bool {
        let slots = self.comm.board_slots;
        if slot >= slots {
            // SAFETY: `comm` is live.
            unsafe { fault::raise_to(self.comm.fault_sink, FaultKind::BoardSlot, [slot.into(), slots.into()]) };
        }
        slot < slots
    }

    /// A slot in the bank of this launch, or of the next.
    #[inline(always)]
    fn address(&self, launches_ahead: u32, slot: u32) -> u64 {
        let bank = self.bank ^ launches_ahead;
        self.comm.board() + u64::from(abi::BOARD_HEAD_BYTES + (bank * self.comm.board_slots + slot) * PACKET_BYTES)
    }
}
