//! One rank's calls share its mailboxes and staging memory, so they run in the order in which they
//! were made or replayed, whatever their streams.
//!
//! An event follows the last call. Calls on the rank's own stream do without it, and after one
//! elsewhere that stream waits for it only when symfuse next uses it, so the caller's other work
//! there overlaps with the call.
//!
//! A graph of the program's own may be replayed on any stream at any time. So it waits for the event
//! before its first call and records it after its last, and from then on every call does both. CUDA
//! could tell when the graph is gone, through a user object, but that costs each replay some 4 µs.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use cudarc::driver::{CudaEvent, CudaStream};

use super::cuda::capture::{Capture, Open};
use crate::{Result, Stream};

/// Far more than one rank has open at a time.
const OPEN_CAPTURES: usize = 64;

pub(super) struct Order {
    stream: Arc<CudaStream>,
    last_call: CudaEvent,
    /// Whether `stream` has yet to wait for `last_call`.
    is_behind: bool,
    /// Whether `stream` has calls that `last_call` does not follow.
    is_ahead: bool,
    /// The handle of another stream that has waited for `last_call` since that was last recorded.
    follower: Option<usize>,
    /// The latest captures that have calls.
    captures: VecDeque<Capture>,
    /// Whether the program has captured a call itself.
    may_be_replayed: bool,
    /// That of a [`Graph`](crate::Graph), which is replayed as a call is made.
    pub own_capture: Option<u64>,
    /// Whether the call that is being made comes right behind another in a capture.
    follows_captured_call: bool,
    /// The capture that the last call was in, and the blocks of its last launch on a raw stream. They are zero if unknown.
    last_launch: (Option<u64>, u32),
}

impl Order {
    pub fn new(stream: Arc<CudaStream>) -> Result<Self> {
        let last_call = stream.context().new_event(None)?;
        Ok(Self {
            stream,
            last_call,
            is_behind: false,
            is_ahead: false,
            follower: None,
            captures: VecDeque::new(),
            may_be_replayed: false,
            own_capture: None,
            follows_captured_call: false,
            last_launch: (None, 0),
        })
    }

    pub fn stream(&self) -> Arc<CudaStream> {
        self.stream.clone()
    }

    pub fn settled_stream(&mut self) -> Result<Arc<CudaStream>> {
        if (self.is_behind || self.may_be_replayed) && !Stream::Cudarc(&self.stream).is_capturing()? {
            self.stream.wait(&self.last_call)?;
            self.is_behind = false;
        }
        Ok(self.stream())
    }

    pub fn set_stream(&mut self, stream: Arc<CudaStream>) -> Result<()> {
        stream.join(&*self.settled_stream()?)?;
        self.stream = stream;
        Ok(())
    }

    pub fn before(&mut self, other: Option<Stream<'_>>) -> Result<()> {
        let own = self.stream();
        let stream = other.unwrap_or(Stream::Cudarc(&own));
        self.follows_captured_call = false;
        let open = Open::on(stream)?;
        let capture = open.as_ref().map(|open| open.id).filter(|_| matches!(stream, Stream::Raw(_)));
        if capture != self.last_launch.0 {
            self.last_launch = (capture, 0);
        }
        match (open, other) {
            (Some(open), _) => self.before_in(&open, stream),
            (None, None) => self.settled_stream().map(drop),
            (None, Some(Stream::Raw(_))) => {
                if self.is_ahead && !Stream::from(&own).is_capturing()? {
                    self.record_own_calls()?;
                }
                self.follower = Some(stream.handle() as usize);
                stream.wait(&self.last_call)
            }
            (None, Some(Stream::Cudarc(_))) => {
                stream.wait(&self.last_call).and_then(|()| stream.join(Stream::Cudarc(&own), own.context()))
            }
        }
    }

    /// Notes a call's launch, and tells the blocks of the one before, if the call comes right behind another in a capture.
    pub fn note_launch(&mut self, blocks: u32) -> Option<u32> {
        Some(mem::replace(&mut self.last_launch.1, blocks)).filter(|_| self.follows_captured_call)
    }

    fn record_own_calls(&mut self) -> Result<()> {
        (self.is_ahead, self.follower) = (false, None);
        Stream::from(&self.settled_stream()?).record(&self.last_call)
    }

    fn before_in(&mut self, open: &Open, stream: Stream<'_>) -> Result<()> {
        if let Some(capture) = self.captures.iter().find(|capture| capture.id == open.id) {
            self.follows_captured_call = capture.ends_with_call(open);
            return capture.follow_last_call(stream);
        }
        let is_programs = self.own_capture != Some(open.id);
        if is_programs {
            if !self.may_be_replayed && !Stream::Cudarc(&self.stream).is_capturing()? {
                self.record_own_calls()?;
            }
            stream.wait_at_replay(&self.last_call)?;
            self.may_be_replayed = true;
        }
        self.captures.truncate(OPEN_CAPTURES - 1);
        self.captures.push_front(Capture::new(open, is_programs, self.stream.context())?);
        Ok(())
    }

    pub fn after(&mut self, other: Option<Stream<'_>>) -> Result<()> {
        let (is_wanted, follower) = (other.is_some() || self.may_be_replayed, self.follower.take());
        if !is_wanted && self.own_capture.is_none() {
            self.is_ahead = true;
            return Ok(());
        }
        let own = self.stream();
        let stream = other.unwrap_or(Stream::Cudarc(&own));
        if let Some(open) = Open::on(stream)? {
            let capture = self.captures.iter_mut().find(|capture| capture.id == open.id);
            return capture.map_or(Ok(()), |capture| capture.end_call(&open, stream, &self.last_call));
        }
        self.is_behind |= other.is_some();
        // The messages of a group end one after another here, though they ran side by side.
        if follower != Some(stream.handle() as usize) {
            stream.wait(&self.last_call)?;
        }
        stream.record(&self.last_call)
    }
}
