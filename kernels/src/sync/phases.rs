//! A barrier whose two halves may be in different kernels.
//!
//! An arrival is a word with the phase's number and the hash of the launch's [signature](call_check), so a peer in
//! another call seems not to have come. A peer may be a phase ahead, so it has two such words.

use crate::abi;
use crate::arch::{memory, thread, trace};
use crate::coop::{Block, Coop};
use crate::fault::{self, FaultKind, Timeout};
use crate::memory::comm::DevComm;
use crate::memory::window::SymPtr;
use crate::sync::call_check::{self, NOBODY};
use crate::sync::deadline::Deadline;
use crate::sync::diagnosis::give_up;

/// A block's last arrival and, until that is awaited, its launch's [`mark`] have a cache line. The peers' arrivals follow.
const LINE_BYTES: u32 = 128;
const WORD_BYTES: u32 = 8;

/// Unlike an arrival's hash, it does not change with a call that is refused between two kernels.
#[inline(always)]
fn mark(comm: &abi::DevComm) -> u64 {
    call_check::signed(comm.signature.hash, 0)
}

/// A barrier between the blocks of one index on all ranks of the LSA team, for work that is sent in one kernel and
/// received in another. An [`arrive`](Self::arrive) and its wait are one phase.
///
/// It also says which of two banks of your own scratch memory is free, so a kernel that sends through them need not first
/// meet its peers. Any block may write to any rank's [`next_bank`](Self::next_bank). Once this rank's blocks have all
/// waited for the phase, its later kernels read all that as the [`last_bank`](Self::last_bank), up to the next arrival.
///
/// Every phase carries the signature of a checked launch, the state is in device
/// memory, and waits end as an [`LsaBarrier`](crate::LsaBarrier)'s do.
#[derive(Debug)]
pub struct PhaseBarrier {
    comm: abi::DevComm,
    /// The block's state on rank 0.
    address: u64,
    /// The last arrival.
    word: u64,
    hash: u32,
    /// Whether this thread has found the rank failed since the last vote.
    has_failed: bool,
}

impl PhaseBarrier {
    /// The memory that each block's barrier takes on each of `ranks` ranks.
    #[inline(always)]
    pub const fn bytes(ranks: u32) -> u64 {
        (LINE_BYTES + (2 * WORD_BYTES * ranks).next_multiple_of(LINE_BYTES)) as u64
    }

    /// Opens this block's barrier between two phases, and syncs the block.
    ///
    /// # Errors
    ///
    /// [`Timeout`] on every thread of the block, if this rank has failed. It does if the last phase was never awaited.
    ///
    /// # Safety
    ///
    /// - `comm` is the one that this kernel was launched with.
    /// - `state` is a multiple of 128 bytes into a window, where it has the [`bytes`](Self::bytes) for each block. They
    ///   start as zeros, and are used for nothing else.
    /// - Every thread of the block makes this call and every later one, after any
    ///   [`await_earlier_kernels`](crate::await_earlier_kernels). A wait comes between two arrivals.
    /// - Kernels that use the banks have one grid. One with another grid has an even number of phases.
    #[inline(always)]
    #[track_caller]
    pub unsafe fn open(comm: &DevComm, state: SymPtr<u8>) -> Result<Self, Timeout> {
        let _line = trace::line();
        // SAFETY: the same contract.
        unsafe { Self::load(comm, state, false) }
    }

    /// Opens it where an earlier kernel has only arrived, and [waits](Self::wait). Both launches have one signature.
    ///
    /// # Errors
    ///
    /// As for the wait. The rank fails if there is no such arrival.
    ///
    /// # Safety
    ///
    /// As for [`open`](Self::open).
    #[inline(always)]
    #[track_caller]
    pub unsafe fn resume(comm: &DevComm, state: SymPtr<u8>) -> Result<Self, Timeout> {
        let _line = trace::line();
        // SAFETY: the same contract.
        let mut barrier = unsafe { Self::load(comm, state, true) }?;
        barrier.wait().map(|()| barrier)
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    unsafe fn load(&DevComm(comm): &DevComm, state: SymPtr<u8>, is_in_phase: bool) -> Result<Self, Timeout> {
        let block = Block::this();
        let state = state.add(u64::from(block.index()) * Self::bytes(comm.resources.lsa_size));
        let saved = state.local() as u64;
        trace::claim(saved, "phase barrier", block.index(), block.thread_rank());
        // SAFETY: the same contract. The state is stored only after the vote.
        unsafe {
            let [word, opener] = [0, WORD_BYTES].map(|offset| memory::load_bits(saved + u64::from(offset), 8));
            let (hash, has_failed) = (call_check::hash(&comm, saved), fault::has_failed(comm.fault_sink));
            trace::join_call(hash);
            if block.sync_all(!has_failed & (opener == if is_in_phase { mark(&comm) } else { 0 })) {
                return Ok(Self { comm, address: state.on_first_rank(), word, hash, has_failed: false });
            }
            core::hint::cold_path();
            fault::raise_to(comm.fault_sink, FaultKind::PhaseOrder, [word >> 32, block.index().into()]);
            Err(Timeout)
        }
    }

    /// The bank, 0 or 1, that no rank reads until after the next phase.
    #[inline(always)]
    pub fn next_bank(&self) -> u32 {
        1 - self.last_bank()
    }

    /// The bank that was written before the last arrival.
    #[inline(always)]
    pub fn last_bank(&self) -> u32 {
        (self.word >> 32) as u32 % 2
    }

    /// A whole phase. What any rank's block did before it, all see after it.
    ///
    /// # Errors
    ///
    /// [`Timeout`], on every thread of the block.
    #[inline(always)]
    #[track_caller]
    pub fn sync(&mut self) -> Result<(), Timeout> {
        let _line = trace::line();
        self.arrive();
        self.wait()
    }

    /// Begins a phase: publishes the block's earlier accesses, and tells the peers. A rank that has failed tells nobody.
    #[inline(always)]
    #[track_caller]
    pub fn arrive(&mut self) {
        let _line = trace::line();
        self.signal::<true>();
    }

    /// The same with no fence. At the start of a kernel it shows that this rank's earlier kernels have ended.
    #[inline(always)]
    #[track_caller]
    pub fn arrive_relaxed(&mut self) {
        let _line = trace::line();
        self.signal::<false>();
    }

    /// Ends a phase: waits for every peer's arrival, and sees what it published. It then lets the next kernel start, if the
    /// communicator [allows that](DevComm::allows_overlap).
    ///
    /// # Errors
    ///
    /// [`Timeout`], on every thread of the block.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    #[track_caller]
    pub fn wait(&mut self) -> Result<(), Timeout> {
        let _line = trace::line();
        let (block, mut has_come, mut gone) = (Block::this(), !self.has_failed, NOBODY);
        self.for_own_peers(
            #[inline(always)]
            |peer| has_come = has_come && self.await_arrival(peer, &mut gone),
        );
        // SAFETY: the whole block is here, by the contract of `open`, and after the vote no thread waits.
        unsafe {
            if !block.sync_all(has_come & (gone == NOBODY)) {
                // It is blamed only now, as it may have given up for a peer that has never come.
                if gone != NOBODY {
                    let rank = self.comm.world_rank_of(gone);
                    fault::raise_to(self.comm.fault_sink, FaultKind::PeerFailed, [rank.into(), 0]);
                }
                return Err(Timeout);
            }
            if block.thread_rank() == 0 {
                memory::store_bits(self.saved() + u64::from(WORD_BYTES), 8, 0);
                call_check::count_call(&self.comm);
            }
        }
        DevComm(self.comm).order_aliases();
        if DevComm(self.comm).allows_overlap() {
            thread::let_next_kernel_start();
        }
        Ok(())
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn signal<const RELEASE: bool>(&mut self) {
        let (block, own) = (Block::this(), self.comm.resources.lsa_rank);
        self.word = (self.word >> 32).wrapping_add(1) << 32 | u64::from(self.hash);
        if RELEASE {
            DevComm(self.comm).order_aliases();
        }
        // SAFETY: the whole block is here, by the contract of `open`, and every rank has the state.
        unsafe {
            block.sync();
            if RELEASE && block.thread_rank() + 1 < self.comm.resources.lsa_size.max(2) {
                self.has_failed = fault::has_failed_at_fence(self.comm.fault_sink);
            }
            if !self.has_failed {
                self.for_own_peers(|peer| memory::store_word(self.arrival(peer, own), self.word));
            }
            if block.thread_rank() == 0 {
                memory::store_bits(self.saved(), 8, self.word);
                memory::store_bits(self.saved() + u64::from(WORD_BYTES), 8, mark(&self.comm));
            }
        }
    }

    /// Reports why, if it does not come. A peer that has come and then failed is `gone`, and may have poisoned what this
    /// block would use.
    #[inline(always)]
    fn await_arrival(&self, peer: u32, gone: &mut u32) -> bool {
        let (comm, mut deadline) = (&self.comm, Deadline::default());
        // SAFETY: the word is in this rank's state, `comm` is live, and a signed launch has a call check.
        unsafe {
            loop {
                thread::keep_rolled();
                let failure = if call_check::is_signed(comm) { call_check::failure_flag(comm, peer) } else { 0 };
                if memory::load_word(self.arrival(comm.resources.lsa_rank, peer)) == self.word {
                    *gone = if failure == 0 { *gone } else { peer };
                    return true;
                }
                if deadline.is_time_to_look()
                    && (deadline.look(comm, peer, true) || call_check::has_broken_off(comm, peer))
                {
                    core::hint::cold_path();
                    give_up(comm, Block::this().index(), peer);
                    return false;
                }
            }
        }
    }

    /// Visits this thread's share of the peers, starting after this rank.
    #[inline(always)]
    fn for_own_peers(&self, mut visit: impl FnMut(u32)) {
        let (block, abi::Window { lsa_rank: own, lsa_size: ranks, .. }) = (Block::this(), self.comm.resources);
        let mut ahead = own + 1 + block.thread_rank();
        while ahead < own + ranks {
            thread::keep_rolled();
            visit(ahead.min(ahead.wrapping_sub(ranks)));
            ahead += block.size();
        }
    }

    #[inline(always)]
    fn saved(&self) -> u64 {
        self.comm.resources.on_rank(self.address, self.comm.resources.lsa_rank)
    }

    /// Where `sender`'s arrival at the last phase is on `owner`.
    #[inline(always)]
    fn arrival(&self, owner: u32, sender: u32) -> u64 {
        let offset = LINE_BYTES + (2 * sender + self.last_bank()) * WORD_BYTES;
        self.comm.resources.on_rank(self.address + u64::from(offset), owner)
    }
}
