//! Counters by which one group tells another that data is ready.

use core::mem::offset_of;

use bytemuck::{Pod, Zeroable};

use crate::abi;
use crate::arch::{memory, trace};
use crate::coop::Coop;
use crate::fault::{self, FaultKind, Timeout};
use crate::memory::comm::DevComm;
use crate::memory::operand::Source;
use crate::memory::window::SymPtr;
use crate::reduce::primitives::lsa_reduce_sum;
use crate::sync::call_check::NOBODY;
use crate::sync::deadline::await_count;
use crate::types::count::Count;
use crate::types::element::Element;

/// One counter of some [`Signals`]. The host allocates a window of them, with `comm.alloc::<Signal>(n)`.
#[doc(alias = "symfuseSignal")]
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Signal {
    /// What has been added to it, or what it was set to. It wraps.
    pub value: u32,
    /// How much of that its rank has [taken](Signals::take).
    pub taken: u32,
}

/// A group's way to a window of [`Signal`]s, on all ranks of the LSA team.
///
/// A group that adds to a signal or sets it publishes its earlier accesses, and one that has waited for it sees them.
/// The sender may be on the same rank, in another block or on another stream. A rank that has failed sends nothing.
///
/// ```
/// # use symfuse_kernels::*;
/// kernel! {
///     /// Passes `data` on to the next rank's `inbox`. It takes one block.
///     pub unsafe fn pass_on(
///         comm: DevComm, data: Slice<f32>, inbox: SymPtr<f32>, signals: SymPtr<Signal>,
///     ) -> Result<(), Timeout> {
///         const FREE: u32 = 0;
///         const FULL: u32 = 1;
///         let (own, ranks) = (comm.lsa_team().rank(), comm.lsa_team().size());
///         // SAFETY: the inbox is as long as the data, and is written only between the two signals.
///         unsafe {
///             let signals = Signals::open(Block::this(), &comm, signals);
///             signals.add((own + ranks - 1) % ranks, FREE, 1);
///             signals.take(FREE, 1)?;
///             signals.copy_and_add((own + 1) % ranks, FULL, data, inbox, data.len());
///             signals.take(FULL, 1)
///         }
///     }
/// }
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Signals<C> {
    coop: C,
    comm: abi::DevComm,
    first: SymPtr<Signal>,
}

impl<C: Coop> Signals<C> {
    /// Opens those from `first` to its window's end. An index beyond that, or a rank beyond the team, fails this rank.
    ///
    /// # Safety
    ///
    /// `comm` is the one that this kernel was launched with, and the window is live. Every thread of `coop` makes this
    /// call and every later one, with the same arguments. One group takes from a signal at a time.
    #[inline(always)]
    pub unsafe fn open(coop: C, &DevComm(comm): &DevComm, first: SymPtr<Signal>) -> Self {
        Self { coop, comm, first }
    }

    /// Adds `amount` to signal `index` of LSA rank `rank`.
    #[inline(always)]
    #[track_caller]
    pub fn add(&self, rank: u32, index: u32, amount: u32) {
        let _line = trace::line();
        // SAFETY: `send` gives a signal's address.
        self.send(rank, index, |signal| _ = unsafe { memory::add_to_flag(signal, amount) });
    }

    /// Sets signal `index` of LSA rank `rank`. A signal that is set has one sender.
    #[inline(always)]
    #[track_caller]
    pub fn set(&self, rank: u32, index: u32, value: u32) {
        let _line = trace::line();
        // SAFETY: `send` gives a signal's address.
        self.send(rank, index, |signal| unsafe { memory::store_flag(signal, value) });
    }

    /// Copies `count` elements to `destination` on LSA rank `rank`, and then adds 1 to its signal `index`.
    /// Several sources are summed.
    ///
    /// # Safety
    ///
    /// The [contract of the primitives](crate#the-contract-of-the-primitives).
    #[doc(alias = "put")]
    #[inline(always)]
    #[track_caller]
    pub unsafe fn copy_and_add<T: Element>(
        &self,
        rank: u32,
        index: u32,
        source: impl Source<T>,
        destination: SymPtr<T>,
        count: impl Count,
    ) {
        let _line = trace::line();
        let to = destination.peer_slice(&DevComm(self.comm), rank).part(0, count);
        // SAFETY: the same contract.
        unsafe { lsa_reduce_sum(self.coop, source, to.as_ptr(), to.len()) };
        self.add(rank, index, 1);
    }

    /// Waits until this rank's signal `index` is `amount` above what has been taken from it, and takes that.
    /// The count is in device memory, so a kernel takes the same amounts in every launch and replay.
    ///
    /// # Errors
    ///
    /// [`Timeout`], on every thread of the group.
    #[inline(always)]
    #[track_caller]
    pub fn take(&self, index: u32, amount: u32) -> Result<(), Timeout> {
        let _line = trace::line();
        self.wait(index, |taken| {
            // SAFETY: only this thread uses the count. It is stored first, so that no later fence waits for that.
            unsafe {
                let target = (memory::load_bits(taken, 4) as u32).wrapping_add(amount);
                memory::store_bits(taken, 4, target.into());
                target
            }
        })
    }

    /// Waits until this rank's signal `index` has reached `value`: is that, or less than 2³¹ beyond it.
    ///
    /// # Errors
    ///
    /// [`Timeout`], on every thread of the group.
    #[inline(always)]
    #[track_caller]
    pub fn wait_for(&self, index: u32, value: u32) -> Result<(), Timeout> {
        let _line = trace::line();
        self.wait(index, |_| value)
    }

    /// How much this rank has taken from its signal `index`. It gives a kernel that is replayed the values to set.
    #[inline(always)]
    #[track_caller]
    pub fn taken(&self, index: u32) -> u32 {
        let _line = trace::line();
        let signal = self.address(self.comm.resources.lsa_rank, index);
        // SAFETY: the whole group is here, and the sync keeps the load from the next `take`.
        unsafe {
            let taken = signal.map_or(0, |signal| memory::load_bits(signal + offset_of!(Signal, taken) as u64, 4));
            self.coop.sync();
            taken as u32
        }
    }

    #[inline(always)]
    fn address(&self, rank: u32, index: u32) -> Option<u64> {
        let signal = self.first.peer_slice(&DevComm(self.comm), rank).part(index, 1);
        (!signal.is_empty()).then_some(signal.as_ptr() as u64)
    }

    #[inline(always)]
    fn send(&self, rank: u32, index: u32, write: impl FnOnce(u64)) {
        DevComm(self.comm).order_aliases();
        // SAFETY: the whole group is here, by the contract of `open`, and `comm` is live.
        unsafe {
            self.coop.sync();
            if self.coop.thread_rank() == 0
                && let Some(signal) = self.address(rank, index)
                && !fault::has_failed_at_fence(self.comm.fault_sink)
            {
                write(signal);
            }
        }
    }

    /// `target` gets the address of the signal's `taken`.
    #[inline(always)]
    fn wait(&self, index: u32, target: impl FnOnce(u64) -> u32) -> Result<(), Timeout> {
        let mut has_come = self.coop.thread_rank() != 0;
        // SAFETY: the whole group is here, by the contract of `open`, and `comm` is live.
        unsafe {
            if !has_come && let Some(signal) = self.address(self.comm.resources.lsa_rank, index) {
                let target = target(signal + offset_of!(Signal, taken) as u64);
                let lacking = await_count::<true>(&self.comm, signal, target, NOBODY);
                if lacking != 0 {
                    core::hint::cold_path();
                    fault::raise_to(self.comm.fault_sink, FaultKind::SignalTimeout, [index.into(), lacking.into()]);
                }
                has_come = lacking == 0;
            }
            has_come = self.coop.sync_all(has_come);
        }
        DevComm(self.comm).order_aliases();
        if has_come { Ok(()) } else { Err(Timeout) }
    }
}
