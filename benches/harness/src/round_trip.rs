//! A mixture of experts' round trip with experts that change nothing: its data, and what it must leave on each rank.

use std::iter;
use std::sync::OnceLock;

use bytemuck::{Pod, cast_slice};
use fastrand::Rng;
use symfuse_kernels::F8E4M3;
use symfuse_support::moe::{Delivery, Routing, SCALE_GROUP, Token, combine, quantise};
use symfuse_support::reference::Scalar;

/// Repeated, it is NaN or nearly the largest value of every type. With `0xff` an id would be a valid -1.
const POISON: u8 = 0x7f;

pub trait Float: Scalar + Into<f32> {}

impl<T: Scalar + Into<f32>> Float for T {}

pub struct RoundTrip {
    pub routing: Routing,
    /// Those of each rank.
    pub tokens: usize,
    pub hidden: usize,
    pub is_by_expert: bool,
    pub is_fp8: bool,
}

/// The bytes of rows and scales that a round trip moves, over all ranks.
#[derive(Debug, Default, PartialEq)]
pub struct Traffic {
    pub all: usize,
    /// Without those that stay on their rank.
    pub remote: usize,
}

impl RoundTrip {
    pub fn row_scales(&self) -> usize {
        if self.is_fp8 { self.hidden.div_ceil(SCALE_GROUP) } else { 0 }
    }

    /// By expert the weights stay with their tokens, for the combine.
    pub fn delivery(&self, rank: usize) -> Delivery {
        match self.is_by_expert {
            true => Delivery { weights: Vec::new(), ..self.routing.by_expert(rank, self.tokens, 1) },
            false => self.routing.by_rank(rank, self.tokens),
        }
    }

    /// The rank and the weight of each of a token's results, in the order in which they are added.
    fn results(&self, token: Token) -> Vec<(usize, f32)> {
        match self.is_by_expert {
            true => self.routing.routes(token).map(|route| (route.owner, route.weight)).collect(),
            false => self.routing.owners(token).into_iter().map(|owner| (owner, 1.0)).collect(),
        }
    }

    pub fn traffic(&self, element_bytes: usize) -> Traffic {
        let returned = self.hidden * element_bytes;
        let sent = if self.is_fp8 { self.hidden + size_of::<f32>() * self.row_scales() } else { returned };
        let mut traffic = Traffic::default();
        for token in (0..self.routing.ranks()).flat_map(|rank| self.routing.tokens_of(rank)) {
            let out = self.routing.owners(token).into_iter().map(|peer| (peer, sent));
            for (peer, bytes) in out.chain(self.results(token).into_iter().map(|(peer, _)| (peer, returned))) {
                traffic.all += bytes;
                traffic.remote += if peer == token.rank { 0 } else { bytes };
            }
        }
        traffic
    }
}

/// What a rank's buffers hold after a round trip. Those that it does not use are empty.
#[derive(Clone)]
pub struct Outcome<T> {
    pub rows: Vec<T>,
    pub fp8_rows: Vec<F8E4M3>,
    pub scales: Vec<f32>,
    pub labels: Vec<i32>,
    pub weights: Vec<f32>,
    pub counts: Vec<i32>,
    pub offsets: Vec<i32>,
    pub output: Vec<T>,
}

/// All ranks' tokens. They are overlapping parts of one run of values, so all differ and yet few are drawn.
pub struct Batch<'a, T> {
    trip: &'a RoundTrip,
    values: Vec<T>,
    /// From one token's start to the next one's.
    step: usize,
    /// Each token's bits and scales, which several ranks need.
    quantised: Vec<OnceLock<(Vec<u8>, Vec<f32>)>>,
}

impl<'a, T: Float> Batch<'a, T> {
    /// The magnitude varies along a token, and with it the scales.
    pub fn random(trip: &'a RoundTrip, rng: &mut Rng) -> Self {
        let (tokens, step) = (trip.routing.ranks() * trip.tokens, trip.hidden.min(SCALE_GROUP + 1));
        let mut values = vec![T::zeroed(); tokens * step + trip.hidden];
        for group in values.chunks_mut(SCALE_GROUP) {
            let magnitude = (8.0 * rng.f64() - 4.0).exp2();
            group.fill_with(|| T::from_f64((2.0 * rng.f64() - 1.0) * magnitude));
        }
        Self { trip, values, step, quantised: vec![OnceLock::new(); tokens] }
    }

    fn number(&self, token: Token) -> usize {
        token.rank * self.trip.tokens + token.index
    }

    fn row(&self, token: Token) -> &[T] {
        &self.values[self.number(token) * self.step..][..self.trip.hidden]
    }

    fn quantised(&self, token: Token) -> &(Vec<u8>, Vec<f32>) {
        self.quantised[self.number(token)].get_or_init(|| quantise(self.row(token)))
    }

    pub fn tokens_of(&self, rank: usize) -> Vec<T> {
        Vec::from_iter(self.trip.routing.tokens_of(rank).map(|token| self.row(token))).concat()
    }

    /// The experts' `len` elements of results: each row's token, unquantised.
    pub fn results(&self, delivery: &Delivery, len: usize) -> Vec<T> {
        let mut results = poison(len);
        for (row, token) in iter::zip(results.chunks_mut(self.trip.hidden), &delivery.rows) {
            token.inspect(|&token| row.copy_from_slice(self.row(token)));
        }
        results
    }

    /// Counts the elements with a wrong bit. Those that the round trip has no reason to write must still be [`poison`].
    pub fn count_wrong(&self, rank: usize, delivery: &Delivery, found: &Outcome<T>) -> usize {
        let (trip, hidden) = (self.trip, self.trip.hidden);
        let wrong_sum = |(token, found): (Token, &[T])| {
            let terms = trip.results(token).into_iter().map(|(_, weight)| (self.row(token), weight));
            differing(found, &combine(hidden, terms))
        };
        differing_in_rows(&found.rows, hidden, delivery, |token| self.row(token))
            + differing_in_rows(cast_slice(&found.fp8_rows), hidden, delivery, |token| &self.quantised(token).0)
            + differing_in_rows(&found.scales, trip.row_scales(), delivery, |token| &self.quantised(token).1)
            + differing(&found.labels, &delivery.labels)
            + differing(&found.weights, &delivery.weights)
            + differing(&found.counts, &delivery.counts)
            + differing(&found.offsets, &delivery.offsets)
            + iter::zip(trip.routing.tokens_of(rank), found.output.chunks(hidden)).map(wrong_sum).sum::<usize>()
    }
}

pub fn poison<E: Pod>(len: usize) -> Vec<E> {
    vec![bytemuck::pod_read_unaligned(&[POISON; 8][..size_of::<E>()]); len]
}

/// `found` has room for `expected`, and poison after that.
fn differing<E: Pod>(found: &[E], expected: &[E]) -> usize {
    let count = |found: &[E], expected: &[E]| {
        let (found, expected) = (cast_slice::<_, u8>(found), cast_slice::<_, u8>(expected));
        let pairs = iter::zip(found.chunks(size_of::<E>()), expected.chunks(size_of::<E>()));
        // Comparing them whole is many times quicker.
        if found == expected { 0 } else { pairs.filter(|(found, expected)| found != expected).count() }
    };
    let (written, rest) = found.split_at(expected.len());
    count(written, expected) + count(rest, &poison(rest.len()))
}

fn differing_in_rows<'a, E: Pod>(
    found: &[E],
    width: usize,
    delivery: &Delivery,
    expected: impl Fn(Token) -> &'a [E],
) -> usize {
    let tokens = delivery.rows.iter().copied().chain(iter::repeat(None));
    iter::zip(found.chunks(width.max(1)), tokens).map(|(row, token)| differing(row, token.map_or(&[], &expected))).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Rank 0's token picks both of rank 1's experts, and rank 1's picks one on each rank.
    fn two_tokens(is_by_expert: bool, is_fp8: bool) -> RoundTrip {
        let (ids, weights) = (vec![vec![3, 2], vec![0, 2]], vec![vec![0.25, 0.25], vec![1.0, 1.0]]);
        RoundTrip {
            routing: Routing { experts: 4, top_k: 2, ids, weights },
            tokens: 1,
            hidden: 3,
            is_by_expert,
            is_fp8,
        }
    }

    #[test]
    fn a_token_goes_once_to_a_rank_and_by_expert_returns_once_for_each_route() {
        assert_eq!(two_tokens(false, false).traffic(2), Traffic { all: (3 + 3) * 6, remote: (2 + 2) * 6 });
        assert_eq!(two_tokens(true, true).traffic(2), Traffic { all: 3 * 7 + 4 * 6, remote: 2 * 7 + 3 * 6 });
    }

    #[test]
    fn one_wrong_bit_in_any_buffer_is_counted_as_is_a_write_to_an_unused_row() {
        let trip = two_tokens(true, true);
        let (batch, delivery) = (Batch::<f32>::random(&trip, &mut Rng::with_seed(0)), trip.delivery(0));
        let (bits, scales) = quantise(&batch.tokens_of(1));
        let right = Outcome {
            rows: [batch.tokens_of(1), poison(3)].concat(),
            fp8_rows: cast_slice(&bits).to_vec(),
            scales,
            labels: vec![2],
            weights: poison(1),
            counts: vec![1, 0],
            offsets: vec![0, 1, 1],
            output: batch.tokens_of(0).iter().map(|value| value / 2.0).collect(),
        };
        assert_eq!(batch.count_wrong(0, &delivery, &right), 0);

        fn flip<E: Pod>(values: &mut [E]) {
            bytemuck::cast_slice_mut::<_, u8>(values)[0] ^= 1;
        }
        let faults: [fn(&mut Outcome<f32>); 9] = [
            |found| flip(&mut found.rows),
            |found| flip(&mut found.rows[5..]),
            |found| flip(&mut found.fp8_rows),
            |found| flip(&mut found.scales),
            |found| flip(&mut found.labels),
            |found| flip(&mut found.weights),
            |found| flip(&mut found.counts),
            |found| flip(&mut found.offsets),
            |found| flip(&mut found.output[2..]),
        ];
        for (number, fault) in faults.into_iter().enumerate() {
            let mut found = right.clone();
            fault(&mut found);
            assert_eq!(batch.count_wrong(0, &delivery, &found), 1, "fault {number}");
        }
    }
}
