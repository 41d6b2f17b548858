//! The running GPU thread: its place in the grid, and its way back to the scheduler.

use core::cell::Cell;
use core::ops::Range;
use core::ptr;

use corosensei::Yielder;

use super::links::Path;
use super::simulator::{Group, Launch, Pause, Vote, WARP_SLOT_BYTES};

/// A thread that ran to its end alone would stride through a whole buffer, and leave nothing in the
/// caches for its neighbours.
const ACCESSES_PER_TURN: u32 = 256;

pub(super) struct GpuThread<'a> {
    pub launch: &'a Launch<'a>,
    pub block: u32,
    pub index: u32,
    pub stack: Range<u64>,
    /// The warps' slots, and then what the launch asked for.
    pub shared: Range<u64>,
    pub path: Cell<Path>,
    pub accesses: Cell<u32>,
    pub yielder: &'a Yielder<Vote, Pause>,
}

std::thread_local! {
    /// Null except while a GPU thread runs.
    static CURRENT: Cell<*const ()> = const { Cell::new(ptr::null()) };
}

impl GpuThread<'_> {
    pub fn make_current(&self) {
        CURRENT.set(ptr::from_ref(self).cast());
    }

    pub fn follow(&self, path: Path) {
        self.path.set(path);
        self.launch.traffic.trips.update(|trips| trips.max(path.trips));
    }

    pub fn take_turns(&self) {
        self.accesses.update(|accesses| (accesses + 1) % ACCESSES_PER_TURN);
        if self.accesses.get() == 0 {
            self.pause(Pause::Turn);
        }
    }

    fn sync(&self, group: Group, threads: u32, vote: Vote) -> Vote {
        let vote = self.pause(Pause::Sync { group, threads, vote: Vote { path: self.path.get(), ..vote } });
        self.path.set(vote.path);
        vote
    }

    fn sync_lanes(&self, mask: u32, vote: Vote) -> Vote {
        self.sync(Group::Lanes { warp: self.index / 32, mask }, mask.count_ones(), vote)
    }

    /// Lets other threads run. After a group sync, returns the group's vote.
    fn pause(&self, why: Pause) -> Vote {
        // A barrier dropped by a panic must not wait for threads that will never come.
        if std::thread::panicking() {
            return Vote::default();
        }
        let vote = self.yielder.suspend(why);
        self.make_current();
        vote
    }
}

pub(super) fn clear_current() {
    CURRENT.set(ptr::null());
}

pub(super) fn with_current<R>(action: impl FnOnce(&GpuThread<'_>) -> R) -> R {
    // SAFETY: the pointer is set only while the coroutine whose stack holds the thread is running.
    let thread = unsafe { CURRENT.get().cast::<GpuThread<'_>>().as_ref() };
    action(thread.expect("device functions work only inside a kernel: declare one with `kernel!` and launch it"))
}

fn unflatten(index: u32, [x, y, _]: [u32; 3]) -> [u32; 3] {
    [index % x, index / x % y, index / x / y]
}

pub fn thread_index() -> [u32; 3] {
    with_current(|thread| unflatten(thread.index, thread.launch.block))
}

pub fn block_shape() -> [u32; 3] {
    with_current(|thread| thread.launch.block)
}

pub fn block_index() -> [u32; 3] {
    with_current(|thread| unflatten(thread.block, thread.launch.grid))
}

pub fn grid_shape() -> [u32; 3] {
    with_current(|thread| thread.launch.grid)
}

pub unsafe fn sync_block() {
    // SAFETY: the same contract.
    unsafe { vote_block(true) };
}

pub unsafe fn vote_block(vote: bool) -> bool {
    // SAFETY: the same contract.
    unsafe { vote_warps(0, block_shape().iter().product(), vote) }
}

pub unsafe fn sync_warps(id: u32, threads: u32) {
    // SAFETY: the same contract.
    unsafe { vote_warps(id, threads, true) };
}

pub unsafe fn vote_warps(id: u32, threads: u32, vote: bool) -> bool {
    with_current(|thread| thread.sync(Group::Warps { id }, threads, Vote { yes: vote, ..Vote::default() }).yes)
}

pub unsafe fn sync_lanes(mask: u32) {
    // SAFETY: the same contract.
    unsafe { vote_lanes(mask, true) };
}

pub unsafe fn vote_lanes(mask: u32, vote: bool) -> bool {
    with_current(|thread| thread.sync_lanes(mask, Vote { yes: vote, ..Vote::default() }).yes)
}

pub unsafe fn shuffle(mask: u32, value: u32, from: u32) -> u32 {
    with_current(|thread| {
        thread.sync_lanes(mask, Vote { value, lane: thread.index % 32, from, ..Vote::default() }).value
    })
}

pub fn shared() -> u64 {
    warp_slots() + u64::from(WARP_SLOT_BYTES)
}

pub fn warp_slots() -> u64 {
    with_current(|thread| thread.shared.start)
}

pub fn now_ns() -> u64 {
    super::clock::running_time().as_nanos() as u64
}

pub fn relax() {
    with_current(|thread| thread.pause(Pause::Poll));
}

/// Ends the launch after this thread has reported a fault.
pub fn exit() -> ! {
    loop {
        with_current(|thread| thread.yielder.suspend(Pause::Stop));
    }
}

pub use self::exit as trap;

pub fn keep_rolled() {}

pub fn await_earlier_kernels() {}

pub fn let_next_kernel_start() {}

pub use core::convert::{identity as opaque, identity as opaque_32, identity as pinned, identity as pinned_32};

pub fn fault_sink() -> u64 {
    with_current(|thread| thread.launch.machine.fault_sink)
}
