//! The barrier between matching groups of threads on the ranks of a team.
//!
//! Its state is NCCL's, so Rust and C++ kernels can take turns on one barrier. With `N` barriers
//! and `n` ranks, each rank holds these 32-bit words for index `k`:
//!
//! | Word | Holds | Written by |
//! |---|---|---|
//! | `k` | the multimem epoch | its owner, on closing |
//! | `N + k` | the unicast epoch | its owner, on closing |
//! | `2N + k` | the multimem arrivals | every rank, through the switch |
//! | `3N + kn + j` | the last epoch that rank `j` arrived at | rank `j` |

use core::cell::Cell;

use crate::arch::{memory, thread, trace};
use crate::coop::{Block, Coop};
use crate::fault::{self, FaultKind, Timeout};
use crate::memory::comm::DevComm;
#[cfg(not(symfuse_lacks = "multimem"))]
use crate::memory::switch;
use crate::memory::team::Team;
use crate::sync::call_check::{self, NOBODY};
use crate::sync::deadline::await_count;
use crate::sync::diagnosis::has_stayed;
use crate::sync::handshake;
use crate::sync::overlap::await_earlier_kernels;
use crate::{abi, checks};

/// An open barrier. Dropping it saves its epoch for the next kernel.
///
/// Every wait ends by the communicator's timeout or its abort, and then gives [`Timeout`] on every thread of
/// the group. After a fault a rank never arrives again, so no peer can mistake a later kernel's
/// arrival for the one it waits for.
#[doc(alias = "ncclLsaBarrierSession")]
#[derive(Debug)]
pub struct LsaBarrier<C: Coop> {
    coop: C,
    comm: abi::DevComm,
    team: Team,
    index: u32,
    multimem: bool,
    epoch: u32,
    /// That of the launch's [signature](call_check).
    hash: u32,
    failed: bool,
}

impl<C: Coop> LsaBarrier<C> {
    /// Opens barrier `index` for the LSA team. The block's index is the usual choice.
    ///
    /// # Safety
    ///
    /// - `comm` is the one that this kernel was launched with, and `index` is below its barriers.
    /// - Every thread of `coop` makes this call and every later one, the drop included.
    /// - One group per rank has `index` open at a time.
    /// - Each `arrive` is followed by one `wait` before the next `arrive` or the drop.
    #[inline(always)]
    #[track_caller]
    pub unsafe fn open(coop: C, comm: &DevComm, index: u32) -> Self {
        let _line = trace::line();
        // SAFETY: the same contract.
        unsafe { Self::start(coop, comm, comm.lsa_team(), index, false) }
    }

    /// Opens barrier `index` for a part of the LSA team. Disjoint teams may share an index.
    ///
    /// All members use this call: NCCL's C++ barrier lays out a smaller team's state differently.
    ///
    /// # Safety
    ///
    /// As for [`open`](Self::open). A rank uses an index with the same team every time.
    #[inline(always)]
    #[track_caller]
    pub unsafe fn open_for(coop: C, comm: &DevComm, team: Team, index: u32) -> Self {
        let _line = trace::line();
        // SAFETY: the same contract.
        unsafe { Self::start(coop, comm, team, index, false) }
    }

    /// Opens barrier `index` so that arriving is one multicast addition rather than a store to each
    /// peer. It counts apart from the unicast barrier of that index. It needs sm_90 or later.
    ///
    /// # Safety
    ///
    /// As for [`open`](Self::open). `comm` has a multicast group.
    #[cfg(not(symfuse_lacks = "multimem"))]
    #[inline(always)]
    #[track_caller]
    pub unsafe fn open_multimem(coop: C, comm: &DevComm, index: u32) -> Self {
        let _line = trace::line();
        // SAFETY: the same contract.
        unsafe { Self::start(coop, comm, comm.lsa_team(), index, true) }
    }

    /// The usual start of a kernel that uses its peers' memory: [awaits earlier kernels](await_earlier_kernels),
    /// opens the barrier of this block's index, and [meets](Self::meet) the peers. It then lets the next kernel
    /// start, if the communicator [allows that](DevComm::allows_overlap).
    ///
    /// # Safety
    ///
    /// As for [`open`](Self::open). Every thread of the kernel makes the call, before it touches global memory.
    #[inline(always)]
    #[track_caller]
    pub unsafe fn meet_peers(coop: C, comm: &DevComm) -> Result<Self, Timeout> {
        let _line = trace::line();
        // SAFETY: the same contract.
        unsafe {
            await_earlier_kernels(comm);
            let mut barrier = Self::open(coop, comm, Block::this().index());
            barrier.meet_and_overlap()?;
            Ok(barrier)
        }
    }

    /// Runs `work` while no rank's other kernels do: after meeting the peers as [`meet_peers`](Self::meet_peers)
    /// does, and before a [`sync`](Self::sync).
    ///
    /// # Errors
    ///
    /// [`Timeout`], on every thread of the group. If the first wait fails, `work` does not run.
    ///
    /// # Safety
    ///
    /// This thread has called [`await_earlier_kernels`], and the block waits only for this barrier's peers.
    #[inline(always)]
    #[track_caller]
    pub unsafe fn around(mut self, work: impl FnOnce()) -> Result<(), Timeout> {
        let _line = trace::line();
        self.meet_and_overlap()?;
        work();
        self.sync()
    }

    #[inline(always)]
    fn meet_and_overlap(&mut self) -> Result<(), Timeout> {
        self.meet()?;
        // The peers' blocks have their places on the GPU now, however large the grid.
        if DevComm(self.comm).allows_overlap() {
            thread::let_next_kernel_start();
        }
        Ok(())
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    unsafe fn start(coop: C, &DevComm(comm): &DevComm, team: Team, index: u32, multimem: bool) -> Self {
        let mut barrier = Self { coop, comm, team, index, multimem, epoch: 0, hash: 0, failed: true };
        if checks::require(index < comm.barriers, FaultKind::BarrierIndex, [index, comm.barriers])
            && checks::require(!multimem || comm.multicast_base != 0, FaultKind::NoMultimem, [0u32; 2])
            && team.is_reachable(comm.resources.lsa_rank, comm.resources.lsa_size)
        {
            trace::claim(comm.saved_epoch(index, multimem), "barrier", index, coop.thread_rank());
            // SAFETY: `comm` is live, and the index is in range.
            unsafe {
                barrier.epoch = memory::load_bits(comm.saved_epoch(index, multimem), 4) as u32;
                barrier.hash = call_check::hash(&comm, comm.saved_epoch(index, multimem));
                barrier.failed = fault::has_failed(comm.fault_sink);
            }
        }
        barrier
    }

    /// Waits for all ranks. What any of their groups wrote before it, all can read after it.
    #[inline(always)]
    #[track_caller]
    pub fn sync(&mut self) -> Result<(), Timeout> {
        let _line = trace::line();
        self.arrive();
        self.wait()
    }

    /// Waits until every peer's group has come here, which shows that its earlier kernels have ended.
    /// It publishes nothing, so at the start of a kernel it does a [`sync`](Self::sync)'s work without its fence.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    #[track_caller]
    pub fn meet(&mut self) -> Result<(), Timeout> {
        let _line = trace::line();
        if !call_check::is_signed(&self.comm) {
            self.arrive_relaxed();
            return self.wait();
        }
        let (comm, index, word) = (&self.comm, self.index, [self.hash, self.epoch]);
        // SAFETY: the whole group is here, and the kernels that the host signs meet first and sync later.
        self.failed = unsafe {
            if !self.failed && self.coop.thread_rank() == 0 {
                call_check::withdraw_notice(comm);
            }
            self.coop.sync();
            let send = |peer| {
                handshake::send(comm, index, word, peer);
                true
            };
            let was_long = Cell::new(false);
            let have_come = !self.failed
                && self.all_own_peers(send)
                && self.all_own_peers(
                    #[inline(always)]
                    |peer| handshake::receive(comm, index, word, peer, &was_long),
                );
            // After a long wait for one peer, the others are looked at again.
            !self.coop.sync_all(have_come && !was_long.get())
                && !self.coop.sync_all(have_come && self.all_own_peers(|peer| has_stayed(comm, peer)))
        };
        DevComm(self.comm).order_aliases();
        if self.failed { Err(Timeout) } else { Ok(()) }
    }

    /// The first half of [`sync`](Self::sync): publishes the group's earlier accesses and tells the peers.
    #[inline(always)]
    #[track_caller]
    pub fn arrive(&mut self) {
        let _line = trace::line();
        self.signal::<true>();
    }

    /// Tells the peers without publishing anything, which saves a fence.
    #[inline(always)]
    #[track_caller]
    pub fn arrive_relaxed(&mut self) {
        let _line = trace::line();
        self.signal::<false>();
    }

    /// The second half of [`sync`](Self::sync): waits for every peer's arrival, and sees what it published.
    #[inline(always)]
    #[track_caller]
    pub fn wait(&mut self) -> Result<(), Timeout> {
        let _line = trace::line();
        self.await_peers::<true>()
    }

    /// Waits for every peer's arrival, without a promise to see what it published.
    #[inline(always)]
    #[track_caller]
    pub fn wait_relaxed(&mut self) -> Result<(), Timeout> {
        let _line = trace::line();
        self.await_peers::<false>()
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn signal<const RELEASE: bool>(&mut self) {
        if RELEASE {
            DevComm(self.comm).order_aliases();
        }
        // SAFETY: the whole group is here, by the contract of `open`.
        unsafe { self.coop.sync() };
        let signallers = if self.multimem { 1 } else { self.team.size().wrapping_sub(1) };
        if self.failed || self.coop.thread_rank() >= signallers {
            return;
        }
        let sink = self.comm.fault_sink;
        // SAFETY: `comm` is live.
        self.failed = unsafe {
            if RELEASE { fault::has_failed_at_fence(sink) } else { checks::ENABLED && fault::has_failed(sink) }
        };
        if self.failed {
            return;
        }
        #[cfg(not(symfuse_lacks = "multimem"))]
        if self.multimem {
            let window = self.comm.multicast_base + (u64::from(self.comm.resources.multicast_offset_4k) << 12);
            // SAFETY: the counter is in the resource window, which the multicast group maps.
            return unsafe { switch::increment(window + self.comm.barrier_word(2, self.index)) };
        }
        let own = self.comm.resources.lsa_rank;
        self.all_own_peers(|peer| {
            // SAFETY: the inbox is in the peer's resource window.
            unsafe { memory::store_flag(self.inbox(peer, own), self.epoch.wrapping_add(1)) };
            true
        });
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn await_peers<const ACQUIRE: bool>(&mut self) -> Result<(), Timeout> {
        let own = self.comm.resources.lsa_rank;
        let target = self.epoch.wrapping_add(if self.multimem { self.team.size() } else { 1 });
        let arrived = if self.failed {
            false
        } else if self.multimem {
            let counter = self.comm.resources.base_of(own) + self.comm.barrier_word(2, self.index);
            let have_come = || self.poll::<ACQUIRE>(counter, target, NOBODY);
            (self.coop.thread_rank() != 0 || have_come()) && self.all_own_peers(|peer| self.unless_gone(peer, || true))
        } else {
            self.all_own_peers(
                #[inline(always)]
                |peer| {
                    self.unless_gone(
                        peer,
                        #[inline(always)]
                        || self.poll::<ACQUIRE>(self.inbox(own, peer), target, peer),
                    )
                },
            )
        };
        // SAFETY: the whole group is here, by the contract of `open`.
        self.failed = !unsafe { self.coop.sync_all(arrived) };
        self.epoch = target;
        if ACQUIRE {
            DevComm(self.comm).order_aliases();
        }
        if self.failed { Err(Timeout) } else { Ok(()) }
    }

    /// Visits this thread's share of the peers, by LSA rank, starting after this rank.
    #[inline(always)]
    fn all_own_peers(&self, visit: impl Fn(u32) -> bool) -> bool {
        let mut step = self.coop.thread_rank() + 1;
        while step < self.team.size() {
            thread::keep_rolled();
            let ahead = self.team.rank() + step;
            let member = if ahead < self.team.size() { ahead } else { ahead - self.team.size() };
            if !visit(self.team.locate(member, self.comm.resources.lsa_rank)) {
                return false;
            }
            step += self.coop.size();
        }
        true
    }

    /// A peer may have arrived and then failed, and this group may have loaded its poison. The
    /// failure flag is loaded after the group's work, and beside the first poll.
    #[inline(always)]
    fn unless_gone(&self, peer: u32, has_arrived: impl FnOnce() -> bool) -> bool {
        // SAFETY: `comm` is live, and a signed launch has a call check.
        unsafe {
            let failure_flag =
                if call_check::is_signed(&self.comm) { call_check::failure_flag(&self.comm, peer) } else { 0 };
            if !has_arrived() {
                return false;
            }
            if failure_flag != 0 {
                fault::raise_to(self.comm.fault_sink, FaultKind::PeerFailed, [self.comm.world_rank_of(peer).into(), 0]);
            }
            failure_flag == 0
        }
    }

    /// Polls until `word` reaches `target`. It is that of `peer`, or [`NOBODY`]'s if it counts all ranks.
    #[inline(always)]
    fn poll<const ACQUIRE: bool>(&self, word: u64, target: u32, peer: u32) -> bool {
        // SAFETY: the word is in this rank's resource window, and `comm` is live. Only a rank's first fault is recorded.
        unsafe {
            let lacking = await_count::<ACQUIRE>(&self.comm, word, target, peer);
            if lacking != 0 {
                let (kind, who) = match peer {
                    NOBODY => (FaultKind::MultimemTimeout, lacking),
                    _ => (FaultKind::Timeout, self.comm.world_rank_of(peer)),
                };
                fault::raise_to(self.comm.fault_sink, kind, [who.into(), self.index.into()]);
            }
            lacking == 0
        }
    }

    #[inline(always)]
    fn inbox(&self, owner: u32, sender: u32) -> u64 {
        let resources = &self.comm.resources;
        resources.base_of(owner) + self.comm.barrier_word(3, self.index * resources.lsa_size + sender)
    }
}

impl<C: Coop> Drop for LsaBarrier<C> {
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn drop(&mut self) {
        // SAFETY: the index is in range unless the barrier has failed, and the whole group is here.
        unsafe {
            if !self.failed && self.coop.thread_rank() == 0 {
                memory::store_bits(self.comm.saved_epoch(self.index, self.multimem), 4, self.epoch.into());
            }
            self.coop.sync();
        }
    }
}
