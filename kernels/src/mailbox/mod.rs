//! Small collectives with no barrier: ranks push their data into each other's scratch memory, in
//! [packets](lane) that say when they have arrived.
//!
//! Their time is mostly that of one thread's instructions. So in a round a thread has one word for
//! each rank, and no loop over words.

mod lane;
mod words;

use self::lane::Lane;
use self::words::{WORD_BYTES, Words};
use crate::arch::{inlined, thread};
use crate::desk::{self, NOBODY};
use crate::fault::{self, FaultKind};
use crate::pointer::Pointer;
use crate::{
    Coop, Count, Destination, DevComm, Element, Op, Source, Timeout, abi, await_earlier_kernels, checks, strided,
};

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

/// 1 or 2 shots of an all-reduce, or 0 for a reduce-scatter of blocks that are `step` bytes apart.
#[derive(Clone, Copy)]
pub(crate) struct Flow {
    pub shots: u32,
    pub step: u64,
}

/// An open mailbox, which joins one group on each rank of the LSA team. Its state is in device memory,
/// so graphs can be replayed.
///
/// Its calls need no barrier and no window: they read and write this rank's memory only, of any
/// kind. When one returns, the whole group can read the result and reuse the source. It does not
/// order other accesses between the ranks.
///
/// A group with an [unroll](Coop::unroll) of 8 or less gets half the code, and a little more latency.
///
/// A large call takes several rounds, each with its trips over the links. Waits end as a
/// [barrier](crate::LsaBarrier)'s do.
#[derive(Debug)]
pub struct Mailbox<C: Coop> {
    coop: C,
    comm: abi::DevComm,
    index: u32,
    awaits_earlier_kernels: bool,
}

impl<C: Coop> Mailbox<C> {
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
    /// # Errors
    ///
    /// [`Timeout`], on every thread of the group.
    ///
    /// # Safety
    ///
    /// The [contract of the building blocks](crate#the-contract-of-the-building-blocks).
    #[inline(always)]
    pub unsafe fn all_reduce<T: Element>(
        &mut self,
        shots: Shots,
        source: *const T,
        destination: *mut T,
        op: impl Op<T>,
        count: impl Count,
    ) -> Result<(), Timeout> {
        let bytes = checks::bytes_of_call::<T>(&source, &destination, count).ok_or(Timeout)?;
        let flow = Flow { shots: if shots == Shots::One { 1 } else { 2 }, step: 0 };
        // SAFETY: the same contract.
        unsafe { self.reduce(flow, source, destination, op, bytes) }
    }

    /// Folds block `i` of all ranks' `source` with `op`, in rank order, into rank `i`'s `destination`.
    /// The blocks have `count` elements and start `stride` apart.
    ///
    /// # Errors
    ///
    /// [`Timeout`], on every thread of the group.
    ///
    /// # Safety
    ///
    /// The [contract of the building blocks](crate#the-contract-of-the-building-blocks), with each block as a source.
    #[inline(always)]
    pub unsafe fn reduce_scatter<T: Element>(
        &mut self,
        source: *const T,
        stride: u64,
        destination: *mut T,
        op: impl Op<T>,
        count: impl Count,
    ) -> Result<(), Timeout> {
        let blocks = strided(source, stride, self.comm.resources.lsa_size);
        let bytes = checks::bytes_of_call::<T>(&blocks, &destination, count).ok_or(Timeout)?;
        // SAFETY: the same contract.
        unsafe { self.reduce(Flow { shots: 0, step: stride * T::BYTES }, source, destination, op, bytes) }
    }

    /// All reductions share this code, so that a kernel can choose among them at run time.
    #[inline(always)]
    pub(crate) unsafe fn reduce<T: Element>(
        &mut self,
        Flow { shots, step }: Flow,
        source: *const T,
        destination: *mut T,
        op: impl Op<T>,
        bytes: u64,
    ) -> Result<(), Timeout> {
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
    /// # Errors
    ///
    /// [`Timeout`], on every thread of the group.
    ///
    /// # Safety
    ///
    /// Each side has one pointer per rank, and the
    /// [contract of the building blocks](crate#the-contract-of-the-building-blocks) holds.
    #[inline(always)]
    pub unsafe fn exchange<T: Element>(
        &mut self,
        sources: impl Source<T>,
        destinations: impl Destination<T>,
        count: impl Count,
    ) -> Result<(), Timeout> {
        let ranks = self.comm.resources.lsa_size;
        let one_per_rank =
            |pointers: u32| checks::require(pointers == ranks, FaultKind::PointerCount, [pointers, ranks]);
        if !(one_per_rank(sources.count()) && one_per_rank(destinations.count())) {
            return Err(Timeout);
        }
        let bytes = checks::bytes_of_call::<T>(&sources, &destinations, count).ok_or(Timeout)?;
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
            // The usual cases get code of their own, with no loop and no test per rank.
            let state = match (ranks, Words::<T>::are_whole(length, address_bits)) {
                (2, true) if C::UNROLL > 8 => round((2, true)),
                (4, true) if C::UNROLL > 8 => round((4, true)),
                (8, true) if C::UNROLL > 8 => round((8, true)),
                other => round(other),
            };
            // SAFETY: the whole group is here, by the contract of `open`, and `comm` is live.
            unsafe {
                if !self.coop.sync_all(state.is_well()) {
                    if state.missing != NOBODY {
                        desk::give_up(comm, self.index, state.missing);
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
