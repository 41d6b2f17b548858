//! Runs one rank's launch on the calling thread.
//!
//! Blocks start in order, one at a time, which keeps few stacks alive. When every started thread
//! has only polled for a while, the next block joins them, in case it is the one they wait for.

use core::ops::Range;
use std::collections::{BTreeMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use corosensei::stack::Stack;
use corosensei::{Coroutine, CoroutineResult};

use crate::launch::Launch;
use crate::links::Path;
use crate::stack::ThreadStack;
use crate::thread::{GpuThread, Group, Pause, STATIC_SHARED_BYTES, Vote, clear_current};

/// Each has a stack of its own.
const MAX_STARTED_THREADS: u32 = 2048;
/// How long the started threads only poll before the next block joins them.
const STALL_TIME: Duration = Duration::from_millis(50);
/// New shared memory holds NaNs, so that a kernel which counts on zeros fails.
const UNSET: u128 = u128::MAX;

struct Task {
    block: u32,
    /// What the thread is resumed with.
    vote: Vote,
    coroutine: Coroutine<Vote, Pause, (), ThreadStack>,
}

/// Runs launches, and keeps their stacks for the next one.
#[derive(Default)]
pub struct Simulator {
    spare_stacks: Vec<ThreadStack>,
    /// That of each block that has started and may still run.
    shared_memory: Vec<Vec<u128>>,
    ready: VecDeque<Task>,
    syncing: BTreeMap<(u32, Group), Vec<Task>>,
}

impl Simulator {
    /// Runs `launch` to its end, or until a thread [stops](crate::thread::stop) it.
    ///
    /// # Errors
    ///
    /// What a GPU could not have reported: a panic's text, a deadlock, or a lack of stacks.
    pub fn run(&mut self, launch: &Launch<'_>) -> Result<(), String> {
        let outcome = catch_unwind(AssertUnwindSafe(|| self.schedule(launch)));
        clear_current();
        let syncing = core::mem::take(&mut self.syncing).into_values().flatten();
        for mut task in self.ready.drain(..).chain(syncing) {
            // SAFETY: nothing outside a kernel's stack points into it. As on a GPU, an aborted
            // thread runs no destructors.
            unsafe { task.coroutine.force_reset() };
        }
        outcome.unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            Err(format!("the kernel panicked: {}", text.unwrap_or("no message")))
        })
    }

    fn schedule(&mut self, launch: &Launch<'_>) -> Result<(), String> {
        let threads: u32 = launch.block.iter().product();
        let mut blocks = 0..launch.grid.iter().product();
        let (mut alive, mut polls, mut polling_since) = (0, 0, None);
        loop {
            let stalled = polling_since.is_some_and(|since: Instant| since.elapsed() > STALL_TIME);
            if (alive == 0 || stalled && alive + threads <= MAX_STARTED_THREADS)
                && let Some(block) = blocks.next()
            {
                if alive == 0 {
                    self.shared_memory.clear();
                }
                let shared = self.allocate_shared(STATIC_SHARED_BYTES + launch.shared_bytes);
                (0..threads).try_for_each(|index| self.start(launch, block, index, shared.clone()))?;
                (alive, polls, polling_since) = (alive + threads, 0, None);
            }
            let Some(mut task) = self.ready.pop_front() else {
                return self.syncing.first_key_value().map_or(Ok(()), |((block, _), waiting)| {
                    Err(format!(
                        "{} threads of block {block} wait at a group sync that the rest of their group never \
                         reaches; every thread of a group must make the same calls",
                        waiting.len(),
                    ))
                });
            };
            match task.coroutine.resume(task.vote) {
                CoroutineResult::Yield(Pause::Poll) => {
                    self.ready.push_back(task);
                    polls += 1;
                    if polls >= self.ready.len() {
                        polls = 0;
                        idle(*polling_since.get_or_insert_with(Instant::now));
                    }
                    continue;
                }
                CoroutineResult::Yield(Pause::Turn) => {
                    self.ready.push_back(task);
                    // It may be in a wait all the same, so the block can still count as stalled.
                    polls = 0;
                    continue;
                }
                CoroutineResult::Yield(Pause::Sync { group, threads, vote }) => {
                    self.join(Task { vote, ..task }, group, threads);
                }
                CoroutineResult::Yield(Pause::Stop) => {
                    self.ready.push_back(task);
                    return Ok(());
                }
                CoroutineResult::Return(()) => {
                    self.spare_stacks.push(task.coroutine.into_stack());
                    alive -= 1;
                }
            }
            (polls, polling_since) = (0, None);
        }
    }

    fn allocate_shared(&mut self, bytes: u32) -> Range<u64> {
        let memory = self.shared_memory.push_mut(vec![UNSET; (bytes as usize).div_ceil(size_of::<u128>())]);
        let start = memory.as_mut_ptr() as u64;
        start..start + u64::from(bytes)
    }

    fn start(&mut self, launch: &Launch<'_>, block: u32, index: u32, shared: Range<u64>) -> Result<(), String> {
        let stack = self.spare_stacks.pop().map_or_else(ThreadStack::new, Ok).map_err(|error| {
            "no stack for a simulated thread; use fewer ranks or smaller blocks: ".to_string() + &error.to_string()
        })?;
        let addresses = stack.limit().get() as u64..stack.base().get() as u64;
        let launch = core::ptr::from_ref(launch).cast::<()>();
        let coroutine = Coroutine::with_stack(stack, move |yielder, _| {
            // SAFETY: `run` borrows the launch until every coroutine has ended or been reset.
            let launch = unsafe { &*launch.cast::<Launch<'_>>() };
            let (path, accesses, report) = Default::default();
            let thread = GpuThread { launch, block, index, stack: addresses, shared, path, accesses, report, yielder };
            thread.make_current();
            (launch.body)();
        });
        self.ready.push_back(Task { block, vote: Vote::default(), coroutine });
        Ok(())
    }

    fn join(&mut self, task: Task, group: Group, threads: u32) {
        let key = (task.block, group);
        let waiting = self.syncing.entry(key).or_default();
        waiting.push(task);
        if waiting.len() == threads as usize {
            let path = waiting.iter().map(|task| task.vote.path).fold(Path::default(), Path::joined);
            let (yes, mut values) = (waiting.iter().all(|task| task.vote.yes), [0; 32]);
            waiting.iter().for_each(|task| values[task.vote.lane as usize] = task.vote.value);
            let answer = |own: Vote| Vote { yes, path, value: values[own.from as usize], ..own };
            // Last in, first out: a kernel that relies on the order of its threads should fail.
            self.ready.extend(waiting.drain(..).rev().map(|task| Task { vote: answer(task.vote), ..task }));
            self.syncing.remove(&key);
        }
    }
}

/// Gives the core to the other ranks, which may be more than there are cores.
fn idle(since: Instant) {
    if since.elapsed() < Duration::from_millis(2) {
        std::thread::yield_now();
    } else {
        std::thread::sleep(Duration::from_micros(50));
    }
}
