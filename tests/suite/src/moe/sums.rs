//! A combine's arithmetic, on sums that are worked out here and not by the reference.

use symfuse::kernels::ElementType::Bf16;
use symfuse::moe::{Layout, Moe, MoeOptions, Shape};
use symfuse_support::moe::{Pattern, Token};

use super::case::{Case, WAYS, Way, encode};
use super::layer::Layer;
use super::rows::with_each_layout;
use crate::common::harness::{BOTH, Outcome, Suite, Target, tests};

pub fn register(suite: &mut Suite) {
    tests!(suite, BOTH, terms_are_added_in_f32_in_order_and_rounded_once, a_tokens_bits_do_not_depend_on_its_batch);
}

/// One more than this is no `f32`.
const LARGE: f32 = (1 << 24) as f32;

/// A token's experts, each of which has a rank to itself, their results, and the sum in `bf16`.
const SUMS: [([i32; 3], [f32; 3], f32); 7] = [
    // In `bf16`, each 1 would be lost.
    ([0, 1, 2], [256.0, 1.0, 1.0], 258.0),
    // The total is just above a tie.
    ([2, 0, 1], [256.0, 1.0, 1.0 / 256.0], 258.0),
    // In the order of the ranks, or backwards, these two would give each other's sums.
    ([0, 2, 1], [LARGE, 1.0, -LARGE], 0.0),
    ([0, 2, 1], [LARGE, -LARGE, 1.0], 1.0),
    ([1, -1, 0], [3.0, 100.0, 4.0], 7.0),
    ([-1, 2, -1], [1.0, -0.0, 1.0], -0.0),
    ([-1, -1, -1], [1.0, 2.0, 3.0], 0.0),
];

fn terms_are_added_in_f32_in_order_and_rounded_once(target: Target) -> Outcome {
    const SHAPE: Shape = Shape { max_tokens: SUMS.len(), hidden: 11, experts: 3, top_k: 3 };
    with_each_layout(target, 3, |comm, memory, layout| {
        let moe = Moe::new(comm, &MoeOptions::new(SHAPE, layout))?;
        for way in WAYS {
            let mut case = Case::new(SHAPE, &[SUMS.len(); 3], Pattern::Empty, way, 0);
            case.routing.ids.fill(SUMS.map(|(ids, ..)| ids).concat());
            let term: fn(Token, usize) -> f32 = |token, pick| SUMS[token.index].1[pick];
            let layer = Layer::alone(memory, &moe, Case { has_weights: false, term: Some(term), ..case })?;
            layer.check(memory)?;
            let sums = SUMS.map(|(.., sum)| [sum; SHAPE.hidden]).concat();
            assert_eq!(memory.modelled(layer.output), encode(Bf16, &sums));
        }
        Ok(())
    })
}

/// Alone, its row is cut among the warps. In the batch, a warp has several rows.
fn a_tokens_bits_do_not_depend_on_its_batch(target: Target) -> Outcome {
    let max_tokens = 100;
    let shape = Shape { max_tokens, hidden: 300, experts: 6, top_k: 4 };
    with_each_layout(target, 2, |comm, memory, layout| {
        let moe = Moe::new(comm, &MoeOptions::new(shape, layout).blocks(2))?;
        let way = if layout == Layout::ByRank { Way::Windows } else { Way::Plain };
        let batch = Case::new(shape, &[max_tokens; 2], Pattern::Uniform, way, 3);
        let mut alone = Case { way: Way::Split, ..batch.clone() };
        alone.routing.ids.iter_mut().for_each(|ids| ids.truncate(shape.top_k));
        alone.routing.weights.iter_mut().for_each(|weights| weights.truncate(shape.top_k));
        let mut first_sum = |case| {
            let layer = Layer::alone(memory, &moe, case)?;
            layer.check(memory).map(|()| memory.modelled(layer.output)[..2 * shape.hidden].to_vec())
        };
        assert_eq!(first_sum(alone)?, first_sum(batch)?);
        Ok(())
    })
}
