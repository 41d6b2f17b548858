//! A simulated rank's streams, and their graphs.

use std::collections::HashMap;
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use symfuse_simulator::{Job, Launch};

use super::Cpu;
use super::memory::{Extent, FlatRange};
use crate::backend::rank::{OwnedStream, Recording, Streams};
use crate::common::threads::lock;
use crate::{Error, Result, Stream, require};

/// A launch waits while this many launches and replays are queued, as it does for a GPU's shorter queue.
const QUEUE_LENGTH: usize = 4096;
/// A graph's branch is not ordered with the side stream that it was captured on, so its number is this much higher.
const BRANCHES: u32 = 100;

#[derive(Default)]
pub struct Queue {
    unfinished: Mutex<usize>,
    has_room: Condvar,
    capture: Mutex<Option<Capture>>,
    side_streams: Mutex<Vec<u32>>,
}

#[derive(Default)]
struct Capture {
    jobs: Vec<Job>,
    /// The side streams that have been drawn into it, and whether each has work that is not joined.
    forks: HashMap<u32, bool>,
}

impl Capture {
    /// Gives the job back if its stream is not being captured.
    fn add(&mut self, mut job: Job) -> Option<Job> {
        let (stream, is_open) = match &mut job {
            Job::Launch { stream, .. } => (stream, Some(true)),
            Job::Join { waiter: 0, awaited } => (awaited, Some(false)),
            Job::Join { waiter, .. } => {
                self.forks.entry(*waiter).or_default();
                (waiter, None)
            }
        };
        match self.forks.get_mut(stream) {
            Some(fork) => (*fork, *stream) = (is_open.unwrap_or(*fork), *stream + BRANCHES),
            None if *stream != 0 => return Some(job),
            None => {}
        }
        self.jobs.push(job);
        None
    }
}

/// One place in the queue. It holds all the memory that its jobs may touch, so nobody needs to wait for them.
struct Lease {
    queue: Arc<Queue>,
    _memory: (Vec<Arc<Extent>>, Arc<FlatRange>),
}

impl Drop for Lease {
    fn drop(&mut self) {
        *lock(&self.queue.unfinished) -= 1;
        self.queue.has_room.notify_one();
    }
}

/// Only side streams have other numbers than zero, since [`Streams::check_stream`] refuses the program's.
fn number(stream: Option<Stream<'_>>) -> u32 {
    stream.map_or(0, |stream| stream.handle().addr() as u32)
}

impl Cpu {
    pub(super) fn launch_on(&self, stream: Option<Stream<'_>>, launch: Launch) {
        self.enqueue(Job::Launch { stream: number(stream), launch });
    }

    fn enqueue(&self, job: Job) {
        let uncaptured = match &mut *lock(&self.queue.capture) {
            Some(capture) => capture.add(job),
            None => Some(job),
        };
        uncaptured.into_iter().for_each(|job| self.submit(Arc::new([job])));
    }

    fn submit(&self, jobs: Arc<[Job]>) {
        let room = self.queue.has_room.wait_while(lock(&self.queue.unfinished), |count| *count >= QUEUE_LENGTH);
        *room.unwrap_or_else(PoisonError::into_inner) += 1;
        let lease = Lease { queue: self.queue.clone(), _memory: (self.memory.live(), self.memory.clone()) };
        self.memory.simulator.enqueue(self.rank(), jobs, Arc::new(lease));
    }
}

impl Recording for (Cpu, Arc<[Job]>) {
    fn replay(&mut self) -> Result<()> {
        self.0.submit(self.1.clone());
        Ok(())
    }
}

struct Side(Cpu, u32);

impl OwnedStream for Side {
    fn stream(&self) -> Stream<'_> {
        Stream::Raw(self.1 as usize)
    }
}

impl Drop for Side {
    fn drop(&mut self) {
        let mut streams = lock(&self.0.queue.side_streams);
        streams.retain(|&stream| stream != self.1);
        self.0.memory.simulator.set_side_streams(self.0.rank(), streams.clone());
    }
}

impl Streams for Cpu {
    fn new_stream(&self) -> Result<Box<dyn OwnedStream>> {
        let mut streams = lock(&self.queue.side_streams);
        let too_many = || Error::Simulator(format!("a rank has at most {BRANCHES} streams; drop some"));
        let free = (1..BRANCHES).find(|stream| !streams.contains(stream)).ok_or_else(too_many)?;
        streams.push(free);
        self.memory.simulator.set_side_streams(self.rank(), streams.clone());
        Ok(Box::new(Side(self.clone(), free)))
    }

    fn join_streams(&self, streams: [Option<Stream<'_>>; 2]) -> Result<()> {
        let [waiter, awaited] = streams.map(number);
        self.enqueue(Job::Join { waiter, awaited });
        Ok(())
    }

    fn capture(&self, record: Box<dyn FnOnce() -> Result<()> + '_>) -> Result<Box<dyn Recording>> {
        *lock(&self.queue.capture) = Some(Capture::default());
        let recorded = record();
        let Capture { jobs, forks } = lock(&self.queue.capture).take().unwrap_or_default();
        recorded?;
        require!(
            forks.values().all(|is_open| !is_open),
            "a side stream has work at the end of `capture`; `join` it there"
        );
        Ok(Box::new((self.clone(), Arc::<[Job]>::from(jobs))))
    }

    fn is_idle(&self) -> bool {
        *lock(&self.queue.unfinished) == 0
    }

    fn synchronize(&self) -> Result<()> {
        require!(lock(&self.queue.capture).is_none(), "cannot wait for the stream during `capture`; only launch there");
        self.memory.simulator.synchronize(self.rank(), 0);
        Ok(())
    }
}
