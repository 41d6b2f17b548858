//! One rank's part of a group.

use std::collections::VecDeque;
use std::mem;

use symfuse_host::{Backend, Call, Error, Message, Result, Stream, require};

use crate::plain::schedule::Schedule;
use crate::{BufferKind, Collectives};

/// So many launches never fill a stream's queue, on which the host would wait.
const SHORT_QUEUE: u64 = 128;
const LAUNCHES_PER_PIECE: u64 = 5;

pub struct Recorded<'a> {
    /// Its place among all the group's calls.
    pub number: usize,
    pub stream: Option<Stream<'a>>,
    pub schedule: Schedule,
    pub call: Call<'a, 2>,
}

pub struct Batch<'a> {
    pub on: &'a Collectives,
    pub calls: VecDeque<Recorded<'a>>,
    pub messages: Vec<Message<'a>>,
    /// The streams of the collectives that are refused already.
    pub refused: Vec<Option<Stream<'a>>>,
    /// Whether a collective may wait on the host for its peers' calls.
    pub waits_on_host: bool,
}

impl<'a> Batch<'a> {
    pub fn new(on: &'a Collectives) -> Self {
        Self { on, calls: VecDeque::new(), messages: Vec::new(), refused: Vec::new(), waits_on_host: false }
    }

    /// Does all that can refuse the calls, and orders and launches nothing.
    pub fn prepare(&mut self) -> Result<()> {
        let (on, ranks) = (self.on, self.on.properties.size);
        for Recorded { schedule, call, .. } in &mut self.calls {
            let kind = BufferKind::of(&call.check()?);
            self.waits_on_host |= match schedule.load(on, kind) {
                Ok(Some((_, plan, _))) if !on.uses_nccl() => {
                    let pieces = schedule.bytes.div_ceil(on.executor.piece_bytes(ranks));
                    !schedule.is_one_launch(plan, kind) && LAUNCHES_PER_PIECE * pieces > SHORT_QUEUE
                }
                // A rank on the same GPU is ahead, perhaps rightly. The call asks again after the earlier ones.
                Err(Error::RanksDisagree(_)) | Ok(_) => true,
                Err(error) => return Err(error),
            };
        }
        self.messages.iter_mut().try_for_each(|message| on.executor.check_message(message))
    }

    /// Refuses calls that another thread could not make in this one's place.
    pub fn check_portable(&self) -> Result<()> {
        let streams =
            self.calls.iter().map(|call| call.stream).chain(self.messages.iter().map(|message| message.stream));
        require!(
            !streams.flatten().any(Stream::is_per_thread),
            "this group's ranks need a thread each, which has another per-thread stream; give them streams of their own"
        );
        Ok(())
    }

    /// Whether the two may use one stream. Ranks that share a GPU keep to their own.
    pub fn may_share_stream(&self, other: &Self) -> bool {
        let queue = |batch: &Self| match batch.on.properties.backend {
            Backend::Gpu { device, ranks_on_device: 1, .. } => Some((device, None)),
            Backend::Gpu { device, .. } => Some((device, Some(batch.calls.front()?.stream?.handle()))),
            _ => None,
        };
        queue(self).is_some_and(|own| queue(other) == Some(own))
    }

    /// After an error, the rank's later calls are refused.
    pub fn run_next(&mut self) -> Result<()> {
        let Some(Recorded { schedule, call, .. }) = self.calls.pop_front() else { return Ok(()) };
        schedule.run(self.on, call).inspect_err(|_| mem::replace(self, Self::new(self.on)).refuse())
    }

    pub fn exchange(mut self) -> Result<()> {
        self.on.executor.exchange(&mut self.messages)
    }

    /// A call is refused by its drop.
    pub fn refuse(self) {
        drop(self.calls);
        self.refused.into_iter().for_each(|stream| self.on.executor.refuse(stream));
        self.messages.iter().for_each(|_| self.on.executor.refuse_message());
    }
}
