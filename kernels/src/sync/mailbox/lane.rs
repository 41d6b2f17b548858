//! One thread's packets in one round, and why they need no barrier.
//!
//! A packet is a line of NCCL's LL protocol: two 8-byte stores, each with 4 bytes of data beside the
//! round's stamp, which NCCL calls the flag. Such a store arrives whole, so a reader that finds the
//! stamp in both has the data. No value is reserved.
//!
//! Rounds alternate between the two halves of a mailbox, and in each round every rank hears from
//! every other. A group that begins round `r + 2` has therefore heard round `r + 1` from all, which
//! they sent only after the sync that ended their round `r`. So the half is free again.
//!
//! A half has rows of one packet per thread of a warp. For each warp there is a row from each rank
//! for the first shot, and then one from each for the second. So a thread's packets lie a constant apart.
//!
//! The contract of every call: the mailbox has the lane, and the same lane of each rank makes the call.

use super::words::{Place, Words};
use crate::abi::{self, MAILBOX_ROW_BYTES, MAILBOX_ROW_LANES, MAILBOX_STAMPS, PACKET_BYTES};
use crate::arch::pack::Pack;
use crate::arch::{memory, thread, unrolled};
use crate::coop::Coop;
use crate::fault;
use crate::sync::call_check::{self, NOBODY};
use crate::sync::deadline::Deadline;
use crate::types::element::Element;
use crate::types::op::Fold;

/// How many ranks' words are in flight together.
const WIDTH: usize = 8;

/// The bits of a stamp that count rounds. The others hold a part of the launch's [signature](crate::sync::call_check).
const ROUND_BITS: u32 = MAILBOX_STAMPS.ilog2() + 1;

/// Where a shot's packets go, and the stamps of their halves.
#[derive(Clone, Copy)]
struct Shot {
    /// Rank 0's packet for this lane, on rank 0.
    address: u64,
    /// They count from 1 to [`MAILBOX_STAMPS`]; new memory is zero.
    stamps: [u32; 2],
}

pub struct Lane<'a> {
    comm: &'a abi::DevComm,
    /// The thread's rank in its group.
    pub index: u32,
    rank: u32,
    ranks: u32,
    /// The mailbox on rank 0.
    mailbox: u64,
    /// Where in a half rank 0's packet for this lane and shot is.
    offset: u32,
    /// A thread stalls at the first use of a loaded value, so `state` is loaded after the data.
    has_state: bool,
    state: State,
}

/// How a round stands for one thread. There is no `Option` or `Result` in it, as their unset parts
/// would hold registers through all loops.
#[derive(Clone, Copy)]
pub struct State {
    pub round: u32,
    /// That of the launch's [signature](crate::sync::call_check).
    hash: u32,
    /// If the rank has failed it sends nothing, or a late peer would take that for what it missed.
    pub failures: u32,
    /// The LSA rank whose packet did not come, or [`NOBODY`]. After that the lane sends and stores nothing.
    pub missing: u32,
}

impl State {
    #[inline(always)]
    pub fn is_well(self) -> bool {
        self.failures == 0 && self.missing == NOBODY
    }
}

impl<'a> Lane<'a> {
    #[inline(always)]
    pub fn new(comm: &'a abi::DevComm, mailbox: u32, index: u32, ranks: u32) -> Self {
        Self {
            comm,
            index,
            rank: thread::opaque_32(comm.resources.lsa_rank),
            ranks,
            mailbox: comm.mailbox(mailbox, ranks),
            offset: index / MAILBOX_ROW_LANES * 2 * ranks * MAILBOX_ROW_BYTES
                + index % MAILBOX_ROW_LANES * PACKET_BYTES,
            has_state: false,
            state: State { round: 0, hash: 0, failures: 0, missing: NOBODY },
        }
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub unsafe fn state(&mut self) -> State {
        if !self.has_state {
            // SAFETY: the communicator is live, and the round changes only between two syncs of the group.
            unsafe {
                let head = memory::load_bits(self.on_this_rank(self.mailbox), 8);
                self.state.failures = fault::failures(self.comm.fault_sink);
                (self.state.round, self.state.hash) = (head as u32, self.comm.signature.hash ^ (head >> 32) as u32);
            }
            self.has_state = true;
        }
        self.state
    }

    #[inline(always)]
    pub fn begin_second_shot(&mut self) {
        self.offset += self.ranks * MAILBOX_ROW_BYTES;
    }

    /// Sends one word to every rank.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub unsafe fn broadcast(&mut self, bits: u64) {
        // SAFETY: the same contract.
        unsafe {
            self.send_batches(
                #[inline(always)]
                |_, _| [bits; WIDTH],
            )
        }
    }

    /// Sends each rank the word at its `place`.
    #[inline(always)]
    pub unsafe fn scatter<T: Element>(&mut self, words: Words<T>, place: impl Fn(u32) -> Place) {
        // SAFETY: the same contract.
        unsafe {
            self.send_batches(
                #[inline(always)]
                |lane, batch| {
                    words.load(
                        batch.left,
                        #[inline(always)]
                        |slot| place(lane.rank_at(batch.at(slot))),
                    )
                },
            )
        }
    }

    /// Stores the word from each rank at its `place`.
    #[inline(always)]
    pub unsafe fn collect<T: Element>(&mut self, is_first_shot: bool, words: Words<T>, place: impl Fn(u32) -> Place) {
        let mut batch = Batch::first(self.ranks);
        loop {
            // SAFETY: see the module's contract.
            unsafe {
                let received = self.receive(is_first_shot, batch);
                if !self.state.is_well() {
                    return;
                }
                words.store(
                    batch.left,
                    #[inline(always)]
                    |slot| place(batch.at(slot)),
                    received,
                );
            }
            if !batch.advance() {
                return;
            }
        }
    }

    /// Folds the ranks' words in their order. The result counts only if the lane [is well](State::is_well).
    #[inline(always)]
    pub unsafe fn fold<T>(&mut self, op: &impl Fold<T>) -> u64 {
        let (mut batch, mut so_far) = (Batch::first(self.ranks), op.start(Pack::default()));
        loop {
            // SAFETY: see the module's contract.
            let received = unsafe { self.receive(true, batch) };
            // One rank's bits are copied, with no conversion.
            if !self.state.is_well() || self.ranks == 1 {
                return received[0];
            }
            // The compiler drops the work on a pack's second half.
            let pack = |slot: usize| Pack::splat(received[slot], 8);
            so_far = if batch.first == 0 { op.start(pack(0)) } else { op.fold(so_far, pack(0)) };
            unrolled!(slot < WIDTH => {
                if slot > 0 && batch.has(slot) {
                    so_far = op.fold(so_far, pack(slot));
                }
            });
            if !batch.advance() {
                return op.finish(so_far).first(8);
            }
        }
    }

    /// Ends `round`. The whole group makes this call, after a sync.
    ///
    /// Stamps repeat, so each half is wiped once in each cycle of them, when it has just been read.
    /// The fences put the wipe before the packets that peers send two rounds later.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub unsafe fn end_round(&self, coop: impl Coop, round: u32) {
        let rounds_left = MAILBOX_STAMPS - 1 - round % MAILBOX_STAMPS;
        // SAFETY: the mailbox is this rank's, and the whole group is here.
        unsafe {
            if self.index == 0 {
                memory::store_bits(self.on_this_rank(self.mailbox), 4, round.wrapping_add(1).into());
            }
            if rounds_left > 2 {
                return coop.sync();
            }
            call_check::withdraw_notice(self.comm);
            let (half, mut at) = (self.on_this_rank(self.half(round)), self.index * PACKET_BYTES);
            while rounds_left > 0 && at < self.half_bytes() {
                thread::keep_rolled();
                memory::store_packet(half + u64::from(at), [0; 2]);
                at = thread::opaque_32(at + coop.size() * PACKET_BYTES);
            }
            coop.sync();
        }
        memory::release_fence();
    }

    /// Sends each batch of ranks, in this rank's rotation, its `words`.
    #[inline(always)]
    unsafe fn send_batches(&mut self, words: impl Fn(&Self, Batch) -> [u64; WIDTH]) {
        let mut batch = Batch::first(self.ranks);
        loop {
            // SAFETY: see the module's contract.
            let (words, state) = (words(self, batch), unsafe { self.state() });
            if !state.is_well() {
                return;
            }
            unrolled!(slot < WIDTH => {
                if batch.has(slot) {
                    // SAFETY: see the module's contract.
                    unsafe { self.send(self.shot(state), self.rank_at(batch.at(slot)), words[slot]) };
                }
            });
            if !batch.advance() {
                return;
            }
        }
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    unsafe fn send(&self, shot: Shot, rank: u32, bits: u64) {
        let (address, [low, high]) = (shot.address + u64::from(self.rank * MAILBOX_ROW_BYTES), shot.stamps);
        let packet = [u64::from(low) << 32 | bits & 0xffff_ffff, u64::from(high) << 32 | bits >> 32];
        // SAFETY: see the module's contract.
        unsafe { memory::store_packet(self.comm.resources.on_rank(address, rank), packet) }
    }

    /// Polls for the packets of a batch of ranks, all at once. The lane has sent its own.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    unsafe fn receive(&mut self, is_first_shot: bool, batch: Batch) -> [u64; WIDTH] {
        let (shot, mut deadline) = (self.shot(self.state), Deadline::default());
        let first = self.on_this_rank(shot.address + u64::from(batch.first * MAILBOX_ROW_BYTES));
        let mut packets = [[0; 2]; WIDTH];
        // Zero for a packet that has come.
        let staleness =
            |[low, high]: [u64; 2]| ((low >> 32) as u32 ^ shot.stamps[0]) | ((high >> 32) as u32 ^ shot.stamps[1]);
        while self.state.is_well() {
            thread::keep_rolled();
            let mut stale = 0;
            unrolled!(slot < WIDTH => {
                if batch.has(slot) {
                    // SAFETY: see the module's contract.
                    packets[slot] = unsafe { memory::load_packet(first + slot as u64 * u64::from(MAILBOX_ROW_BYTES)) };
                }
            });
            unrolled!(slot < WIDTH => { stale |= if batch.has(slot) { staleness(packets[slot]) } else { 0 } });
            if stale == 0 {
                break;
            }
            if deadline.is_time_to_look() {
                let mut missing = NOBODY;
                unrolled!(slot < WIDTH => {
                    if batch.has(slot) && staleness(packets[slot]) != 0 {
                        missing = missing.min(batch.at(slot));
                    }
                });
                // SAFETY: the communicator is live.
                if unsafe { deadline.look(self.comm, missing, is_first_shot) } {
                    self.state.missing = missing;
                }
            }
        }
        let mut received = [0; WIDTH];
        unrolled!(slot < WIDTH => { received[slot] = packets[slot][0] & 0xffff_ffff | packets[slot][1] << 32 });
        received
    }

    #[inline(always)]
    fn shot(&self, State { round, hash, .. }: State) -> Shot {
        let count = round % MAILBOX_STAMPS + 1;
        let stamps = [count | hash << ROUND_BITS, count | hash >> ROUND_BITS << ROUND_BITS];
        Shot { address: self.half(round) + u64::from(self.offset), stamps }
    }

    #[inline(always)]
    fn on_this_rank(&self, address: u64) -> u64 {
        self.comm.resources.on_rank(address, self.rank)
    }

    /// Each rank starts at the next one, so that they load different links, and ends with itself.
    #[inline(always)]
    fn rank_at(&self, step: u32) -> u32 {
        let ahead = self.rank + 1 + step;
        ahead.min(ahead.wrapping_sub(self.ranks))
    }

    #[inline(always)]
    fn half(&self, round: u32) -> u64 {
        self.mailbox + u64::from(MAILBOX_ROW_BYTES + round % 2 * self.half_bytes())
    }

    #[inline(always)]
    fn half_bytes(&self) -> u32 {
        abi::mailbox_half_bytes(self.comm.mailbox_threads, self.ranks)
    }
}

/// Up to [`WIDTH`] consecutive numbers, of which `left` remain.
#[derive(Clone, Copy)]
struct Batch {
    first: u32,
    left: u32,
}

impl Batch {
    #[inline(always)]
    fn first(count: u32) -> Self {
        Self { first: 0, left: count }
    }

    #[inline(always)]
    fn has(self, slot: usize) -> bool {
        slot == 0 || (slot as u32) < self.left
    }

    #[inline(always)]
    fn at(self, slot: usize) -> u32 {
        self.first + slot as u32
    }

    /// Moves on to the next batch, if there is one.
    #[inline(always)]
    fn advance(&mut self) -> bool {
        if self.left <= WIDTH as u32 {
            return false;
        }
        [self.first, self.left] = [self.first + WIDTH as u32, self.left - WIDTH as u32].map(thread::opaque_32);
        true
    }
}
