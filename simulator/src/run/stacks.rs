//! The coroutines of simulated threads, and their stacks.
//!
//! A GPU holds far more threads than a process can have stacks. So beyond some number they share them, and the few
//! bytes that a thread uses are copied away while another has its stack.

use core::sync::atomic::{AtomicUsize, Ordering};
use core::{ptr, slice};
use std::io;
use std::ops::Range;

use corosensei::stack::{DefaultStack, Stack, StackPointer};
use corosensei::{Coroutine, Yielder};

const STACK_BYTES: usize = 256 << 10;
const MOST_IN_SIMULATOR: usize = 8192;
/// A stack takes two of the 65,530 mappings that Linux allows a process by default.
const MOST_IN_PROCESS: usize = 24_000;
/// More than the frames of a switch take, below that of [`suspend`].
const SWITCH_BYTES: usize = 768;

static IN_PROCESS: AtomicUsize = AtomicUsize::new(0);

/// A running thread's way back. It tells the lowest address of its stack that it needs.
pub type Way = Yielder<(), usize>;

#[inline(never)]
pub fn suspend(way: &Way) {
    let here = 0u8;
    way.suspend(ptr::from_ref(core::hint::black_box(&here)).expose_provenance() - SWITCH_BYTES);
}

struct Slot {
    stack: DefaultStack,
    users: u32,
    /// The thread whose bytes it has.
    occupant: Option<usize>,
}

struct Lent([StackPointer; 2]);

// SAFETY: it is a `DefaultStack`, which outlives the coroutine, and has the coroutine's bytes whenever that runs.
unsafe impl Stack for Lent {
    fn base(&self) -> StackPointer {
        self.0[1]
    }

    fn limit(&self) -> StackPointer {
        self.0[0]
    }
}

struct Task {
    coroutine: Coroutine<(), usize, (), Lent>,
    slot: usize,
    lowest: usize,
    saved: Vec<u8>,
}

impl Drop for Task {
    fn drop(&mut self) {
        // SAFETY: nothing outside a kernel's stack points into it. As on a GPU, an aborted thread runs no destructors.
        unsafe { self.coroutine.force_reset() };
    }
}

#[derive(Default)]
pub struct Stacks {
    /// By thread. They are dropped before their stacks.
    tasks: Vec<Option<Task>>,
    slots: Vec<Slot>,
    unused: Vec<usize>,
    last_shared: usize,
}

impl Stacks {
    pub fn has_started(&self, thread: usize) -> bool {
        self.tasks.get(thread).is_some_and(Option::is_some)
    }

    /// `body` gets the addresses of its stack too.
    pub fn start(&mut self, thread: usize, body: fn(&Way, Range<u64>)) -> io::Result<()> {
        let slot = self.choose_slot()?;
        self.evict(slot);
        let Slot { stack, users, occupant } = &mut self.slots[slot];
        (*users, *occupant) = (*users + 1, Some(thread));
        let (lent, addresses) =
            (Lent([stack.limit(), stack.base()]), stack.limit().get() as u64..stack.base().get() as u64);
        let coroutine = Coroutine::with_stack(lent, move |way, ()| body(way, addresses));
        self.tasks.resize_with(self.tasks.len().max(thread + 1), || None);
        self.tasks[thread] = Some(Task { coroutine, slot, lowest: 0, saved: Vec::new() });
        Ok(())
    }

    fn choose_slot(&mut self) -> io::Result<usize> {
        if let Some(slot) = self.unused.pop() {
            return Ok(slot);
        }
        let count = self.slots.len();
        if count == 0 || count < MOST_IN_SIMULATOR && IN_PROCESS.load(Ordering::Relaxed) < MOST_IN_PROCESS {
            self.slots.push(Slot { stack: DefaultStack::new(STACK_BYTES)?, users: 0, occupant: None });
            IN_PROCESS.fetch_add(1, Ordering::Relaxed);
            return Ok(count);
        }
        self.last_shared = (self.last_shared + 1) % count;
        Ok(self.last_shared)
    }

    fn evict(&mut self, slot: usize) {
        let Slot { stack, occupant, .. } = &mut self.slots[slot];
        if let Some(task) = occupant.take().and_then(|thread| self.tasks[thread].as_mut()) {
            // SAFETY: the thread is suspended, and these are the bytes of its stack that it has used.
            let used = unsafe { slice::from_raw_parts(task.lowest as *const u8, stack.base().get() - task.lowest) };
            used.clone_into(&mut task.saved);
        }
    }

    /// Runs a thread that has started, and tells whether it has ended.
    pub fn resume(&mut self, thread: usize) -> bool {
        let Some(slot) = self.tasks[thread].as_ref().map(|task| task.slot) else { return true };
        let is_away = self.slots[slot].occupant != Some(thread);
        if is_away {
            self.evict(slot);
            self.slots[slot].occupant = Some(thread);
        }
        let Some(task) = &mut self.tasks[thread] else { return true };
        if is_away {
            // SAFETY: they go back to where they came from, and the stack is nobody else's now.
            unsafe { (task.lowest as *mut u8).copy_from_nonoverlapping(task.saved.as_ptr(), task.saved.len()) };
        }
        task.coroutine.resume(()).as_yield().map(|lowest| task.lowest = lowest).is_none()
    }

    /// Forgets a thread, however far it has come.
    pub fn end(&mut self, thread: usize) {
        let Some(task) = self.tasks.get_mut(thread).and_then(Option::take) else { return };
        let slot = &mut self.slots[task.slot];
        slot.occupant.take_if(|occupant| *occupant == thread);
        slot.users -= 1;
        self.unused.extend((slot.users == 0).then_some(task.slot));
    }
}

impl Drop for Stacks {
    fn drop(&mut self) {
        IN_PROCESS.fetch_sub(self.slots.len(), Ordering::Relaxed);
    }
}
