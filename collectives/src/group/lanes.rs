//! The order in which a group's calls are enqueued.
//!
//! Calls that may be on one stream form a lane, and keep the order in which they were made. The lanes take turns, so
//! that no stream's queue fills up behind a call whose peers have yet to be enqueued.

use symfuse_host::{Result, on_threads};

use super::batch::Batch;

pub struct Lanes<'a>(Vec<Vec<Batch<'a>>>);

impl<'a> Lanes<'a> {
    pub fn new(batches: Vec<Batch<'a>>) -> Self {
        let mut lanes: Vec<Vec<Batch<'a>>> = Vec::new();
        for batch in batches {
            match lanes.iter_mut().find(|lane| lane[0].may_share_stream(&batch)) {
                Some(lane) => lane.push(batch),
                None => lanes.push(vec![batch]),
            }
        }
        Self(lanes)
    }

    fn batches(&self) -> impl Iterator<Item = &Batch<'a>> {
        self.0.iter().flatten()
    }

    fn calls_need_threads(&self) -> bool {
        self.0.len() > 1 && self.batches().any(|batch| batch.waits_on_host)
    }

    fn messages_need_threads(&self) -> bool {
        self.batches().filter(|batch| !batch.messages.is_empty()).count() > 1
    }

    /// Loading waits for running kernels, so all of it comes before the first launch.
    pub fn prepare(&mut self) -> Result<()> {
        self.0.iter_mut().flatten().try_for_each(Batch::prepare)?;
        let needs_threads = self.calls_need_threads() || self.messages_need_threads();
        self.batches().filter(|_| needs_threads).try_for_each(Batch::check_portable)
    }

    pub fn refuse(self) {
        self.0.into_iter().flatten().for_each(Batch::refuse);
    }

    /// The other ranks go on whatever happens to one, or its earlier calls would wait for them.
    pub fn run(mut self) -> Result<()> {
        let called = match self.calls_need_threads() {
            true => on_threads(self.0.chunks_mut(1), in_turns).map(drop),
            false => in_turns(&mut self.0),
        };
        let needs_threads = self.messages_need_threads();
        let mut with_messages = self.0.into_iter().flatten().filter(|batch| !batch.messages.is_empty());
        called.and(match needs_threads {
            true => on_threads(with_messages, Batch::exchange).map(drop),
            false => with_messages.try_for_each(Batch::exchange),
        })
    }
}

fn in_turns(lanes: &mut [Vec<Batch<'_>>]) -> Result<()> {
    let mut outcome = Ok(());
    while lanes.iter().flatten().any(|batch| !batch.calls.is_empty()) {
        for lane in &mut *lanes {
            let next = lane.iter_mut().min_by_key(|batch| batch.calls.front().map_or(usize::MAX, |call| call.number));
            outcome = outcome.and(next.map_or(Ok(()), Batch::run_next));
        }
    }
    outcome
}
