//! One rank's buffers for a round trip, and its calls.

use symfuse::moe::{Moe, Received, Results, Routes, Tokens};
use symfuse::{Communicator, Element, F8E4M3, Output, Plain, Result};
use symfuse_harness::round_trip::{Batch, Float, Outcome, RoundTrip};
use symfuse_support::moe::Delivery;

use super::memory::Memory;

/// What is timed.
#[derive(Clone, Copy, PartialEq)]
pub enum Steps {
    Both,
    Dispatch,
    /// Of what the last dispatch has left.
    Combine,
}

/// The buffers that a round trip has no use for are empty.
pub struct Rank<T> {
    moe: Moe,
    is_by_expert: bool,
    is_fp8: bool,
    expected: Delivery,
    tokens: Memory<T>,
    ids: Memory<i32>,
    weights: Memory<f32>,
    /// The experts' results, and unless the tokens arrive as fp8 also what they are given.
    rows: Memory<T>,
    fp8_rows: Memory<F8E4M3>,
    scales: Memory<f32>,
    labels: Labels,
    output: Memory<T>,
}

/// What tells the rows apart.
struct Labels {
    /// By rank the rows' ids, and by expert their origins.
    of_rows: Memory<i32>,
    weights: Memory<f32>,
    counts: Memory<i32>,
    offsets: Memory<i32>,
}

impl Labels {
    fn with<'a, R: Element + Plain>(&'a mut self, rows: Output<'a, R>, is_by_expert: bool) -> Received<'a> {
        match is_by_expert {
            true => Received::by_expert(rows, self.counts.output(), self.offsets.output(), self.of_rows.output()),
            false => Received::by_rank(rows, self.of_rows.output()).weights(self.weights.output()),
        }
    }
}

impl<T: Float> Rank<T> {
    /// With `has_windows`, which is only by rank, all that the peers could store to or load from is in windows.
    pub fn new(comm: &Communicator, moe: Moe, trip: &RoundTrip, has_windows: bool) -> Result<Self> {
        let (&RoundTrip { ref routing, tokens, hidden, is_by_expert, is_fp8 }, rank) = (trip, comm.rank() as usize);
        // By expert there is room for these routes and one row more, which guards the end.
        let (expected, guard) = (trip.delivery(rank), usize::from(is_by_expert));
        let (rows, routes) = (expected.rows.len() + guard, routing.ids[rank].len());
        let mut own = Self {
            tokens: Memory::new(comm, tokens * hidden, false)?,
            ids: Memory::new(comm, routes, false)?,
            weights: Memory::new(comm, routes, false)?,
            rows: Memory::new(comm, rows * hidden, has_windows)?,
            fp8_rows: Memory::new(comm, if is_fp8 { rows * hidden } else { 0 }, has_windows)?,
            scales: Memory::new(comm, rows * trip.row_scales(), has_windows)?,
            labels: Labels {
                of_rows: Memory::new(comm, expected.labels.len() + guard, has_windows)?,
                weights: Memory::new(comm, expected.weights.len(), has_windows)?,
                counts: Memory::new(comm, expected.counts.len(), false)?,
                offsets: Memory::new(comm, expected.offsets.len(), false)?,
            },
            output: Memory::new(comm, tokens * hidden, false)?,
            moe,
            is_by_expert,
            is_fp8,
            expected,
        };
        own.ids.write(&routing.ids[rank])?;
        own.weights.write(&routing.weights[rank]).map(|()| own)
    }

    pub fn call(&mut self, steps: Steps) -> Result<()> {
        if steps != Steps::Combine {
            self.dispatch()?;
        }
        if steps != Steps::Dispatch {
            self.combine()?;
        }
        Ok(())
    }

    fn dispatch(&mut self) -> Result<()> {
        let Self { moe, tokens, ids, weights, rows, fp8_rows, scales, labels, .. } = self;
        let routes = Routes::new(ids.input());
        let routes = if self.is_by_expert { routes } else { routes.weights(weights.input()) };
        if self.is_fp8 {
            let received = labels.with(fp8_rows.output(), self.is_by_expert).scales(scales.output());
            moe.dispatch(Tokens::quantise(tokens.input()), routes, received)
        } else {
            moe.dispatch(Tokens::new(tokens.input()), routes, labels.with(rows.output(), self.is_by_expert))
        }
    }

    fn combine(&mut self) -> Result<()> {
        let Self { moe, ids, weights, rows, labels, output, .. } = self;
        let (routes, rows, of_rows) = (Routes::new(ids.input()), rows.input(), labels.of_rows.input());
        if self.is_by_expert {
            let results = Results::by_expert(rows, labels.offsets.input(), of_rows);
            moe.combine(results, routes.weights(weights.input()), output.output())
        } else {
            moe.combine(Results::by_rank(rows, of_rows), routes, output.output())
        }
    }

    pub fn write_tokens(&mut self, batch: &Batch<'_, T>, rank: usize) -> Result<()> {
        self.tokens.write(&batch.tokens_of(rank))
    }

    /// Makes one round trip into poisoned buffers, and counts the elements that are wrong.
    pub fn check(&mut self, comm: &Communicator, batch: &Batch<'_, T>) -> Result<usize> {
        let rank = comm.rank() as usize;
        self.write_tokens(batch, rank)?;
        let Self { expected, rows, fp8_rows, scales, labels, output, .. } = self;
        if self.is_fp8 { rows.write(&batch.results(expected, rows.len())) } else { rows.poison() }?;
        [&mut labels.of_rows, &mut labels.counts, &mut labels.offsets].into_iter().try_for_each(Memory::poison)?;
        [scales, &mut labels.weights].into_iter().try_for_each(Memory::poison)?;
        fp8_rows.poison()?;
        output.poison()?;

        comm.host_barrier()?;
        self.call(Steps::Both)?;
        comm.host_barrier()?;
        Ok(batch.count_wrong(rank, &self.expected, &self.read()?))
    }

    fn read(&self) -> Result<Outcome<T>> {
        Ok(Outcome {
            rows: self.rows.read()?,
            fp8_rows: self.fp8_rows.read()?,
            scales: self.scales.read()?,
            labels: self.labels.of_rows.read()?,
            weights: self.labels.weights.read()?,
            counts: self.labels.counts.read()?,
            offsets: self.labels.offsets.read()?,
            output: self.output.read()?,
        })
    }
}
