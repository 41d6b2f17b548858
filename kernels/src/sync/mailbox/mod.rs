//! Small collectives with no barrier: ranks push their data into each other's scratch memory, in
//! [packets](lane) that say when they have arrived. The packets are NCCL's LL protocol.
//!
//! Their time is mostly that of one thread's instructions. So in a round a thread has one word for
//! each rank, and no loop over words.

mod lane;
mod words;

use self::lane::Lane;
use self::words::{WORD_BYTES, Words};
use crate::arch::unroll::inlined;
use crate::arch::{thread, trace};
use crate::coop::Coop;
use crate::fault::{self, FaultKind, Timeout};
use crate::memory::comm::DevComm;
use crate::memory::contract;
use crate::memory::operand::{Destination, Source, strided_bytes};
use crate::memory::pointer::Pointer;
#[cfg(not(target_arch = "nvptx64"))]
use crate::reduce::core_loop::{erased::Typed, work::Plain};
use crate::sync::call_check::NOBODY;
use crate::sync::diagnosis;
use crate::sync::overlap::await_earlier_kernels;
use crate::types::count::Count;
use crate::types::element::Element;
use crate::types::op::{Fold, Op};
use crate::{abi, checks};

/// How a [`Mailbox`] reduces `S` bytes over `n` ranks. The bits are the same either way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Shots {
    /// Every rank pushes all its data to every rank: one trip over the links, and `2(n - 1)S` bytes
    /// sent. A round takes 8 bytes per thread.
    One,
    /// Every rank reduces a share and pushes the result: two trips, and `4(n - 1)S / n` bytes sent.
    /// A round takes `8n` bytes per thread.
    Two,
}

/// Which reduction [`Mailbox::reduce`] does. Its fields are numbers, so that they can come straight from a
/// kernel's parameters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flow {
    /// 1 or 2 for the [`Shots`] of an all-reduce, or 0 for a reduce-scatter.
    pub shots: u32,
    /// In a reduce-scatter, the bytes from one rank's chunk of the source to the next. Otherwise zero.
    pub step: u64,
}

/// An open mailbox, which joins one group on each rank of the LSA team. Its state is in device memory,
/// so graphs can be replayed.
///
/// Its calls need no barrier and no window: they read and write this rank's memory only, of any
/// kind. When one returns, the whole group can read the result and reuse the source. It does not
/// order other accesses between the ranks.
///
/// Its packets are those of NCCL's LL (low latency) protocol: each 8-byte store has 4 bytes of data beside
/// a flag, so it needs no fence, and takes twice the bytes.
///
/// A group with an [unroll](Coop::unroll) of 8 or less gets half the code, and a little more latency.
///
/// A large call takes several rounds, each with its trips over the links. Waits end as a
/// [barrier](crate::LsaBarrier)'s do: a call that fails gives [`Timeout`] on every thread of the group.
#[derive(Debug)]
pub struct Mailbox<C: Coop> {
    coop: C,
    comm: abi::DevComm,
    index: u32,
    awaits_earlier_kernels: bool,
}

impl<C: Coop> Mailbox<C> {
    /// Whether the usual cases get a copy of the code, with no loop and no test per rank.
    const SPECIALISES: bool = cfg!(target_arch = "nvptx64") && C::UNROLL > 8;

    /// Opens mailbox `index`. There is one for each barrier index, and the two do not interfere.
    ///
    /// # Safety
    ///
    /// - `comm` is the one that this kernel was launched with, and `index` is below its barriers.
    /// - Every thread of `coop` makes this call and every later one.
    /// - One group per rank has `index` open at a time.
    /// - The ranks' groups have the same size and make the same calls, with the same types and counts.
    #[inline(always)]
    pub unsafe fn open(coop: C, &DevComm(comm): &DevComm, index: u32) -> Self {
        Self { coop, comm, index, awaits_earlier_kernels: false }
    }

    /// Leaves [`await_earlier_kernels`] to the first call, which works out its addresses before that.
    ///
    /// # Safety
    ///
    /// Every thread of the kernel makes such a call before it touches global memory.
    #[inline(always)]
    #[must_use]
    pub unsafe fn awaiting_earlier_kernels(self) -> Self {
        Self { awaits_earlier_kernels: true, ..self }
    }

    /// Folds `count` elements of all ranks' `source` with `op`, in rank order, into each rank's
    /// `destination`. The bits are those of [`lsa_reduce_lsa_copy`](crate::lsa_reduce_lsa_copy).
    ///
    /// # Safety
    ///
    /// The [contract of the primitives](crate#the-contract-of-the-primitives).
    #[inline(always)]
    #[track_caller]
    pub unsafe fn all_reduce<T: Element>(
        &mut self,
        shots: Shots,
        source: *const T,
        destination: *mut T,
        op: impl Op<T>,
        count: impl Count,
    ) -> Result<(), Timeout> {
        let _line = trace::line();
        let flow = |shots| Flow { shots, step: 0 };
        // SAFETY: the same contract.
        unsafe {
            // With a copy of the code for each, a small call takes a tenth less time.
            match shots {
                Shots::One if Self::SPECIALISES => self.reduce(flow(1), source, destination, op, count),
                Shots::Two if Self::SPECIALISES => self.reduce(flow(2), source, destination, op, count),
                _ => self.reduce(flow(if shots == Shots::One { 1 } else { 2 }), source, destination, op, count),
            }
        }
    }

    /// Folds chunk `i` of all ranks' `source` with `op`, in rank order, into rank `i`'s `destination`.
    /// The chunks have `count` elements and start `stride` apart.
    ///
    /// # Safety
    ///
    /// The [contract of the primitives](crate#the-contract-of-the-primitives), with each chunk as a source.
    #[inline(always)]
    #[track_caller]
    pub unsafe fn reduce_scatter<T: Element>(
        &mut self,
        source: *const T,
        stride: u64,
        destination: *mut T,
        op: impl Op<T>,
        count: impl Count,
    ) -> Result<(), Timeout> {
        let _line = trace::line();
        // SAFETY: the same contract.
        unsafe { self.reduce(Flow { shots: 0, step: stride * T::BYTES }, source, destination, op, count) }
    }

    /// [`all_reduce`](Self::all_reduce) or [`reduce_scatter`](Self::reduce_scatter), chosen at run time.
    /// The kernel gets one copy of the code for all of them.
    ///
    /// # Safety
    ///
    /// As for the call that is chosen. All ranks choose the same.
    #[inline(always)]
    #[track_caller]
    pub unsafe fn reduce<T: Element>(
        &mut self,
        flow: Flow,
        source: *const T,
        destination: *mut T,
        op: impl Op<T>,
        count: impl Count,
    ) -> Result<(), Timeout> {
        let _line = trace::line();
        #[cfg(not(target_arch = "nvptx64"))]
        let (typed, source, destination) =
            (Typed::<T, _>::new(Plain(op)), source.cast::<T::Bits>(), destination.cast());
        #[cfg(not(target_arch = "nvptx64"))]
        let op = typed.erased();
        // SAFETY: the same contract.
        unsafe { self.reduce_by(flow, source, destination, op, count.widen()) }
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    unsafe fn reduce_by<T: Element>(
        &mut self,
        Flow { shots, step }: Flow,
        source: *const T,
        destination: *mut T,
        op: impl Fold<T>,
        count: Option<u64>,
    ) -> Result<(), Timeout> {
        let chunks = strided_bytes(source, step, if shots == 0 { self.comm.resources.lsa_size } else { 1 });
        let bytes = contract::bytes_of_call::<T>(&chunks, &destination, count).ok_or(Timeout)?;
        self.in_rounds::<T>(
            bytes,
            source as u32 | destination as u32 | step as u32,
            if shots == 2 { Shots::Two } else { Shots::One },
            #[inline(always)]
            |lane, words, offset, share| {
                let (index, share) = (lane.index, if shots == 2 { share } else { 0 });
                let to = |owner: u32| (destination as u64 + offset, owner * share + index);
                // The last shares are padded with a word of this thread's own, which no other overwrites.
                let word = |owner: u32| if words.has(to(owner).1) { to(owner).1 } else { index };
                // SAFETY: the words are in the caller's range, and a thread stores only those that it has loaded.
                unsafe {
                    if shots == 1 {
                        lane.broadcast(words.load::<1>(1, |_| (source as u64 + offset, index))[0]);
                    } else {
                        lane.scatter(words, |owner| (source as u64 + offset + u64::from(owner) * step, word(owner)));
                    }
                    let result = lane.fold(&op);
                    if shots == 2 {
                        lane.begin_second_shot();
                        lane.broadcast(result);
                        lane.collect(false, words, to);
                    } else if lane.state().is_well() {
                        words.store(1, |_| to(0), [result]);
                    }
                }
            },
        )
    }

    /// Sends `count` elements of source `i` to rank `i`, and stores those from rank `i` to
    /// destination `i`, bit for bit. With one source for all ranks it is an all-gather.
    ///
    /// # Safety
    ///
    /// Each side has one pointer per rank, and the
    /// [contract of the primitives](crate#the-contract-of-the-primitives) holds.
    #[inline(always)]
    #[track_caller]
    pub unsafe fn exchange<T: Element>(
        &mut self,
        sources: impl Source<T>,
        destinations: impl Destination<T>,
        count: impl Count,
    ) -> Result<(), Timeout> {
        let _line = trace::line();
        let ranks = self.comm.resources.lsa_size;
        let one_per_rank =
            |pointers: u32| checks::require(pointers == ranks, FaultKind::PointerCount, [pointers, ranks]);
        if !(one_per_rank(sources.count()) && one_per_rank(destinations.count())) {
            return Err(Timeout);
        }
        let bytes = contract::bytes_of_call::<T>(&sources, &destinations, count.widen()).ok_or(Timeout)?;
        let firsts = sources.get(0).address() | destinations.get(0).address();
        self.in_rounds::<T>(
            bytes,
            firsts as u32 | sources.differing_bits() | destinations.differing_bits(),
            Shots::One,
            #[inline(always)]
            |lane, words, offset, _| {
                let index = lane.index;
                // SAFETY: the words are in the caller's range, and a thread loads all of its own before it stores any.
                unsafe {
                    lane.scatter(words, |rank| (sources.get(rank).address() + offset, index));
                    lane.collect(true, words, |rank| (destinations.get(rank).address() + offset, index));
                }
            },
        )
    }

    /// Cuts `bytes` into rounds, with one share for all ranks or, for two shots, one for each. Each
    /// thread that has a word of a share calls `run` with its lane, the round's words and offset,
    /// and the length of a share.
    #[inline(always)]
    fn in_rounds<T: Element>(
        &mut self,
        bytes: u64,
        address_bits: u32,
        shots: Shots,
        run: impl Fn(&mut Lane<'_>, Words<T>, u64, u32),
    ) -> Result<(), Timeout> {
        let comm = &self.comm;
        if comm.mailbox_threads == 0 {
            // SAFETY: `comm` is live.
            unsafe { fault::raise_to(comm.fault_sink, FaultKind::NoMailbox, [0, 0]) };
            return Err(Timeout);
        }
        if !checks::require(self.index < comm.barriers, FaultKind::BarrierIndex, [self.index, comm.barriers]) {
            return Err(Timeout);
        }
        let (ranks, thread) = (thread::opaque_32(comm.resources.lsa_size), self.coop.thread_rank());
        let own = comm.resources.on_rank(comm.mailbox(self.index, ranks), comm.resources.lsa_rank);
        trace::claim(own, "mailbox", self.index, thread);
        let row_bytes = |ranks: u32| if shots == Shots::Two { (ranks * WORD_BYTES).max(1) } else { WORD_BYTES };
        let capacity = self.coop.size().min(comm.mailbox_threads) * row_bytes(ranks);
        let mut offset = 0;
        loop {
            thread::keep_rolled();
            let length = (bytes - offset).min(capacity.into()) as u32;
            let mut round = inlined(
                #[inline(always)]
                |(ranks, whole)| {
                    let mut lane = Lane::new(comm, self.index, thread, ranks);
                    let share = length.div_ceil(row_bytes(ranks));
                    // SAFETY: the mailbox exists, and nothing has touched global memory before the wait.
                    unsafe {
                        if self.awaits_earlier_kernels {
                            await_earlier_kernels(&DevComm(*comm));
                        }
                        if thread < share {
                            run(&mut lane, Words::new(length, whole), offset, share);
                        }
                        lane.state()
                    }
                },
            );
            let state = match (ranks, Words::<T>::are_whole(length, address_bits)) {
                (2, true) if Self::SPECIALISES => round((2, true)),
                (4, true) if Self::SPECIALISES => round((4, true)),
                (8, true) if Self::SPECIALISES => round((8, true)),
                other => round(other),
            };
            // SAFETY: the whole group is here, by the contract of `open`, and `comm` is live.
            unsafe {
                if !self.coop.sync_all(state.is_well()) {
                    if state.missing != NOBODY {
                        diagnosis::give_up(comm, self.index, state.missing);
                    }
                    // Every thread's next call must see the fault.
                    self.coop.sync();
                    return Err(Timeout);
                }
                // A round in which nothing is sent would not show that the peers have read the last.
                if length > 0 {
                    Lane::new(comm, self.index, thread, ranks).end_round(self.coop, state.round);
                }
            }
            offset += u64::from(length);
            if offset == bytes {
                return Ok(());
            }
        }
    }
}
