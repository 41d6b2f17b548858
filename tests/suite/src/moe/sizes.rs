//! How many rows a caller needs, and how much memory a mixture of experts holds.

use symfuse::moe::{Layout, Moe, MoeOptions, Shape};
use symfuse_support::moe::Routing;

use super::case::{Case, Way};
use super::layer::check_all;
use super::memory::Memory;
use super::rows::with_each_layout;
use crate::common::harness::{BOTH, CPU, Outcome, Suite, Target, tests};

pub fn register(suite: &mut Suite) {
    tests!(suite, BOTH, the_most_rows_hold_the_worst_routes);
    tests!(suite, CPU, no_routes_need_more_rows_and_some_need_as_many, the_memory_follows_its_formula);
}

const SHAPE: Shape = Shape { max_tokens: 3, hidden: 4, experts: 6, top_k: 2 };

/// Both ranks have `tokens`, whose picks are all on rank 0. `choice` numbers the ways to pick two of its three experts.
fn all_to_rank_0(tokens: usize, choice: usize) -> Case {
    let picks = |token: usize| [[0, 1], [1, 2], [2, 0]][choice / 3usize.pow(token as u32) % 3];
    let ids = Vec::from_iter((0..2).map(|rank| (0..tokens).flat_map(|index| picks(rank * tokens + index)).collect()));
    let case = Case::usual(SHAPE, &[tokens; 2], Way::Plain, 1);
    Case { routing: Routing { ids, ..case.routing }, ..case }
}

/// The one that takes the most rows, and their number.
fn worst(tokens: usize, alignment: usize) -> (Case, usize) {
    let with_rows = |case: Case| {
        let rows = case.routing.by_expert(0, SHAPE.max_tokens, alignment).rows.len();
        (Case { alignment, ..case }, rows)
    };
    let cases = (0..3usize.pow(2 * tokens as u32)).map(|choice| with_rows(all_to_rank_0(tokens, choice)));
    cases.max_by_key(|&(_, rows)| rows).unwrap()
}

fn the_most_rows_hold_the_worst_routes(target: Target) -> Outcome {
    target.world(2)?.each(|comm| {
        let (moe, mut memory) =
            (Moe::new(comm, &MoeOptions::new(SHAPE, Layout::ByExpert).alignment(4))?, Memory::new(comm)?);
        let fewer = Case { room: Some(moe.rows_for(2)), ..worst(2, 4).0 };
        check_all(&mut memory, &moe, [worst(SHAPE.max_tokens, 4).0, fewer])?;
        comm.host_barrier()
    })?;
    Ok(())
}

fn no_routes_need_more_rows_and_some_need_as_many(target: Target) -> Outcome {
    target.world(2)?.each(|comm| {
        let by_rank = Moe::new(comm, &MoeOptions::new(SHAPE, Layout::ByRank))?;
        assert_eq!([by_rank.rows_for(0), by_rank.rows_for(2), by_rank.rows_for(9), by_rank.max_rows()], [0, 4, 6, 6]);
        for alignment in [1, 2, 4, 5] {
            let moe = Moe::new(comm, &MoeOptions::new(SHAPE, Layout::ByExpert).alignment(alignment))?;
            assert_eq!(moe.max_rows(), moe.rows_for(usize::MAX));
            for tokens in 0..=SHAPE.max_tokens {
                let (rows, needed) = (moe.rows_for(tokens), worst(tokens, alignment).1);
                // The bound does not know that an expert has one route at most from each token.
                assert!(
                    (needed..=needed + 2 * (alignment - 1)).contains(&rows),
                    "{rows} rows for {needed}, by {alignment}"
                );
            }
        }
        Ok(())
    })?;
    Ok(())
}

fn the_memory_follows_its_formula(target: Target) -> Outcome {
    const RANKS: usize = 3;
    const HIDDEN: usize = 1024;
    with_each_layout(target, RANKS, |comm, _, layout| {
        for top_k in [2, 8] {
            let bytes = |max_tokens| {
                let shape = Shape { max_tokens, hidden: HIDDEN, experts: 64, top_k };
                Moe::new(comm, &MoeOptions::new(shape, layout).blocks(2)).map(|moe| moe.scratch_bytes())
            };
            let (rows, words) = if layout == Layout::ByExpert { (RANKS.max(top_k), 3) } else { (RANKS, 2) };
            let (per_token, small) = (2 * (rows * 2 * HIDDEN + 4 * words * RANKS * top_k), bytes(64)?);
            assert_eq!(bytes(192)? - small, 128 * per_token, "{layout:?} with the top {top_k}");
            assert!((64 * per_token..64 * per_token + (16 << 10)).contains(&small), "{small} bytes for 64 tokens");
        }
        Ok(())
    })
}
