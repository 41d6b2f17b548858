//! The running GPU thread: its place in the grid, and its way back to the scheduler.
//!
//! # Panics
//!
//! Every function here panics outside the body of a running [`Launch`].

use core::cell::Cell;
use core::ops::Range;
use core::ptr;

use corosensei::Yielder;

use crate::launch::Launch;
use crate::links::{Access, Path};

/// A thread that ran to its end alone would stride through a whole buffer, and leave nothing in the
/// caches for its neighbours.
const ACCESSES_PER_TURN: u32 = 256;

/// The size of each block's [`static_shared`] memory.
pub const STATIC_SHARED_BYTES: u32 = 256;

/// The threads of a block that synchronise together.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Group {
    Warps { id: u32 },
    Lanes { warp: u32, mask: u32 },
}

/// What a thread brings to a group sync, and what it gets back.
#[derive(Clone, Copy, Default)]
pub(crate) struct Vote {
    pub yes: bool,
    pub path: Path,
    /// In a shuffle, the thread in `lane` swaps its `value` for that of lane `from`.
    pub value: u32,
    pub lane: u32,
    pub from: u32,
}

/// Why a thread hands control back.
pub(crate) enum Pause {
    Sync {
        group: Group,
        threads: u32,
        vote: Vote,
    },
    Poll,
    /// It could go on, but has had its turn.
    Turn,
    /// It ends the launch.
    Stop,
}

pub(crate) struct GpuThread<'a> {
    pub launch: &'a Launch<'a>,
    pub block: u32,
    pub index: u32,
    pub stack: Range<u64>,
    /// The static part, and then what the launch asked for.
    pub shared: Range<u64>,
    pub path: Cell<Path>,
    pub accesses: Cell<u32>,
    pub report: Cell<Option<fn(Violation)>>,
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

    fn follow(&self, path: Path) {
        self.path.set(path);
        self.launch.traffic.trips.update(|trips| trips.max(path.trips));
    }

    #[cold]
    fn refuse(&self, violation: Violation) -> ! {
        // Taken, because the report makes accesses too.
        match self.report.take() {
            Some(report) => report(violation),
            None => panic!("{violation:x?}"),
        }
        stop()
    }

    fn take_turns(&self) {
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

pub(crate) fn clear_current() {
    CURRENT.set(ptr::null());
}

fn with_current<R>(action: impl FnOnce(&GpuThread<'_>) -> R) -> R {
    // SAFETY: the pointer is set only while the coroutine whose stack holds the thread is running.
    let thread = unsafe { CURRENT.get().cast::<GpuThread<'_>>().as_ref() };
    action(thread.expect("device functions work only inside a kernel: declare one with `kernel!` and launch it"))
}

fn unflatten(index: u32, [x, y, _]: [u32; 3]) -> [u32; 3] {
    [index % x, index / x % y, index / x / y]
}

/// This thread's place in its block.
pub fn thread_index() -> [u32; 3] {
    with_current(|thread| unflatten(thread.index, thread.launch.block))
}

/// The threads of a block along x, y and z.
pub fn block_shape() -> [u32; 3] {
    with_current(|thread| thread.launch.block)
}

/// This block's place in the grid.
pub fn block_index() -> [u32; 3] {
    with_current(|thread| unflatten(thread.block, thread.launch.grid))
}

/// The blocks along x, y and z.
pub fn grid_shape() -> [u32; 3] {
    with_current(|thread| thread.launch.grid)
}

/// Waits for `threads` threads at the block's hardware barrier `id`, and tells whether all voted `true`.
pub fn vote_warps(id: u32, threads: u32, vote: bool) -> bool {
    with_current(|thread| thread.sync(Group::Warps { id }, threads, Vote { yes: vote, ..Vote::default() }).yes)
}

/// Waits for the lanes of this warp that are in `mask`, and tells whether all voted `true`.
pub fn vote_lanes(mask: u32, vote: bool) -> bool {
    with_current(|thread| thread.sync_lanes(mask, Vote { yes: vote, ..Vote::default() }).yes)
}

/// Waits for the lanes in `mask`, and gives the `value` of lane `from`.
pub fn shuffle(mask: u32, value: u32, from: u32) -> u32 {
    with_current(|thread| {
        thread.sync_lanes(mask, Vote { value, lane: thread.index % 32, from, ..Vote::default() }).value
    })
}

/// The address of the shared memory that every block has.
pub fn static_shared() -> u64 {
    with_current(|thread| thread.shared.start)
}

/// The address of the shared memory that the launch asked for.
pub fn dynamic_shared() -> u64 {
    static_shared() + u64::from(STATIC_SHARED_BYTES)
}

/// That of the [`Machine`](crate::Machine).
pub fn fault_sink() -> u64 {
    with_current(|thread| thread.launch.machine.fault_sink)
}

/// Lets the other threads run between two polls.
pub fn relax() {
    with_current(|thread| thread.pause(Pause::Poll));
}

/// Ends the whole launch, with no error.
pub fn stop() -> ! {
    loop {
        with_current(|thread| thread.yielder.suspend(Pause::Stop));
    }
}

/// An access at which a GPU would have faulted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the fields are those of `admit`")]
pub enum Violation {
    /// The address is no multiple of the size.
    Misaligned { address: u64, bytes: u64 },
    /// The bytes are outside all memory that the thread may use.
    Unmapped { address: u64, bytes: u64 },
}

/// Has this thread call `report` at a [`Violation`], after which the launch [stops](stop). Without that,
/// a violation is a panic of the kernel.
pub fn on_violation(report: fn(Violation)) {
    with_current(|thread| thread.report.set(Some(report)));
}

/// Checks and counts an access that the caller is about to make. Other threads may run first. It does
/// not return from a [`Violation`].
pub fn admit(address: u64, bytes: u64, access: Access) {
    with_current(|thread| {
        let Launch { machine, traffic, .. } = thread.launch;
        if !address.is_multiple_of(bytes) {
            thread.refuse(Violation::Misaligned { address, bytes });
        }
        if let Some(owner) = machine.owner(address, bytes) {
            thread.follow(thread.path.get().after(access, owner != machine.rank));
            if owner != machine.rank && access != Access::Peek {
                let counter = if access == Access::Store { &traffic.stored } else { &traffic.loaded };
                counter.update(|total| total + bytes);
            }
            if matches!(access, Access::Load | Access::Store) {
                thread.take_turns();
            }
        } else if !(thread.stack.contains(&address)
            || thread.shared.contains(&address) && address + bytes <= thread.shared.end
            || machine.private.iter().any(|range| range.contains(&address)))
        {
            thread.refuse(Violation::Unmapped { address, bytes });
        }
    });
}

/// Counts the wait of a fence for this thread's stores to other ranks.
pub fn count_fence() {
    with_current(|thread| thread.follow(thread.path.get().after_fence()));
}
