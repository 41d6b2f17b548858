//! What the host refuses. Nothing is written, and ranks that are all refused go on.

use symfuse::kernels::ElementType::{E4m3, F16, F32, F64, I32};
use symfuse::moe::{AllToAll, AllToAllOptions, Layout, Moe, MoeOptions, Shape};
use symfuse::{Error, Result};

use super::case::{Case, Payload, WAYS, Way};
use super::layer::Layer;
use super::memory::{Memory, Part, Region};
use super::rows::{SMALL, TOKENS, with_each_layout};
use crate::common::harness::{BOTH, Outcome, Suite, Target, assert_error, tests};
use crate::operations::nodes::nodes;

pub fn register(suite: &mut Suite) {
    tests!(suite, BOTH, too_many_tokens_are_named, wrong_lengths_and_types_are_named, halves_come_in_pairs);
    tests!(suite, BOTH, bad_options_are_named, several_nodes_are_refused);
}

/// Shows that nothing has been written, and that the ranks are still in step.
fn assert_all_go_on(memory: &mut Memory<'_>, layer: &Layer<'_>) -> Result<()> {
    memory.comm.host_barrier()?;
    memory.assert_modelled("calls that are refused")?;
    memory.comm.host_barrier()?;
    layer.check(memory)
}

/// The same layer with `count` tokens on this rank, all of which pick expert 0.
pub fn with_tokens<'a>(memory: &mut Memory<'_>, layer: &Layer<'a>, count: usize) -> Layer<'a> {
    let Shape { hidden, top_k, .. } = layer.moe.shape();
    let mut longer = |part: Part, width| memory.reserve("a longer one", Region::Plain, part.element, count * width, 0);
    let [tokens, output] = [layer.tokens, layer.output].map(|part| longer(part, hidden));
    let [ids, weights] = [layer.ids, layer.weights].map(|part| longer(part, top_k));
    memory.set_integers(ids, 0, vec![0; ids.len]);
    Layer { tokens, output, ids, weights, ..layer.clone() }
}

fn too_many_tokens_are_named(target: Target) -> Outcome {
    with_each_layout(target, 3, |comm, memory, layout| {
        let (moe, rank) = (Moe::new(comm, &MoeOptions::new(SMALL, layout))?, comm.rank());
        for way in WAYS {
            memory.clear();
            let room = (layout == Layout::ByRank).then_some(3);
            let layer = Layer::plan(memory, &moe, Case { room, ..Case::usual(SMALL, &[3, 1, 2], way, 1) });
            let [beyond_the_most, beyond_the_room] = [6, 4].map(|count| with_tokens(memory, &layer, count));
            memory.upload()?;

            let words = [&format!("rank {rank} has 6 tokens"), "token 5 is beyond the 5 that `max_tokens` allows"];
            assert_error(beyond_the_most.dispatch(), &words);
            // A split combine's sending half knows of no tokens.
            if way != Way::Split {
                assert_error(beyond_the_most.combine(), &words);
            }
            if way != Way::Split && layout == Layout::ByRank {
                let words =
                    [&format!("rank {rank} has 4 tokens"), "token 3 is beyond the 3 that the rows have room for"];
                assert_error(beyond_the_room.dispatch(), &words);
                assert_error(beyond_the_room.combine(), &words);
            }
            assert_all_go_on(memory, &layer)?;
        }
        Ok(())
    })
}

type Change = fn(&mut Layer<'_>);

/// Faults of a dispatch whose tokens are to be quantised.
const BAD_DISPATCHES: [(Change, &str); 12] = [
    (|it| it.tokens.len -= 1, "`tokens` has"),
    (|it| it.ids.len -= 1, "a multiple of 3, which is `top_k`"),
    (|it| it.weights.len -= 3, "`weights` has"),
    (|it| it.rows.len -= 1, "`rows` has"),
    (|it| it.labels.len -= 1, "elements; it must have"),
    (|it| it.row_weights.len -= 1, "`row_weights` has"),
    (|it| it.row_scales.len -= 1, "`row_scales` has"),
    (|it| it.tokens.element = F16, "`tokens` is of f16, and it was set up to quantise bf16"),
    (|it| it.rows.element = F16, "`rows` is of f16, and the tokens arrive as e4m3"),
    (|it| it.case.width = Some(0), "the width is 0"),
    (|it| it.case.width = Some(49), "a row of 49 e4m3 and 1 scales is more than the 48 bytes"),
    (|it| it.row_weights = it.weights, "overlap"),
];

const BAD_COMBINES: [(Change, &str); 7] = [
    (|it| it.results.len -= 1, "`results` has"),
    (|it| it.labels.len -= 1, "elements; it must have"),
    (|it| it.ids.len -= 1, "which is `top_k`"),
    (|it| it.output.len -= 1, "`output` has"),
    (|it| it.output.element = F16, "`output` is of f16, and the results are of bf16"),
    (|it| it.results.element = E4m3, "`results` is of e4m3, and it was set up for bf16"),
    (|it| it.results.element = F32, "a row of 21 f32 and 0 scales is more than the 48 bytes"),
];

fn wrong_lengths_and_types_are_named(target: Target) -> Outcome {
    with_each_layout(target, 3, |comm, memory, layout| {
        let moe = Moe::new(comm, &MoeOptions::new(SMALL, layout))?;
        let layer = Layer::alone(
            memory,
            &moe,
            Case { payload: Payload::Quantise, ..Case::usual(SMALL, &TOKENS, Way::Plain, 1) },
        )?;
        let changed = |change: Change| {
            let mut layer = layer.clone();
            change(&mut layer);
            layer
        };
        BAD_DISPATCHES.into_iter().for_each(|(change, words)| assert_error(changed(change).dispatch(), &[words]));
        BAD_COMBINES.into_iter().for_each(|(change, words)| assert_error(changed(change).combine(), &[words]));

        let other =
            changed(|it| it.layout = if it.layout == Layout::ByRank { Layout::ByExpert } else { Layout::ByRank });
        assert_error(other.dispatch(), &["the layout that was set up is"]);
        assert_error(other.combine(), &["the layout that was set up is"]);
        let unscaled = changed(|it| it.case.payload = Payload::Unchanged);
        assert_error(moe.dispatch(layer.tokens(), layer.routes(true), unscaled.received()), &["into `row_scales`"]);
        let bytes = changed(|it| (it.case.payload, it.tokens.element) = (Payload::Unchanged, E4m3));
        assert_error(
            moe.dispatch(bytes.tokens(), layer.routes(true), layer.received()),
            &["no scales for `row_scales`"],
        );
        assert_error(
            moe.dispatch(layer.tokens(), layer.routes(false), layer.received()),
            &["no weights for `row_weights`"],
        );
        if layout == Layout::ByRank {
            let outcome = moe.combine(layer.results(), layer.routes(true), layer.output.output::<symfuse::bf16>());
            assert_error(outcome, &["leave `weights` out of the combine"]);
            assert_error(
                changed(|it| it.rows.len += 3 * 21).dispatch(),
                &["6 rows for each rank, and `max_tokens` is 5"],
            );
        } else {
            assert_error(changed(|it| it.counts.len -= 1).dispatch(), &["`counts` has", "local experts"]);
            let short = changed(|it| it.offsets.len -= 1);
            [short.dispatch(), short.combine()]
                .into_iter()
                .for_each(|it| assert_error(it, &["`offsets` has", "and one more"]));
        }
        let own = Error::InvalidArgument("its own check".to_owned());
        assert_error(Err::<(), _>(moe.on_stream(None).refuse(own)), &["its own check"]);
        assert_all_go_on(memory, &layer)
    })
}

/// A receive that is refused is one rank's affair, and what was sent stays there for the next.
fn halves_come_in_pairs(target: Target) -> Outcome {
    with_each_layout(target, 3, |comm, memory, layout| {
        let moe = Moe::new(comm, &MoeOptions::new(SMALL, layout))?;
        let layer = Layer::alone(memory, &moe, Case::usual(SMALL, &TOKENS, Way::Plain, 1))?;
        let mut short = layer.clone();
        (short.labels.len, short.output.element) = (short.labels.len - 1, F16);
        let on_rank_1 =
            |call: &dyn Fn() -> Result<()>, words| (comm.rank() == 1).then(|| assert_error(call(), &[words]));

        on_rank_1(
            &|| layer.receive_tokens(),
            "there is nothing for `receive_tokens` to receive; call `send_tokens` first",
        );
        layer.send_tokens()?;
        for outcome in [layer.send_tokens(), layer.dispatch(), layer.send_results(), layer.combine()] {
            assert_error(outcome, &["what `send_tokens` has sent is still in the inbox; call `receive_tokens` first"]);
        }
        on_rank_1(&|| layer.receive_results(), "nothing for `receive_results`");
        on_rank_1(&|| short.receive_tokens(), "it must have");
        layer.receive_tokens()?;
        on_rank_1(&|| layer.receive_tokens(), "nothing for `receive_tokens`");

        layer.send_results()?;
        assert_error(layer.send_results(), &["what `send_results` has sent is still in the inbox"]);
        on_rank_1(&|| short.receive_results(), "`output` is of f16");
        layer.receive_results()?;
        layer.expect_round_trip(memory);
        assert_all_go_on(memory, &layer)
    })
}

fn bad_options_are_named(target: Target) -> Outcome {
    target.world(2)?.each(|comm| {
        let (of, good) = (|shape| MoeOptions::new(shape, Layout::ByRank), MoeOptions::new(SMALL, Layout::ByExpert));
        for (options, words) in [
            (of(Shape { hidden: 0, ..SMALL }), "`hidden` is 0; it must be from 1 to"),
            (of(Shape { experts: 0, ..SMALL }), "`experts` is 0"),
            (of(Shape { experts: 1025, ..SMALL }), "`experts` is 1025; it must be from 1 to 1024"),
            (of(Shape { top_k: 0, ..SMALL }), "`top_k` is 0"),
            (of(Shape { top_k: 17, ..SMALL }), "`top_k` is 17; it must be from 1 to 16"),
            (of(Shape { max_tokens: 0, ..SMALL }), "`max_tokens` is 0"),
            (of(Shape { max_tokens: usize::MAX, ..SMALL }), "`max_tokens` is 18446744073709551615"),
            (of(SMALL).alignment(8), "an alignment of 8 is for rows that are grouped by expert"),
            (good.alignment(0), "`alignment` is 0"),
            (good.element(E4m3), "the element type is e4m3"),
            (good.element(F64), "the element type is f64"),
            (good.element(I32), "the element type is i32"),
            (good.blocks(0), "`blocks` is 0"),
            (good.max_blocks(0), "`max_blocks` is 0"),
            (good.block_threads(48), "`block_threads` is 48; it must be a multiple of 32, from the 2 ranks up to 512"),
            (good.block_threads(544), "`block_threads` is 544"),
        ] {
            assert_error(Moe::new(comm, &options), &[words]);
        }
        for (other, words) in [
            (
                MoeOptions::new(Shape { hidden: 22, ..SMALL }, Layout::ByExpert),
                "`hidden` is 21 on rank 0 and 22 on rank 1",
            ),
            (of(SMALL), "the layout is by expert on rank 0 and by rank on rank 1"),
            (good.element(F32), "the element type is bf16 on rank 0 and f32 on rank 1"),
            (good.alignment(2), "the alignment is 1 on rank 0 and 2 on rank 1"),
            (good.blocks(2), "`blocks` is"),
        ] {
            assert_error(Moe::new(comm, if comm.rank() == 1 { &other } else { &good }), &[words]);
        }
        let outcome = Moe::new(comm, &if comm.rank() == 1 { good.alignment(0) } else { good });
        assert_error(outcome, &[if comm.rank() == 1 { "`alignment` is 0" } else { "rank 1" }]);

        assert_error(AllToAll::new(comm, &AllToAllOptions::new(0)), &["`max_bytes` is 0"]);
        assert_error(AllToAll::new(comm, &AllToAllOptions::new(8).max_blocks(0)), &["`max_blocks` is 0"]);
        let outcome = AllToAll::new(comm, &AllToAllOptions::new(8 << comm.rank()));
        assert_error(outcome, &["`max_bytes` is 8 on rank 0 and 16 on rank 1"]);
        comm.host_barrier()
    })?;
    Ok(())
}

fn several_nodes_are_refused(target: Target) -> Outcome {
    nodes(target, 4, 2)?.each(|comm| {
        let words = ["within one node only", "these 4 ranks are in nodes of 2"];
        assert_error(Moe::new(comm, &MoeOptions::new(SMALL, Layout::ByRank)), &words);
        assert_error(AllToAll::new(comm, &AllToAllOptions::new(64)), &words);
        comm.host_barrier()
    })?;
    Ok(())
}
