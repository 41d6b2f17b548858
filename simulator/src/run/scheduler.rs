//! Gives the threads their turns, and decides what to do when none can go on.
//!
//! A launch starts with one block, which keeps few threads alive. When all wait, more blocks join them, in case those
//! are the ones that they wait for.

use core::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use super::preemption::Timer;
use super::stacks::Stacks;
use super::{Command, Pause, State, current};
use crate::clock::running_time;
use crate::machine::{Condition, Failure, Machine};

/// How many threads run between two looks at the host's commands and the clock.
const TURNS_PER_LOOK: usize = 64;
/// How long blocks are held back for a rank that has yet to launch.
const LATE_LAUNCH: Duration = Duration::from_millis(5);
/// While some threads run, those that poll are woken this often.
const WAKING: Duration = Duration::from_millis(20);
/// If no thread ends in this time, more blocks start all the same.
const STARVING: Duration = Duration::from_millis(100);
/// A kernel's own waits may find a better cause than a deadlock. They get this many polls, and this long.
const HOPELESS: (u32, Duration) = (64, Duration::from_millis(100));
/// A loop of the program's own may be about to give up.
const HOPELESS_SPIN: Duration = Duration::from_secs(1);
/// How long after the deadline a kernel is given to end by itself.
const GRACE: Duration = Duration::from_secs(1);

/// How long a launch may go on once its rank has failed, whatever it does.
const AFTER_FAILURE: Duration = Duration::from_secs(10);

/// Tells how long a count has stood still.
#[derive(Default)]
struct Stillness(u64, Duration);

impl Stillness {
    fn of(&mut self, count: u64, now: Duration) -> Duration {
        if count != self.0 {
            *self = Self(count, now);
        }
        now - self.1
    }
}

pub struct Scheduler {
    state: RefCell<State>,
    stacks: Stacks,
    /// `None` once the host has gone.
    commands: Option<Receiver<Command>>,
    timer: Option<Timer>,
    progress: Stillness,
    activity: Stillness,
    spins: Stillness,
    ends: Stillness,
    next_waking: Duration,
    /// How often all have polled in vain, and how many of those times nobody could have launched anything.
    vain_polls: [u32; 2],
}

impl Scheduler {
    pub fn serve(machine: Machine, commands: Receiver<Command>) {
        let timer = Timer::new(|| current::pause(Pause::Preempted)).inspect_err(|error| {
            let failure = Failure::Other(format!("no timer for the simulator; raise `ulimit -i`: {error}"));
            machine.ranks.iter().for_each(|rank| rank.monitor.fail(failure.clone()));
        });
        let (state, commands, timer) = (RefCell::new(State::new(machine)), Some(commands), timer.ok());
        let (stacks, progress, activity, spins, ends, next_waking, vain_polls) = Default::default();
        let mut scheduler =
            Self { state, stacks, commands, timer, progress, activity, spins, ends, next_waking, vain_polls };
        while scheduler.commands.is_some() || !scheduler.state.get_mut().threads.is_empty() {
            scheduler.round();
        }
    }

    fn round(&mut self) {
        self.end_doomed();
        let is_idle = self.state.get_mut().threads.is_empty();
        self.timer.iter().for_each(|timer| timer.set_running(!is_idle));
        self.take_commands(if is_idle { Duration::MAX } else { Duration::ZERO });
        self.timer.iter().for_each(|timer| timer.set_running(true));
        for _ in 0..TURNS_PER_LOOK {
            self.end_doomed();
            let Some(thread) = self.state.get_mut().ready.pop_front() else { break };
            self.resume(thread);
        }
        self.end_doomed();
        if !self.state.get_mut().threads.is_empty() {
            self.look();
        }
    }

    /// Waits up to `limit` for the first.
    fn take_commands(&mut self, limit: Duration) {
        let Some(commands) = &self.commands else {
            return std::thread::sleep(limit.min(WAKING));
        };
        match if limit.is_zero() { Ok(None) } else { commands.recv_timeout(limit).map(Some) } {
            Ok(first) => first.into_iter().chain(commands.try_iter()).for_each(|it| self.state.get_mut().obey(it)),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => self.commands = None,
        }
    }

    fn end_doomed(&mut self) {
        let state = self.state.get_mut();
        while let Some(actor) = state.doomed.pop() {
            state.kill(actor).into_iter().for_each(|thread| self.stacks.end(thread));
        }
    }

    fn resume(&mut self, thread: usize) {
        self.state.get_mut().current = thread;
        let started =
            if self.stacks.has_started(thread) { Ok(()) } else { self.stacks.start(thread, current::run_kernel) };
        let resume = || catch_unwind(AssertUnwindSafe(|| self.stacks.resume(thread)));
        let outcome = started.map(|()| current::lending(&self.state, resume));
        let state = self.state.get_mut();
        let failure = match outcome {
            Ok(Ok(false)) => return,
            Ok(Ok(true)) => {
                self.stacks.end(thread);
                return state.end_thread();
            }
            Ok(Err(panic)) => Failure::of_panic(&*panic),
            Err(error) => {
                Failure::Other(format!("no stack for a simulated thread; use fewer ranks or smaller blocks: {error}"))
            }
        };
        state.abandon(state.actor(), failure);
    }

    /// Sees to the threads that wait.
    fn look(&mut self) {
        let (state, now) = (self.state.get_mut(), running_time());
        state.waits.known_progress = state.waits.progress;
        let stalled = self.progress.of(state.waits.progress, now);
        let quiet = self.activity.of(state.waits.progress + state.waits.activity, now);
        let has_spun = self.spins.of(state.waits.spins, now) < HOPELESS_SPIN && state.waits.spins > 0;
        let is_starving = self.ends.of(state.waits.ended_threads, now) > STARVING;
        if quiet.is_zero() {
            self.vain_polls = [0; 2];
        }
        let all_wait = state.ready.is_empty();
        let is_closed = all_wait && state.is_closed();
        if is_starving || is_closed || all_wait && stalled > LATE_LAUNCH {
            self.ends.1 = now;
            if state.start_more_blocks() {
                return;
            }
        }
        if !all_wait && now < self.next_waking {
            return;
        }
        if all_wait {
            self.vain_polls = [self.vain_polls[0] + 1, if is_closed { self.vain_polls[1] + 1 } else { 0 }];
        }
        let is_hopeless = self.vain_polls[1] > HOPELESS.0 && quiet > if has_spun { HOPELESS_SPIN } else { HOPELESS.1 };
        state.end_failed_launches(now);
        if stalled > GRACE {
            state.end_vain_waits(is_hopeless, stalled - GRACE > state.machine.timeout);
        }
        if is_hopeless && state.is_healthy() {
            state.report_deadlock();
            state.waits.progress += 1;
        }
        if all_wait {
            self.take_commands(Duration::from_micros(50) * self.vain_polls[0].saturating_sub(2).min(20));
        }
        self.next_waking = now + WAKING + Duration::from_micros(20) * self.state.get_mut().wake_all() as u32;
    }
}

impl State {
    /// Doubles the running blocks of each launch, as far as the GPU has room.
    fn start_more_blocks(&mut self) -> bool {
        let mut has_started = false;
        for rank in 0..self.gpus.len() {
            for stream in 0..self.gpus[rank].streams.len() {
                if let Some(run) = &self.gpus[rank].streams[stream].run {
                    let (actor, blocks) = (run.actor, self.gpus[rank].room_for(run).min(run.alive));
                    (0..blocks).for_each(|_| has_started |= self.start_block(actor));
                }
            }
        }
        has_started
    }

    fn end_failed_launches(&mut self, now: Duration) {
        let failed = self
            .gpus
            .iter_mut()
            .zip(&self.machine.ranks)
            .filter(|(_, rank)| rank.monitor.condition() != Condition::Healthy);
        for run in failed.flat_map(|(gpu, _)| &mut gpu.streams).filter_map(|stream| stream.run.as_mut()) {
            self.doomed.extend((now - *run.failed_at.get_or_insert(now) > AFTER_FAILURE).then_some(run.actor));
        }
    }

    /// Ends the launches whose own loops know nothing of failures or of the deadline.
    fn end_vain_waits(&mut self, is_hopeless: bool, is_late: bool) {
        let conditions = Vec::from_iter(self.machine.ranks.iter().map(|rank| rank.monitor.condition()));
        let failed = conditions.iter().position(|&condition| condition == Condition::Failed);
        for (actor, kernel) in
            Vec::from_iter(self.gpus.iter().flat_map(|gpu| gpu.runs()).map(|run| (run.actor, run.launch().name)))
        {
            if conditions[actor.rank() as usize] != Condition::Healthy {
                self.doomed.push(actor);
            } else if let Some(failed) = failed.filter(|_| is_hopeless) {
                self.machine.ranks[actor.rank() as usize].monitor.fail(Failure::Peer(failed as u32));
                // Its own waits get the time to end, and to poison its output.
                self.waits.progress += 1;
            } else if is_late {
                let failure = format!(
                    "`{kernel}` on rank {} has got nowhere for {:?}; check that every rank makes its launch and that \
                     something ends the kernel's loops, or raise the timeout",
                    actor.rank(),
                    self.machine.timeout,
                );
                self.abandon(actor, Failure::Other(failure));
            }
        }
    }
}
