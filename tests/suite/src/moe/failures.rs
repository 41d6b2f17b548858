//! What only a kernel can find: who is named, and what is left in the buffers.

use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use symfuse::kernels::ElementType::{I32, I64};
use symfuse::moe::Layout::{ByExpert, ByRank};
use symfuse::moe::{Layout, Moe, MoeOptions};
use symfuse::{Communicator, Error, Result};

use super::case::Way::{Plain, Split, Windows};
use super::case::{Case, Payload, WAYS, Way};
use super::layer::Layer;
use super::memory::Memory;
use super::refusals::with_tokens;
use super::rows::{SMALL, TOKENS};
use crate::common::harness::{BOTH, CPU, Outcome, Suite, Target, assert_error, tests};
use crate::device::barrier::SHORT_TIMEOUT;
use crate::robustness::failures::in_a_straggling_order;

pub fn register(suite: &mut Suite) {
    tests!(suite, BOTH, an_id_out_of_range_writes_no_row, too_little_room_writes_no_row, a_corrupt_combine_is_named);
    tests!(suite, BOTH, ranks_that_disagree_are_told, one_ranks_refusal_fails_its_peers, a_late_rank_is_named);
    tests!(suite, BOTH, a_half_that_is_replayed_twice_fails);
    tests!(suite, CPU, a_peer_that_comes_late_names_the_first_to_fail, no_row_goes_to_a_rank_that_has_left);
}

/// No test may wait for it.
const LONG: Duration = Duration::from_secs(30);

/// A failure uses a world up, and a GPU takes seconds to make one. So it runs only the first few of a test's `cases`.
pub fn in_new_worlds<C: Sync>(
    target: Target,
    [ranks, on_gpu]: [usize; 2],
    cases: &[C],
    test: impl Fn(&mut Memory<'_>, &C) -> Result<()> + Sync,
) -> Outcome {
    for case in cases.iter().take(if target == Target::Cpu { cases.len() } else { on_gpu }) {
        let (world, start) = (target.new_world(ranks, LONG)?, Instant::now());
        world.each(|comm| test(&mut Memory::new(comm)?, case))?;
        assert!(start.elapsed() < LONG, "it was the deadline that ended the wait");
    }
    Ok(())
}

fn new_moe(memory: &Memory<'_>, layout: Layout) -> Result<Moe> {
    Moe::new(memory.comm, &MoeOptions::new(SMALL, layout).blocks(2))
}

fn usual(memory: &Memory<'_>, way: Way) -> Case {
    Case::usual(SMALL, &TOKENS[..memory.comm.size() as usize], way, 1)
}

/// The outcome of `calls`. As one graph they are all enqueued, however soon the first fails.
fn replayed(comm: &Communicator, times: usize, calls: impl FnOnce() -> Result<()>) -> Result<Result<()>> {
    let mut graph = comm.capture(calls)?;
    // SAFETY: the caller's buffers outlive the wait.
    let launched = (0..times).try_for_each(|_| unsafe { graph.launch() });
    Ok(comm.synchronize().and(launched))
}

/// Rank 1's kernel has found `words`, and its peers name it.
#[track_caller]
pub fn assert_rank_1_rejected(comm: &Communicator, outcome: Result<()>, words: &str) {
    if comm.rank() == 1 {
        assert!(matches!(outcome, Err(Error::Rejected { rank: 1, .. })), "{outcome:?}");
    }
    assert_error(
        outcome,
        &if comm.rank() == 1 { ["on rank 1, ", words] } else { ["rank 1 has failed", "see that rank's"] },
    );
}

fn an_id_out_of_range_writes_no_row(target: Target) -> Outcome {
    let cases = [
        (ByRank, Windows, I32, 7),
        (ByExpert, Plain, I64, (1 << 32) + 2),
        (ByRank, Plain, I64, u32::MAX.into()),
        (ByRank, Split, I32, -2),
        (ByExpert, Split, I64, i64::MIN),
    ];
    in_new_worlds(target, [2, 2], &cases, |memory, &(layout, way, id_type, id)| {
        let (comm, moe) = (memory.comm, new_moe(memory, layout)?);
        let layer = Layer::plan(memory, &moe, Case { id_type, ..usual(memory, way) });
        if comm.rank() == 1 {
            // The first of the two is named.
            memory.set_integers(layer.ids, SMALL.top_k + 1, [id, 99]);
        }
        memory.upload()?;
        let outcome = replayed(comm, 1, || layer.round_trip())?;
        assert_rank_1_rejected(comm, outcome, &format!("token 1 picks expert {id}, and there are 7 experts"));
        layer.expect_no_rows(memory);
        memory.poison(layer.output);
        memory.assert_modelled(&layer.describe())
    })
}

/// Rank 2 has failed too by the time that rank 0 looks. With one block, it has arrived before that.
fn a_peer_that_comes_late_names_the_first_to_fail(target: Target) -> Outcome {
    in_new_worlds(target, [3, 0], &WAYS, |memory, &way| {
        let (comm, moe) = (memory.comm, Moe::new(memory.comm, &MoeOptions::new(SMALL, ByRank).blocks(1))?);
        let layer = Layer::plan(memory, &moe, usual(memory, way));
        memory.set_integers(layer.ids, 0, (comm.rank() == 1).then_some(7));
        memory.upload()?;
        let mut graph = comm.capture(|| layer.dispatch())?;
        thread::sleep(Duration::from_millis(if comm.rank() == 0 { 100 } else { 0 }));
        // SAFETY: all that it uses is alive.
        let outcome = unsafe { graph.launch() }.and_then(|()| comm.synchronize());
        assert_rank_1_rejected(comm, outcome, "token 0 picks expert 7");
        layer.expect_no_rows(memory);
        memory.assert_modelled(&layer.describe())
    })
}

/// Rank 1 finds it only after its peers' rows have come, so they may end well.
fn too_little_room_writes_no_row(target: Target) -> Outcome {
    in_new_worlds(target, [2, 1], &[(ByExpert, Plain), (ByExpert, Split), (ByRank, Split)], |memory, &(layout, way)| {
        let (comm, moe) = (memory.comm, new_moe(memory, layout)?);
        let mut layer = Layer::alone(memory, &moe, usual(memory, way))?;
        let needed = layer.delivery.rows.len();
        let (rows, labels, words) = match layout {
            ByRank => {
                (8, 8 * SMALL.top_k, "rank 0 has sent 5 tokens, and `rows` has room for 4 from each rank".to_owned())
            }
            ByExpert => (
                needed - 1,
                needed - 1,
                format!("the experts get {needed} rows, and `rows` has room for {}", needed - 1),
            ),
        };
        if comm.rank() == 1 {
            (layer.rows.len, layer.labels.len, layer.row_weights.len) = (rows * SMALL.hidden, labels, labels);
        }
        match replayed(comm, 1, || layer.dispatch())? {
            Ok(()) if comm.rank() != 1 => layer.expect_rows(memory),
            outcome => {
                assert_rank_1_rejected(comm, outcome, &words);
                layer.expect_no_rows(memory);
            }
        }
        memory.assert_modelled(&layer.describe())
    })
}

#[derive(Clone, Copy)]
enum Corrupt {
    Origin,
    LastOffset,
    Id,
}

/// Two ranks have 30 routes, and rank 1 has room for as many rows.
fn a_corrupt_combine_is_named(target: Target) -> Outcome {
    let cases = [
        (ByExpert, Plain, Corrupt::Origin, 30, "row 1 has the origin 30, which is no route"),
        (ByRank, Windows, Corrupt::Id, 7, "token 0 picks expert 7"),
        (ByExpert, Split, Corrupt::Origin, -2, "row 1 has the origin -2"),
        (ByExpert, Plain, Corrupt::LastOffset, 31, "`offsets` ends at 31, and there are 30 rows"),
        (ByExpert, Split, Corrupt::LastOffset, -1, "`offsets` ends at -1"),
        (ByExpert, Plain, Corrupt::Id, -5, "token 0 picks expert -5"),
    ];
    in_new_worlds(target, [2, 2], &cases, |memory, &(layout, way, corrupt, value, words)| {
        let (comm, moe) = (memory.comm, new_moe(memory, layout)?);
        let layer = Layer::plan(memory, &moe, usual(memory, way));
        layer.expect_rows(memory);
        let (part, index) = match corrupt {
            Corrupt::Origin => (layer.labels, 1),
            Corrupt::LastOffset => (layer.offsets, layer.offsets.len - 1),
            Corrupt::Id => (layer.ids, 1),
        };
        memory.set_integers(part, index, (comm.rank() == 1).then_some(value));
        memory.upload()?;
        match replayed(comm, 1, || layer.combine())? {
            // Through the inbox, a rank reads its ids only after it has returned its peers' results.
            Ok(()) if comm.rank() != 1 && matches!((layout, corrupt), (ByExpert, Corrupt::Id)) => {
                layer.expect_sums(memory)
            }
            outcome => {
                assert_rank_1_rejected(comm, outcome, words);
                memory.poison(layer.output);
            }
        }
        memory.assert_modelled(&layer.describe())
    })
}

/// What differs, the layout and the way, what rank 1 changes, and how its call is shown.
type Disagreement = (&'static str, Layout, Way, fn(&mut Case), &'static str);

fn ranks_that_disagree_are_told(target: Target) -> Outcome {
    let cases: [Disagreement; 7] = [
        (
            "buffer",
            ByRank,
            Windows,
            |case| case.way = Plain,
            "dispatch(rows of 21 bf16, 5 for each rank, with weights, to a plain",
        ),
        ("width", ByExpert, Split, |case| case.width = Some(20), "send_tokens(rows of 20 bf16"),
        ("operation", ByExpert, Plain, |_| {}, "combine(rows of 21 bf16"),
        ("operation", ByRank, Plain, |case| case.way = Split, "send_tokens("),
        ("capacity", ByRank, Windows, |case| case.room = Some(4), "dispatch(rows of 21 bf16, 4 for each rank"),
        ("type", ByExpert, Plain, |case| case.payload = Payload::Quantise, "dispatch(rows of 21 e4m3 with 1 scales"),
        (
            "weights",
            ByRank,
            Windows,
            |case| case.has_weights = false,
            "dispatch(rows of 21 bf16, 5 for each rank, to byte",
        ),
    ];
    in_new_worlds(target, [2, 2], &cases, |memory, &(what, layout, way, change, shown)| {
        let (comm, moe, mut case) = (memory.comm, new_moe(memory, layout)?, Case::usual(SMALL, &[4, 2], way, 1));
        let combines = comm.rank() == 1 && shown.starts_with("combine");
        if comm.rank() == 1 {
            change(&mut case);
        }
        let layer = Layer::plan(memory, &moe, case);
        if combines {
            layer.expect_rows(memory);
        }
        memory.upload()?;
        let outcome = replayed(comm, 1, || if combines { layer.combine() } else { layer.dispatch() })?;
        assert_error(outcome, &[&format!("disagree on the {what}"), &format!("rank 1 called {shown}")]);
        if combines {
            memory.poison(layer.output)
        } else {
            layer.expect_no_rows(memory)
        }
        memory.assert_modelled(&layer.describe())
    })
}

fn one_ranks_refusal_fails_its_peers(target: Target) -> Outcome {
    in_new_worlds(target, [2, 1], &[(ByExpert, Plain), (ByRank, Windows), (ByRank, Split)], |memory, &(layout, way)| {
        let (comm, moe) = (memory.comm, new_moe(memory, layout)?);
        let layer = Layer::plan(memory, &moe, usual(memory, way));
        let too_many = with_tokens(memory, &layer, 6);
        memory.upload()?;
        if comm.rank() == 1 {
            assert_error(too_many.dispatch(), &["rank 1 has 6 tokens"]);
            // It has written nothing, whether or not it has heard of its peer's failure.
            drop(comm.synchronize());
        } else {
            let outcome = layer.dispatch();
            assert_error(comm.synchronize().and(outcome), &["a call of rank 1 was refused"]);
            layer.expect_no_rows(memory);
        }
        memory.assert_modelled(&layer.describe())
    })
}

/// Rank 1 calls only after its peers have given up.
fn wait_in_vain(target: Target, (layout, way, combines): (Layout, Way, bool)) -> Outcome {
    let peers_have_ended = Barrier::new(3);
    target.new_world(3, SHORT_TIMEOUT)?.each(|comm| {
        let memory = &mut Memory::new(comm)?;
        let moe = new_moe(memory, layout)?;
        let layer = Layer::plan(memory, &moe, usual(memory, way));
        if combines {
            layer.expect_rows(memory);
        }
        memory.upload()?;
        let mut graph = comm.capture(|| if combines { layer.combine() } else { layer.dispatch() })?;
        let (is_late, start) = (comm.rank() == 1, Instant::now());
        is_late.then(|| peers_have_ended.wait());
        // SAFETY: all that it uses is alive.
        let outcome = unsafe { graph.launch() }.and_then(|()| comm.synchronize());
        (!is_late).then(|| peers_have_ended.wait());

        assert_error(outcome, &[if is_late { "has failed" } else { "rank 1 did not reach" }]);
        assert!(start.elapsed() >= SHORT_TIMEOUT / 2, "it has waited for only {:?}", start.elapsed());
        if combines {
            memory.poison(layer.output)
        } else {
            layer.expect_no_rows(memory)
        }
        memory.assert_modelled(&layer.describe())
    })?;
    Ok(())
}

fn a_late_rank_is_named(target: Target) -> Outcome {
    let cases = [
        (ByRank, Windows, false),
        (ByExpert, Split, true),
        (ByRank, Windows, true),
        (ByExpert, Plain, false),
        (ByRank, Split, false),
    ];
    if target == Target::Cpu {
        // Simulated worlds can sit their deadlines out side by side.
        return thread::scope(|scope| {
            let waits = cases.map(|case| scope.spawn(move || wait_in_vain(target, case)));
            waits.into_iter().try_for_each(|wait| wait.join().unwrap())
        });
    }
    // Loading can take longer than the short timeout, unless the driver has the kernels in its cache.
    for layout in [ByRank, ByExpert] {
        target.world(3)?.each(|comm| Moe::new(comm, &MoeOptions::new(SMALL, layout)))?;
    }
    cases[..2].iter().try_for_each(|&case| wait_in_vain(target, case))
}

fn no_row_goes_to_a_rank_that_has_left(target: Target) -> Outcome {
    let (first_has_left, all_have_ended) = (Barrier::new(2), Barrier::new(3));
    target.new_world(3, SHORT_TIMEOUT)?.each(|comm| {
        let memory = &mut Memory::new(comm)?;
        let moe = new_moe(memory, ByRank)?;
        let layer = Layer::plan(memory, &moe, usual(memory, Windows));
        memory.upload()?;
        comm.host_barrier()?;
        in_a_straggling_order(comm, &first_has_left, || layer.dispatch().and(comm.synchronize()));
        all_have_ended.wait();
        layer.expect_no_rows(memory);
        memory.assert_modelled(&layer.describe())
    })?;
    Ok(())
}

/// The host sees a graph's calls only when they are captured.
fn a_half_that_is_replayed_twice_fails(target: Target) -> Outcome {
    in_new_worlds(target, [1, 1], &[true, false], |memory, &is_the_send| {
        let (comm, moe) = (memory.comm, new_moe(memory, ByExpert)?);
        let layer = Layer::alone(memory, &moe, usual(memory, Split))?;
        let outcome = match is_the_send {
            true => replayed(comm, 2, || layer.send_tokens())?,
            false => layer.send_tokens().and_then(|()| replayed(comm, 2, || layer.receive_tokens()))?,
        };
        assert_error(outcome, &["is awaited twice or never", "one receiving kernel after each sending one"]);
        if !is_the_send {
            layer.expect_rows(memory);
            layer.expect_no_rows(memory);
        }
        memory.assert_modelled(&layer.describe())
    })
}
