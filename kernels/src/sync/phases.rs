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
use crate::sync::call_check;
use crate::sync::deadline::Deadline;
use crate::sync::diagnosis::{give_up, have_all_stayed};
use crate::sync::overlap::await_earlier_kernels;

/// Where a block's state has its last arrival, and the [`mark`] of a launch that has left that to another to await.
const ARRIVAL: u64 = 0;
const MARK: u64 = 8;
/// The peers' arrivals start on the next cache line.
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
    /// The block's state on this rank.
    state: u64,
    /// The number of the last phase.
    phase: u32,
    hash: u32,
    /// How many ranks ahead this thread's peer is. The block's last threads have one each, as they are the likeliest to be
    /// idle, and the very last also stores the state.
    step: u32,
    is_in_phase: bool,
    has_waited: bool,
    /// Whether this thread has found the rank failed since the last vote.
    has_failed: bool,
}

impl PhaseBarrier {
    /// The memory that each block's barrier takes on each of `ranks` ranks.
    #[inline(always)]
    pub const fn bytes(ranks: u32) -> u64 {
        (LINE_BYTES + (2 * WORD_BYTES * ranks).next_multiple_of(LINE_BYTES)) as u64
    }

    /// [Awaits earlier kernels](await_earlier_kernels), opens this block's barrier between two phases, and syncs the block.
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
    /// - The block has a thread for each peer, or the rank fails.
    /// - Every thread of the block makes this call before it touches global memory, and makes every later one. A wait
    ///   comes between two arrivals.
    /// - Kernels that use the banks have one grid. One with another grid has an even number of phases.
    #[inline(always)]
    #[track_caller]
    pub unsafe fn open(comm: &DevComm, state: SymPtr<u8>) -> Result<Self, Timeout> {
        let _line = trace::line();
        // SAFETY: the same contract.
        unsafe { Self::load(comm, state, false, || Ok(())) }
    }

    /// The same, with each thread running `check` while the state is loaded. That hides a kernel's first loads, and
    /// those of a test which must pass before the block arrives.
    ///
    /// # Errors
    ///
    /// As there, and if any thread's `check` fails.
    ///
    /// # Safety
    ///
    /// As there.
    #[inline(always)]
    #[track_caller]
    pub unsafe fn open_if(
        comm: &DevComm,
        state: SymPtr<u8>,
        check: impl FnOnce() -> Result<(), Timeout>,
    ) -> Result<Self, Timeout> {
        let _line = trace::line();
        // SAFETY: the same contract.
        unsafe { Self::load(comm, state, false, check) }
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
        let mut barrier = unsafe { Self::load(comm, state, true, || Ok(())) }?;
        barrier.wait()?;
        barrier.save(MARK, 0);
        Ok(barrier)
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    unsafe fn load(
        &DevComm(comm): &DevComm,
        state: SymPtr<u8>,
        is_in_phase: bool,
        check: impl FnOnce() -> Result<(), Timeout>,
    ) -> Result<Self, Timeout> {
        let (block, abi::Window { lsa_rank: own, lsa_size: ranks, .. }) = (Block::this(), comm.resources);
        let state = thread::pinned(state.add(u64::from(block.index()) * Self::bytes(ranks)).local() as u64);
        let step = thread::pinned_32(block.size() - block.thread_rank());
        trace::claim(state, "phase barrier", block.index(), block.thread_rank());
        // SAFETY: the same contract. The state is stored only after the vote.
        unsafe {
            // What needs no memory is worked out while the kernel before still runs.
            thread::keep_work_ahead();
            await_earlier_kernels(&DevComm(comm));
            let [arrival, opener] = [ARRIVAL, MARK].map(|offset| memory::load_bits(state + offset, 8));
            let refusals = if call_check::is_signed(&comm) { call_check::refusals(&comm, own) } else { 0 };
            let failures = fault::failures(comm.fault_sink);
            let is_sound = check().is_ok();
            // No load above is waited for until here.
            let (hash, failures) = (comm.signature.hash ^ thread::pinned_32(refusals), thread::pinned_32(failures));
            let is_in_order = thread::pinned(opener) == if is_in_phase { mark(&comm) } else { 0 };
            let (phase, has_threads) = ((arrival >> 32) as u32, ranks <= block.size() + 1);
            trace::join_call(hash);
            if block.sync_all(is_sound & is_in_order & has_threads & (failures == 0)) {
                let hash = if is_in_phase { arrival as u32 } else { hash };
                return Ok(Self { comm, state, phase, hash, step, is_in_phase, has_waited: false, has_failed: false });
            }
            core::hint::cold_path();
            let (kind, details) = match has_threads {
                true => (FaultKind::PhaseOrder, [phase, block.index()]),
                false => (FaultKind::TooFewThreads, [block.size(), ranks - 1]),
            };
            fault::raise_to(comm.fault_sink, kind, details.map(u64::from));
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
        self.phase % 2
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
    #[inline(always)]
    #[track_caller]
    pub fn wait(&mut self) -> Result<(), Timeout> {
        let _line = trace::line();
        self.await_peers::<true>()
    }

    /// The same, with no promise to see what they published. That is enough at the end of a kernel.
    ///
    /// # Errors
    ///
    /// As there.
    #[inline(always)]
    #[track_caller]
    pub fn wait_relaxed(&mut self) -> Result<(), Timeout> {
        let _line = trace::line();
        self.await_peers::<false>()
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn await_peers<const ACQUIRE: bool>(&mut self) -> Result<(), Timeout> {
        let (comm, peer) = (&self.comm, self.peer());
        // SAFETY: the whole block is here, by the contract of `open`, and after the vote no thread waits.
        unsafe {
            // A peer that has come and then failed may have poisoned what this block would use.
            let is_signed = call_check::is_signed(comm);
            let failure = peer.filter(|_| is_signed).map_or(0, |peer| call_check::failure_flag(comm, peer));
            let has_come = !self.has_failed
                && peer.is_none_or(
                    #[inline(always)]
                    |peer| self.await_arrival::<ACQUIRE>(peer),
                );
            if !Block::this().sync_all(has_come & (thread::pinned(failure) == 0)) {
                // It is blamed only now, as it may have given up for a peer that has never come.
                if let Some(peer) = peer.filter(|_| failure != 0) {
                    fault::raise_to(comm.fault_sink, FaultKind::PeerFailed, [comm.world_rank_of(peer).into(), 0]);
                }
                return Err(Timeout);
            }
            if self.step == 1 && !self.has_waited {
                call_check::count_call(comm);
            }
        }
        (self.is_in_phase, self.has_waited) = (false, true);
        if ACQUIRE {
            DevComm(self.comm).order_aliases();
        }
        if DevComm(self.comm).allows_overlap() {
            thread::let_next_kernel_start();
        }
        Ok(())
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn signal<const RELEASE: bool>(&mut self) {
        let abi::Window { lsa_rank: own, .. } = self.comm.resources;
        (self.phase, self.is_in_phase) = (self.phase.wrapping_add(1), true);
        let arrival =
            self.peer().map_or(0, |peer| self.comm.resources.on_rank(self.arrival_of(own), peer.wrapping_sub(own)));
        let arrival = thread::pinned(arrival);
        if RELEASE {
            DevComm(self.comm).order_aliases();
        }
        // SAFETY: the whole block is here, by the contract of `open`, and every rank has the state.
        unsafe {
            Block::this().sync();
            if RELEASE && self.step < self.comm.resources.lsa_size.max(2) {
                self.has_failed = fault::has_failed_at_fence(self.comm.fault_sink);
            }
            if arrival != 0 && !self.has_failed {
                memory::store_word(arrival, self.word());
            }
        }
        self.save(ARRIVAL, self.word());
    }

    /// Reports why, if it does not come.
    #[inline(always)]
    fn await_arrival<const ACQUIRE: bool>(&self, peer: u32) -> bool {
        let (comm, arrival, mut deadline) = (&self.comm, self.arrival_of(peer), Deadline::default());
        // SAFETY: the word is in this rank's state, and `comm` is live.
        unsafe {
            let has_come =
                || self.word() == if ACQUIRE { memory::load_word(arrival) } else { memory::peek_word(arrival) };
            // With the looks in this loop, all that they need would be worked out before the first poll.
            while !deadline.is_time_to_look() {
                thread::keep_rolled();
                if has_come() {
                    return true;
                }
            }
            core::hint::cold_path();
            while !has_come() {
                thread::keep_rolled();
                if deadline.is_time_to_look()
                    && (deadline.look(comm, peer, !self.has_waited) || call_check::has_broken_off(comm, peer))
                {
                    give_up(comm, Block::this().index(), peer);
                    return false;
                }
            }
            have_all_stayed(comm)
        }
    }

    #[inline(always)]
    fn peer(&self) -> Option<u32> {
        let abi::Window { lsa_rank: own, lsa_size: ranks, .. } = self.comm.resources;
        (self.step < ranks).then(|| (own + self.step).min((own + self.step).wrapping_sub(ranks)))
    }

    #[inline(always)]
    fn word(&self) -> u64 {
        u64::from(self.phase) << 32 | u64::from(self.hash)
    }

    /// Where `sender`'s arrival at the last phase is on this rank.
    #[inline(always)]
    fn arrival_of(&self, sender: u32) -> u64 {
        self.state + u64::from(LINE_BYTES + (2 * sender + self.last_bank()) * WORD_BYTES)
    }

    #[inline(always)]
    fn save(&self, offset: u64, word: u64) {
        if self.step == 1 {
            // SAFETY: the block has loaded its state, and voted since.
            unsafe { memory::store_bits(self.state + offset, 8, word) }
        }
    }
}

impl Drop for PhaseBarrier {
    #[inline(always)]
    fn drop(&mut self) {
        if self.is_in_phase {
            self.save(MARK, mark(&self.comm));
        }
    }
}
