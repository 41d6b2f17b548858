//! Checking one call against the reference: fresh inputs, poisoned outputs, and guards around them.

use std::{iter, thread};

use fastrand::Rng;
use symfuse_host::{ReduceOp, Result};
use symfuse_support::operation::Combine;
use symfuse_support::reference::Scalar;

use crate::buffers::{Buffers, DataType, RECV, SEND};
use crate::case::Case;

/// Checked on both sides of each output. It keeps the buffers' alignment.
pub const GUARD_BYTES: usize = 512;

/// The switch and NCCL combine in no stated order, so they need values whose result does not depend on it.
#[derive(Clone, Copy)]
pub enum Values {
    Any,
    ExactSums,
    /// For each element, all ranks but one have a value that changes no sum or product.
    OneRankAtATime,
}

pub struct Check {
    data_type: DataType,
    case: Case,
    inputs: Vec<Vec<u8>>,
}

impl Check {
    /// Draws every rank's input. Each process that has the same `rng` gets the same.
    pub fn new(data_type: DataType, case: Case, values: Values, rng: &mut Rng) -> Self {
        let ranks = case.ranks as usize;
        let neutral = f64::from(case.operation.combine == Combine::Op(ReduceOp::Product));
        let mut inputs: Vec<_> = (0..ranks).map(|_| vec![0; case.lengths()[SEND]]).collect();
        thread::scope(|scope| {
            for (rank, input) in inputs.iter_mut().enumerate() {
                let mut rng = rng.fork();
                scope.spawn(move || match values {
                    Values::Any => (data_type.randomise)(input, &mut rng),
                    Values::ExactSums => (data_type.number)(input, &mut |_| f64::random_exact(&mut rng)),
                    Values::OneRankAtATime => (data_type.number)(input, &mut |index| {
                        if index % ranks == rank { (rng.i8(1..=4) * [-1, 1][rng.usize(..2)]).into() } else { neutral }
                    }),
                });
            }
        });
        Self { data_type, case, inputs }
    }

    /// Fills `rank`'s buffers for a call at `start`, and gives what `recv` must then hold from its first guard on.
    pub fn prepare(&self, buffers: &mut dyn Buffers, rank: usize, start: usize) -> Result<Vec<u8>> {
        let Case { operation, chunk_bytes, in_place, .. } = self.case;
        let (ranks, input) = (self.inputs.len(), &self.inputs[rank]);
        let starts = if in_place { operation.kind.starts_in_place(rank, ranks) } else { [0; 2] };
        let [from, to] = starts.map(|chunk| GUARD_BYTES + chunk * chunk_bytes);
        let sources = operation.sources(rank, ranks);
        let result = to..to + sources.len() * chunk_bytes;

        let mut expected = vec![0; self.case.lengths()[RECV] + 2 * GUARD_BYTES];
        (self.data_type.number)(&mut expected, &mut |_| 3.0);
        if in_place {
            expected[from..][..input.len()].copy_from_slice(input);
        }
        for (output, source) in iter::zip(expected[to..].chunks_mut(chunk_bytes.max(1)), sources) {
            (self.data_type.combine)(&mut output[..chunk_bytes], operation, &source.chunks(&self.inputs, chunk_bytes));
        }
        let mut before = expected.clone();
        (self.data_type.poison)(&mut before[result]);
        if in_place {
            before[from..][..input.len()].copy_from_slice(input);
        } else {
            buffers.write(SEND, start, input)?;
        }
        buffers.write(RECV, start - GUARD_BYTES, &before).map(|()| expected)
    }
}
