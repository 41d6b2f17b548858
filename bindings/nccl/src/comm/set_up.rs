//! Setting symfuse up for a new communicator, on a thread for each rank.
//!
//! Our windows belong to a twin, split from the program's communicator. So they outlast an abort of that one, after
//! which kernels of ours may still be queued, and its order of calls and windows is the program's alone.

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use symfuse_collectives::{CollectiveOptions, Collectives};
use symfuse_host::{Communicator, Error, Probe, Result, World};

use crate::comm::family::{Family, Member};
use crate::comm::outcome::Outcome;
use crate::comm::{Comm, Rank};
use crate::lock::lock;
use crate::nccl::abi::{Config, Handle, IN_PROGRESS, SUCCESS, Status, is_error};
use crate::nccl::real::{self, real};
use crate::settings::{self, settings, tell};

const BETWEEN_POLLS: Duration = Duration::from_micros(200);

/// A rank whose communicator NCCL has begun to create.
pub struct Birth {
    pub comm: Arc<Comm>,
    pub parent: Option<Arc<Comm>>,
    pub family: Arc<Family>,
    /// The address at which the program waits for the handle, unless it has that already.
    pub answer: Option<usize>,
}

/// `status` is that of the call or the group that began them. It waits for those that NCCL has finished, and the others
/// go on in the background.
pub fn set_up_all(births: Vec<Birth>, status: Status) -> Result<()> {
    // All start before the first is waited for, as they wait for each other.
    let mut awaited = Vec::new();
    for birth in births {
        let handle = birth.comm.handle();
        // SAFETY: NCCL has just handed it out.
        let is_finished = status == SUCCESS && handle != 0 && unsafe { real::state(handle) } == SUCCESS;
        if is_error(status) {
            birth.conclude(Outcome::not_created(None));
        } else if is_finished {
            awaited.push((birth.comm.clone(), thread::spawn(move || birth.run())));
        } else {
            birth.comm.is_in_background.store(true, Ordering::Release);
            birth.parent.iter().for_each(|parent| lock(&parent.children).push(birth.comm.clone()));
            thread::spawn(move || birth.run());
        }
    }
    let (comms, threads): (Vec<_>, Vec<_>) = awaited.into_iter().unzip();
    threads.into_iter().for_each(|thread| drop(thread.join()));
    comms.iter().try_for_each(|comm| comm.check_set_up())
}

impl Birth {
    fn run(self) {
        // SAFETY: it is live, and the program waits for the set-up.
        let probe = |handle| real::inside(|| unsafe { Communicator::probe(handle as *mut c_void) });
        let Some(probed) = self.await_nccl().ok().and_then(|()| self.comm.unless_ended(probe)) else {
            return self.conclude(Outcome::not_created(None));
        };
        self.family.close();
        let outcome = match probed {
            Ok(Probe { size: 1, .. }) => Outcome::exempt(Some(1), "it has one rank"),
            Ok(Probe { spans_nodes: true, rank, size, .. }) => {
                if rank == 0 && settings().is_reproducible {
                    tell(format_args!(
                        "SYMFUSE_REPRODUCIBLE does not cover a communicator of {size} ranks that spans nodes"
                    ));
                }
                Outcome::exempt(Some(size), "its ranks are in several nodes")
            }
            Ok(Probe { device_api: false, size, .. }) => Outcome::failed(Some(size), &Error::NoDeviceApi),
            Ok(probe) => {
                let member = Member { rank: probe.rank, twin: self.split(&probe), comm: self.comm.clone() };
                if let Some((members, are_all)) = self.family.arrive(member, probe.size) {
                    wrap(&members, are_all, probe.size, &self.family);
                }
                while self.comm.outcome.get().is_none() && !self.family.is_given_up.load(Ordering::Relaxed) {
                    thread::sleep(BETWEEN_POLLS);
                }
                // Unless its family has given up, it has its outcome already.
                Outcome::not_created(Some(probe.size))
            }
            Err(error) if is_from_cuda_or_nccl(&error) => Outcome::failed_alone(None, &error),
            Err(error) => Outcome::failed(None, &error),
        };
        self.conclude(outcome);
    }

    /// A parent that has failed can still be shrunk, so its state counts only until the handle is there.
    fn await_nccl(&self) -> Result<()> {
        while self.comm.handle() == 0 {
            match self.parent.as_deref().map(state) {
                Some(Err(error)) if self.comm.handle() == 0 => return Err(error),
                _ => thread::sleep(BETWEEN_POLLS),
            }
        }
        await_call(&self.comm, || true)
    }

    fn split(&self, probe: &Probe) -> Result<Handle> {
        // Otherwise NCCL would make a context on GPU 0.
        probe.context.bind_to_thread()?;
        let (twin, config, [colour, key]) = (&self.comm.twin, Config::SMALLEST, [0, probe.rank as c_int]);
        // SAFETY: the parent is live, and its table entry outlasts NCCL's work on it.
        let split =
            |parent: Handle| unsafe { real!(ncclCommSplit(parent, colour, key, twin.as_ptr(), &raw const config)) };
        check("ncclCommSplit", self.comm.unless_ended(split).ok_or_else(ended)?)?;
        await_call(&self.comm, || twin.load(Ordering::Acquire) != 0).map(|()| twin.load(Ordering::Acquire))
    }

    fn conclude(&self, outcome: Outcome) {
        self.family.close();
        let _ = self.comm.outcome.set(outcome);
        self.publish();
    }

    /// Hands the program a handle that NCCL has written late. Once it has aborted the parent it wants none, and the
    /// parent keeps this child, to which NCCL may still write.
    fn publish(&self) {
        let hand_over = || {
            if let (Some(answer), handle @ 1..) = (self.answer, self.comm.handle()) {
                self.comm.register();
                // SAFETY: the program keeps the variable until it has the handle.
                unsafe { AtomicUsize::from_ptr(answer as *mut usize) }.store(handle, Ordering::Release);
            }
        };
        let Some(parent) = &self.parent else { return hand_over() };
        parent.unless_ended(|_| {
            hand_over();
            lock(&parent.children).retain(|child| !Arc::ptr_eq(child, &self.comm));
        });
    }
}

/// Waits until NCCL's work in the background has ended, and its result `is_written`.
fn await_call(comm: &Comm, is_written: impl Fn() -> bool) -> Result<()> {
    while state(comm)? == IN_PROGRESS || !is_written() {
        thread::sleep(BETWEEN_POLLS);
    }
    Ok(())
}

fn state(comm: &Comm) -> Result<Status> {
    // SAFETY: it has not ended.
    let state = comm.unless_ended(|handle| unsafe { real::state(handle) }).ok_or_else(ended)?;
    check("a call in the background", state).map(|()| state)
}

fn check(call: &str, status: Status) -> Result<()> {
    if is_error(status) {
        Err(Error::Unsupported(format!("{call} failed with NCCL's status {status}")))
    } else {
        Ok(())
    }
}

fn ended() -> Error {
    Error::Unsupported("the communicator was aborted".to_owned())
}

/// Gives each of `members` its outcome.
fn wrap(members: &[Member], are_all: bool, ranks: u32, family: &Family) {
    let configs = || members.iter().map(|member| member.comm.config);
    let max_blocks = settings::max_blocks().or(configs().filter_map(|config| config.max_blocks).min());
    let host_options = settings::options(family.is_given_up.clone(), configs().any(|config| config.shares_with_splits));
    let options = max_blocks.into_iter().fold(CollectiveOptions::new(), CollectiveOptions::max_blocks);
    // Once the ranks have met, each tells the others of its failures.
    let have_met = Arc::new(AtomicBool::new(are_all));
    let meeting = have_met.clone();
    let set_up = move |comm: Communicator| {
        meeting.store(true, Ordering::Relaxed);
        comm.begin_set_up("ncclCommInit")?.agree("SYMFUSE_REPRODUCIBLE", Ok(settings().is_reproducible.into()))?;
        Ok(Rank { collectives: Collectives::new(&comm, &options)?, comm })
    };
    let twins = members.iter().map(|member| Ok(member.twin.clone()? as *mut c_void)).collect::<Result<Vec<_>>>();
    let has_twins = twins.is_ok();
    // SAFETY: the twins are ours to hand over.
    let wrapped = twins.and_then(|twins| unsafe {
        match are_all {
            true => World::wrap_and(&twins, &host_options, set_up),
            false => Communicator::wrap_and(twins[0], &host_options, set_up).map(|rank| vec![rank]),
        }
    });
    let outcomes = match wrapped {
        Ok(wrapped) => Vec::from_iter(wrapped.into_iter().map(|rank| {
            // A later load would wait for the GPU, where the program may have a receive that waits for this very call.
            // If it fails here, it fails again in the call that needs it.
            let _ = rank.collectives.load_usual();
            Outcome::served(ranks, rank)
        })),
        Err(error) => {
            let is_unknown_to_peers = matches!(error, Error::RanksLate { .. })
                || (!have_met.load(Ordering::Relaxed) && (!has_twins || is_from_cuda_or_nccl(&error)));
            let failed = if is_unknown_to_peers { Outcome::failed_alone } else { Outcome::failed };
            Vec::from_iter(members.iter().map(|_| failed(Some(ranks), &error)))
        }
    };
    for (Member { comm, .. }, outcome) in members.iter().zip(outcomes) {
        let _ = comm.outcome.set(outcome);
    }
}

/// Any other error before the ranks meet, such as a version that is too old, is the whole node's.
fn is_from_cuda_or_nccl(error: &Error) -> bool {
    matches!(error, Error::Cuda { .. } | Error::Nccl { .. })
}
