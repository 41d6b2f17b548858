//! Every kind of routes and of rows arrives as the reference says, and comes back as its sums.

use symfuse::kernels::ElementType::{Bf16, F32, I32, I64};
use symfuse::moe::{Layout, Moe, MoeOptions, Shape};
use symfuse::{Communicator, Result};
use symfuse_support::moe::Pattern;

use super::case::{Case, ELEMENTS, LAYOUTS, Payload, WAYS, Way};
use super::layer::{Layer, check_all};
use super::memory::Memory;
use crate::common::harness::{BOTH, CPU, Outcome, Suite, Target, tests};
use crate::operations::links::traffic_of;

pub fn register(suite: &mut Suite) {
    tests!(suite, BOTH, every_pattern_arrives_every_way, any_number_of_ranks_works, every_type_of_row_arrives);
    tests!(suite, BOTH, the_limits_of_a_shape_work, every_grid_gives_the_same, experts_rows_are_aligned);
    tests!(suite, CPU, a_token_crosses_a_link_once);
}

/// Three ranks have 3, 2 and 2 of the experts.
pub const SMALL: Shape = Shape { max_tokens: 5, hidden: 21, experts: 7, top_k: 3 };
pub const TOKENS: [usize; 3] = [5, 2, 4];

/// Runs `test` on every rank, with each layout.
pub fn with_each_layout(
    target: Target,
    ranks: usize,
    test: impl Fn(&Communicator, &mut Memory<'_>, Layout) -> Result<()> + Sync,
) -> Outcome {
    target.world(ranks)?.each(|comm| {
        let mut memory = Memory::new(comm)?;
        LAYOUTS.into_iter().try_for_each(|layout| test(comm, &mut memory, layout))?;
        comm.host_barrier()
    })?;
    Ok(())
}

fn every_pattern_arrives_every_way(target: Target) -> Outcome {
    with_each_layout(target, 3, |comm, memory, layout| {
        let moe = Moe::new(comm, &MoeOptions::new(SMALL, layout))?;
        for way in WAYS {
            let usual = |tokens: [usize; 3], seed| Case::usual(SMALL, &tokens, way, seed);
            let patterns = (1..).zip(Pattern::ALL).map(|(seed, pattern)| Case::new(SMALL, &TOKENS, pattern, way, seed));
            check_all(memory, &moe, patterns)?;
            check_all(
                memory,
                &moe,
                [usual([3, 0, 5], 5), usual([0; 3], 6), Case { room: Some(0), ..usual([0; 3], 7) }],
            )?;
            check_all(memory, &moe, [Case { id_type: I64, has_weights: false, ..usual(TOKENS, 8) }])?;

            let mut twice = Case { room: Some(if layout == Layout::ByRank { 3 } else { 18 }), ..usual([2, 3, 1], 9) };
            twice.routing.ids = vec![vec![4, 4, 0, 6, 1, 6], vec![2, 2, 2, -1, 4, 4, 3, 4, 3], vec![5, -1, 5]];
            check_all(memory, &moe, [twice])?;
        }
        Ok(())
    })
}

/// Five ranks do not divide the experts, and three of eight ranks have none.
fn any_number_of_ranks_works(target: Target) -> Outcome {
    [(1, 3), (2, 1), (5, 13), (8, 5)].into_iter().try_for_each(|(ranks, experts)| {
        with_each_layout(target, ranks, |comm, memory, layout| {
            let (shape, tokens) = (Shape { experts, max_tokens: 3, ..SMALL }, &[3, 1, 2, 0, 3, 2, 1, 3][..ranks]);
            let moe = Moe::new(comm, &MoeOptions::new(shape, layout))?;
            let cases = (1..).zip(WAYS).map(|(seed, way)| Case::usual(shape, tokens, way, seed));
            assert_eq!(
                moe.local_experts(),
                Case::usual(shape, tokens, Way::Plain, 0).routing.experts_on(comm.rank() as usize)
            );
            check_all(memory, &moe, cases)
        })
    })
}

/// The rows are cut into pieces, and end within a pack and within a group of scales.
fn every_type_of_row_arrives(target: Target) -> Outcome {
    const SHAPE: Shape = Shape { max_tokens: 2, hidden: 643, experts: 4, top_k: 3 };
    with_each_layout(target, 2, |comm, memory, layout| {
        for (turn, element) in ELEMENTS.into_iter().enumerate() {
            let moe = Moe::new(comm, &MoeOptions::new(SHAPE, layout).element(element))?;
            let kinds = [
                (Payload::Unchanged, None, None),
                (Payload::Quantise, None, None),
                (Payload::Quantise, Some(256), Some((element, 8))),
                (Payload::Quantised, None, Some((F32, SHAPE.top_k))),
                (Payload::WithScales(37), Some(100), Some((F32, 321))),
                (Payload::Unchanged, Some(1), Some((element, 1))),
            ];
            for (index, (payload, width, results)) in kinds.into_iter().enumerate() {
                let cases = WAYS.map(|way| Case {
                    payload,
                    width,
                    results,
                    shift: (index + turn) % 2,
                    id_type: [I32, I64][index % 2],
                    ..Case::usual(SHAPE, &[2, 1], way, (10 * turn + index) as u64)
                });
                check_all(memory, &moe, cases)?;
            }
        }
        Ok(())
    })
}

fn the_limits_of_a_shape_work(target: Target) -> Outcome {
    let ranks = 8;
    with_each_layout(target, ranks, |comm, memory, layout| {
        for shape in [
            Shape { max_tokens: 1, hidden: 1, experts: 2, top_k: 1 },
            Shape { max_tokens: 12, hidden: 2, experts: 1024, top_k: 16 },
            Shape { max_tokens: 3, hidden: 7168, experts: 256, top_k: 8 },
        ] {
            let (moe, tokens) = (Moe::new(comm, &MoeOptions::new(shape, layout))?, vec![shape.max_tokens; ranks]);
            let case = |way, seed| {
                let case = Case::new(shape, &tokens, Pattern::Uniform, way, seed);
                // The most that could come would not fit the memory.
                let needed = || case.routing.by_expert(comm.rank() as usize, shape.max_tokens, 1).rows.len();
                Case { room: (layout == Layout::ByExpert && way != Way::Windows).then(needed), ..case }
            };
            check_all(
                memory,
                &moe,
                [case(Way::Windows, 1), Case { payload: Payload::Quantise, ..case(Way::Split, 2) }],
            )?;
        }
        Ok(())
    })
}

/// A warp has many rows, and a block many routes.
fn every_grid_gives_the_same(target: Target) -> Outcome {
    let max_tokens = 200;
    let (shape, tokens) = (Shape { max_tokens, hidden: 600, experts: 37, top_k: 3 }, [max_tokens, 3]);
    with_each_layout(target, 2, |comm, memory, layout| {
        let options = MoeOptions::new(shape, layout);
        let mut grids = vec![options.blocks(1).block_threads(32), options.blocks(3).block_threads(96)];
        grids.push(if target == Target::Cpu { options.blocks(5).block_threads(32) } else { options.max_blocks(40) });
        grids.iter().try_for_each(|options| {
            let skewed = Case::new(shape, &tokens, Pattern::Skewed, Way::Windows, 1);
            let quantised = Case { payload: Payload::Quantise, ..Case::usual(shape, &[2, max_tokens], Way::Split, 2) };
            check_all(memory, &Moe::new(comm, options)?, [skewed, quantised])
        })
    })
}

fn experts_rows_are_aligned(target: Target) -> Outcome {
    target.world(3)?.each(|comm| {
        let mut memory = Memory::new(comm)?;
        for alignment in [3, 16] {
            let moe = Moe::new(comm, &MoeOptions::new(SMALL, Layout::ByExpert).alignment(alignment))?;
            let cases = (1..).zip(Pattern::ALL).map(|(seed, pattern)| Case {
                alignment,
                has_weights: seed != 2,
                ..Case::new(SMALL, &TOKENS, pattern, WAYS[seed as usize % 3], seed)
            });
            check_all(&mut memory, &moe, cases)?;
        }
        comm.host_barrier()
    })?;
    Ok(())
}

/// What else crosses does not depend on the rows' width, so two widths tell how many rows do.
fn a_token_crosses_a_link_once(target: Target) -> Outcome {
    const SHAPE: Shape = Shape { max_tokens: 5, hidden: 64, experts: 6, top_k: 4 };
    with_each_layout(target, 3, |comm, memory, layout| {
        let (moe, rank) = (Moe::new(comm, &MoeOptions::new(SHAPE, layout))?, comm.rank() as usize);
        for way in WAYS {
            let case = Case::new(SHAPE, &TOKENS, Pattern::Uniform, way, 1);
            let mut traffic = |width: usize| {
                let layer = Layer::alone(
                    memory,
                    &moe,
                    Case { width: Some(width), results: Some((Bf16, width)), ..case.clone() },
                )?;
                let both = [traffic_of(comm, || layer.dispatch())?, traffic_of(comm, || layer.combine())?];
                Ok::<_, symfuse::Error>((both, layer.delivery))
            };
            let ((narrow, _), (wide, delivery)) = (traffic(32)?, traffic(64)?);
            let bytes = [0, 1].map(|call| [0, 1].map(|kind| wide[call][kind] - narrow[call][kind]));

            let owners = case.routing.tokens_of(rank).flat_map(|token| case.routing.owners(token));
            let sent = 64 * owners.filter(|&owner| owner != rank).count() as u64;
            let returned = 64 * delivery.rows.iter().flatten().filter(|token| token.rank != rank).count() as u64;
            let back = if (layout, way) == (Layout::ByRank, Way::Windows) { [sent, 0] } else { [0, returned] };
            assert!(sent > 0 && returned > 0);
            assert_eq!(bytes, [[0, sent], back], "the bytes that are loaded and stored, {layout:?} and {way:?}");
        }
        Ok(())
    })
}
