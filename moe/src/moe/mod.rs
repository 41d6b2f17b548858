//! One rank's part of a mixture of experts, and its creation.

pub mod exchange;
pub mod in_flight;
pub mod inbox;
pub mod kernels;

use std::fmt;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use symfuse_host::{Communicator, Result};
use symfuse_kernels::ElementType;
use symfuse_moe_kernels::routes::Experts;

use crate::channel::Channel;
use crate::grid::Sizing;
use crate::moe::exchange::Exchange;
use crate::moe::in_flight::InFlight;
use crate::moe::inbox::Inbox;
use crate::moe::kernels::Kernels;
use crate::{Layout, MoeOptions, Shape};

/// One rank's dispatch and combine, for any number of layers of one [`Shape`].
///
/// All ranks make the same calls in the same order, with rows of the same type and width. Their numbers of tokens may
/// differ, and may be zero. Calls only enqueue, and can be [captured](Communicator::capture). All that a combine needs to
/// know of its dispatch is in the caller's buffers, so other calls may come between the two.
///
/// # Errors
///
/// A call is refused, and writes nothing, if its lengths or types do not fit, or as [`Call::run`](symfuse_host::Call::run)
/// says. What only a kernel can see, such as an id that is out of range, fails the rank with
/// [`Error::Rejected`](symfuse_host::Error::Rejected), and its peers name it.
///
/// A dispatch that fails sets every id, count and offset that it gives to -1. If its routes or its room are at fault, no row
/// is written. A combine that fails sets every bit of its output.
pub struct Moe {
    pub(crate) channel: Channel,
    pub(crate) options: MoeOptions,
    pub(crate) inbox: Inbox,
    pub(crate) kernels: Kernels,
    in_flight: Mutex<InFlight>,
}

impl Moe {
    /// Allocates the inbox and loads the kernels. A [set-up call](symfuse_host#set-up-calls).
    ///
    /// # Errors
    ///
    /// If the ranks are in several nodes or have no device API, or their options are out of range or differ.
    pub fn new(comm: &Communicator, options: &MoeOptions) -> Result<Self> {
        let set_up = comm.begin_set_up("Moe::new")?;
        options.agree(set_up, comm.size())?;
        let (inbox, Shape { max_tokens, top_k, .. }) = (Inbox::new(options, comm.size()), options.shape);
        let rows = max_tokens * if options.layout == Layout::ByExpert { top_k } else { 1 };
        let sizing = Sizing::new(comm.properties(), set_up, options.grid, options.has_many_copies(comm.size()))?;
        let channel = Channel::new(comm, set_up, inbox.bytes, rows as u64 * inbox.slot_bytes, sizing)?;
        channel.executor.declare::<Exchange>();
        let kernels = Kernels::load(comm, &channel, options)?;
        Ok(Self { channel, options: *options, inbox, kernels, in_flight: Mutex::default() })
    }

    /// The sizes that it was made for.
    pub fn shape(&self) -> Shape {
        self.options.shape
    }

    /// How it delivers rows.
    pub fn layout(&self) -> Layout {
        self.options.layout
    }

    /// The type of its tokens and results.
    pub fn element(&self) -> ElementType {
        self.options.element
    }

    /// The experts that this rank has. Rank `r` of `n` has those from `ceil(r * experts / n)` on.
    pub fn local_experts(&self) -> Range<usize> {
        let first_on = |rank| self.experts().first_on(rank, self.channel.ranks) as usize;
        first_on(self.channel.rank)..first_on(self.channel.rank + 1)
    }

    /// How many rows hold any dispatch in which no token picks an expert twice.
    pub fn max_rows(&self) -> usize {
        self.rows_for(self.options.shape.max_tokens)
    }

    /// The same where no rank has more than `tokens`.
    pub fn rows_for(&self, tokens: usize) -> usize {
        let (MoeOptions { shape, layout, alignment, .. }, experts) = (self.options, self.local_experts().len());
        let tokens = tokens.min(shape.max_tokens) * self.channel.ranks as usize;
        match layout {
            Layout::ByRank => tokens,
            Layout::ByExpert => {
                let routes = tokens * shape.top_k.min(experts);
                (routes + experts.min(routes) * (alignment - 1)) / alignment * alignment
            }
        }
    }

    /// The GPU memory that it holds on this rank, besides NCCL's.
    pub fn scratch_bytes(&self) -> usize {
        self.channel.bytes()
    }

    /// It is held for a whole call, so another thread's does not come between the test and the launches.
    pub(crate) fn in_flight(&self) -> MutexGuard<'_, InFlight> {
        self.in_flight.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn experts(&self) -> Experts {
        Experts { count: self.options.shape.experts as u32, top_k: self.options.shape.top_k as u32 }
    }
}

impl fmt::Debug for Moe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Moe").field("rank", &self.channel.rank).field("options", &self.options).finish_non_exhaustive()
    }
}
