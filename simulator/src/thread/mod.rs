//! What the running GPU thread can do: find its place, meet its group, and use memory.
//!
//! # Panics
//!
//! Unless it says otherwise, every function here panics outside the body of a running [`Launch`](crate::Launch).

mod memory;

use core::panic::Location;
use core::time::Duration;

pub use memory::*;

use crate::check::{ByAddress, Site};
use crate::clock::running_time;
use crate::libraries::is_unwinding;
use crate::memory::STATIC_SHARED_BYTES;
pub use crate::run::Violation;
use crate::run::current::{is_in_kernel, pause, with};
use crate::run::{Group, Pause, Vote};

fn unflatten(index: u32, [x, y, z]: [u32; 3]) -> [u32; 3] {
    if y == 1 && z == 1 { [index, 0, 0] } else { [index % x, index / x % y, index / x / y] }
}

/// This thread's place in its block.
pub fn thread_index() -> [u32; 3] {
    with(|state| unflatten(state.thread().index.into(), state.block().shape))
}

/// The threads of a block along x, y and z.
pub fn block_shape() -> [u32; 3] {
    with(|state| state.block().shape)
}

/// This block's place in the grid.
pub fn block_index() -> [u32; 3] {
    with(|state| unflatten(state.block().actor.block(), state.block().grid))
}

/// The blocks along x, y and z.
pub fn grid_shape() -> [u32; 3] {
    with(|state| state.block().grid)
}

fn meet(vote: Vote, group: impl FnOnce(u16) -> Group) -> Vote {
    let warp = with(|state| {
        state.thread().vote = vote;
        state.thread().index / 32
    });
    pause(Pause::Sync(group(warp)));
    with(|state| state.thread().vote)
}

/// Waits for `threads` neighbouring threads at the block's hardware barrier `id`, and tells whether all voted `true`.
pub fn vote_warps(id: u32, threads: u32, yes: bool) -> bool {
    meet(Vote { yes, ..Vote::default() }, |_| Group::Warps { id, threads }).yes
}

/// Waits for the neighbouring lanes of this warp that are in `mask`, and tells whether all voted `true`.
pub fn vote_lanes(mask: u32, yes: bool) -> bool {
    meet(Vote { yes, ..Vote::default() }, |warp| Group::Lanes { warp, mask, orders: true }).yes
}

/// Waits for the lanes in `mask`, and gives those that voted `true`. It orders no memory.
pub fn ballot(mask: u32, yes: bool) -> u32 {
    meet(Vote { yes, ..Vote::default() }, |warp| Group::Lanes { warp, mask, orders: false }).ballot
}

/// Waits for the lanes in `mask`, and gives the `value` of lane `from`. It orders no memory.
pub fn shuffle(mask: u32, value: u32, from: u32) -> u32 {
    meet(Vote { value, from, ..Vote::default() }, |warp| Group::Lanes { warp, mask, orders: false }).value
}

/// The address of the shared memory that every block has: 8 bytes for each warp, and then for each thread.
pub fn static_shared() -> u64 {
    with(|state| state.block().shared.start())
}

/// The address of the shared memory that the launch asked for.
pub fn dynamic_shared() -> u64 {
    static_shared() + STATIC_SHARED_BYTES
}

/// The same, for the kernel's own raw accesses. A store a little past its end is reported when the block has ended.
pub fn raw_dynamic_shared() -> u64 {
    with(|state| state.lend_shared());
    dynamic_shared()
}

/// Its size.
pub fn dynamic_shared_bytes() -> u32 {
    with(|state| state.block().shared.dynamic_bytes() as u32)
}

/// That of the [`Rank`](crate::Rank).
pub fn fault_sink() -> u64 {
    with(|state| state.machine.ranks[state.actor().rank() as usize].fault_sink)
}

/// The clock by which kernels' waits end. It is the [host's](crate::running_time), but skips a wait that is in vain.
pub fn now() -> Duration {
    with(|state| running_time() + state.skipped)
}

/// Comes between two polls. The thread goes on when what it has read changes, or after a while.
pub fn relax() {
    pause(Pause::Poll);
}

/// Ends the whole launch, with no error.
pub fn stop() -> ! {
    loop {
        pause(Pause::Stop);
        assert!(!is_unwinding(), "a kernel that is unwinding cannot go on");
    }
}

/// Says that the kernel may have run beside the one before it until now. An earlier access to global memory is a race.
pub fn await_earlier_kernels() {
    with(|state| state.await_earlier_kernels());
}

/// Writes a line to standard output.
pub fn print(line: &str) {
    with(|_| println!("{line}"));
}

/// Posts bytes to a rank, over a network that takes no time. They carry this thread's order with them.
pub fn send(receiver: u32, bytes: Vec<u8>) {
    with(|state| state.send(receiver, bytes));
}

/// The next bytes that a rank has [sent](send) to this one, if there are any.
pub fn receive(sender: u32) -> Option<Vec<u8>> {
    with(|state| state.receive(sender))
}

/// Until it is dropped, reports give one line of source for all that this thread does.
pub struct Line(Site);

impl Line {
    /// If there is a line already and `location` is in a file under `library`, that one stays.
    pub fn enter(location: &'static Location<'static>, library: &str) -> Self {
        Self(enter_site(Site::Call(ByAddress::of(location)), location.file().starts_with(library)))
    }
}

/// Returns the site before. If there was one and this `is_inner`, that one stays.
#[inline]
pub(crate) fn enter_site(site: Site, is_inner: bool) -> Site {
    with(|state| {
        let outer = state.thread().site;
        if !is_inner || outer == Site::Unknown {
            state.thread().site = site;
        }
        outer
    })
}

impl Drop for Line {
    fn drop(&mut self) {
        if is_in_kernel() {
            with(|state| state.thread().site = self.0);
        }
    }
}

/// Until it is dropped, no other thread runs unless this one waits.
pub struct KeptTurn(());

/// Keeps the other threads from [stopping](stop) the launch in the middle of what follows.
pub fn keep_turn() -> KeptTurn {
    set_keeps_turn(true);
    KeptTurn(())
}

impl Drop for KeptTurn {
    fn drop(&mut self) {
        set_keeps_turn(false);
    }
}

pub(crate) fn set_keeps_turn(keeps: bool) {
    if is_in_kernel() {
        with(|state| state.thread().keeps_turn = keeps);
    }
}
