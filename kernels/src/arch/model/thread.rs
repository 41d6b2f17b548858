//! A loom thread as a thread of a block.

use std::cell::RefCell;
use std::vec::Vec;

use loom::sync::{Condvar, Mutex};

pub use crate::arch::cpu::thread::*;

/// A block's barrier, which orders as the hardware's does.
pub struct BlockState {
    threads: u32,
    /// Those of all rounds so far, in the order of arrival.
    votes: Mutex<Vec<bool>>,
    all_here: Condvar,
}

impl BlockState {
    pub fn of(threads: u32) -> std::sync::Arc<Self> {
        Self { threads, votes: Mutex::default(), all_here: Condvar::new() }.into()
    }
}

loom::thread_local! {
    static PLACE: RefCell<Option<(std::sync::Arc<BlockState>, u32)>> = RefCell::new(None);
}

pub fn become_thread(block: std::sync::Arc<BlockState>, index: u32) {
    PLACE.with(|place| place.replace(Some((block, index))));
}

/// `None` while loom's verdict unwinds the threads, whose barriers then must not ask it anything.
fn place() -> Option<(std::sync::Arc<BlockState>, u32)> {
    (!std::thread::panicking()).then(|| PLACE.with(|place| place.borrow().clone())).flatten()
}

pub fn thread_index() -> [u32; 3] {
    [place().map_or(0, |(_, index)| index), 0, 0]
}

pub fn block_shape() -> [u32; 3] {
    [place().map_or(1, |(block, _)| block.threads), 1, 1]
}

pub fn block_index() -> [u32; 3] {
    [0; 3]
}

pub fn grid_shape() -> [u32; 3] {
    [1; 3]
}

pub unsafe fn sync_block() {
    // SAFETY: the same contract.
    unsafe { vote_block(true) };
}

pub unsafe fn vote_block(vote: bool) -> bool {
    let Some((block, _)) = place().filter(|(block, _)| block.threads > 1) else { return vote };
    let (threads, mut votes) = (block.threads as usize, block.votes.lock().unwrap());
    votes.push(vote);
    let full = votes.len().next_multiple_of(threads);
    block.all_here.notify_all();
    while votes.len() < full {
        votes = block.all_here.wait(votes).unwrap();
    }
    !votes[full - threads..full].contains(&false)
}

// A model's span is its whole block, and its warp has one lane.

pub unsafe fn sync_warps(_id: u32, _threads: u32) {
    // SAFETY: the same contract.
    unsafe { sync_block() }
}

pub unsafe fn vote_warps(_id: u32, _threads: u32, vote: bool) -> bool {
    // SAFETY: the same contract.
    unsafe { vote_block(vote) }
}

pub unsafe fn sync_lanes(_mask: u32) {}

pub unsafe fn vote_lanes(_mask: u32, vote: bool) -> bool {
    vote
}

pub unsafe fn ballot(_mask: u32, vote: bool) -> u32 {
    vote.into()
}

pub unsafe fn shuffle(_mask: u32, value: u32, _from: u32) -> u32 {
    value
}

/// The time never runs out.
pub fn now_ns() -> u64 {
    1
}

pub fn relax() {
    loom::thread::yield_now();
}

pub fn await_earlier_kernels() {}
