//! The all-to-all whose counts are in device memory.

use std::thread;
use std::time::Duration;

use fastrand::Rng;
use symfuse::Result;
use symfuse::kernels::ElementType::{self, I32, I64, U8};
use symfuse::moe::{AllToAll, AllToAllOptions};

use super::failures::{assert_rank_1_rejected, in_new_worlds};
use super::memory::{Memory, Part, Region};
use crate::common::harness::{BOTH, Outcome, Suite, Target, assert_error, tests};

pub fn register(suite: &mut Suite) {
    tests!(suite, BOTH, parts_of_any_length_arrive, a_graph_reads_its_counts_anew, wrong_lengths_are_named);
    tests!(suite, BOTH, a_bad_count_writes_no_row, ranks_that_disagree_are_told);
}

/// One rank's call, with rows of bytes.
#[derive(Clone)]
struct Exchange {
    /// How many rows each rank sends to each.
    counts: Vec<Vec<usize>>,
    width: usize,
    seed: u64,
    send: Part,
    send_counts: Part,
    recv: Part,
    recv_counts: Part,
}

impl Exchange {
    /// Both buffers have `room` rows, or else just what they need.
    fn plan(memory: &mut Memory<'_>, counts: Vec<Vec<usize>>, width: usize, room: Option<usize>, seed: u64) -> Self {
        let (rank, ranks) = (memory.comm.rank() as usize, counts.len());
        let [sent, received] =
            [counts[rank].iter().sum(), counts.iter().map(|to| to[rank]).sum()].map(|rows| room.unwrap_or(rows));
        let mut reserve = |name, element: ElementType, len| memory.reserve(name, Region::Plain, element, len, rank % 3);
        let exchange = Self {
            send: reserve("send", U8, sent * width),
            send_counts: reserve(
                "send_counts",
                if room.is_none() && seed.is_multiple_of(2) { I32 } else { I64 },
                ranks,
            ),
            recv: reserve("recv", U8, received * width),
            recv_counts: reserve("recv_counts", I32, ranks),
            counts,
            width,
            seed,
        };
        memory.set(exchange.send, 0, &Vec::from_iter((0..ranks).flat_map(|to| exchange.part(rank, to))));
        memory.set_integers(exchange.send_counts, 0, exchange.counts[rank].iter().map(|&count| count as i64));
        exchange
    }

    fn part(&self, from: usize, to: usize) -> Vec<u8> {
        let mut bytes = vec![0; self.counts[from][to] * self.width];
        Rng::with_seed(self.seed << 16 | (from << 8 | to) as u64).fill(&mut bytes);
        bytes
    }

    fn run(&self, on: &AllToAll) -> Result<()> {
        let (send, recv, recv_counts) =
            (self.send.input::<u8>(), self.recv.output::<u8>(), self.recv_counts.output::<i32>());
        match self.send_counts.element {
            I32 => on.run(send, self.send_counts.input::<i32>(), recv, recv_counts, self.width),
            _ => on.run(send, self.send_counts.input::<i64>(), recv, recv_counts, self.width),
        }
    }

    fn expect(&self, memory: &mut Memory<'_>) {
        let rank = memory.comm.rank() as usize;
        memory.set(self.recv, 0, &Vec::from_iter((0..self.counts.len()).flat_map(|from| self.part(from, rank))));
        memory.set_integers(self.recv_counts, 0, self.counts.iter().map(|to| to[rank] as i64));
    }
}

/// A third are none, and a third the most.
fn random_counts(ranks: usize, most: usize, rng: &mut Rng) -> Vec<Vec<usize>> {
    (0..ranks).map(|_| (0..ranks).map(|_| [0, most, rng.usize(..=most)][rng.usize(..3)]).collect()).collect()
}

/// The calls follow each other with no step of the host, and a rank is late for one.
fn parts_of_any_length_arrive(target: Target) -> Outcome {
    for (ranks, max_bytes) in [(1, 100), (3, if target == Target::Cpu { 2100 } else { 100_003 }), (8, 50)] {
        target.world(ranks)?.each(|comm| {
            let (on, mut memory) = (AllToAll::new(comm, &AllToAllOptions::new(max_bytes))?, Memory::new(comm)?);
            assert!((2 * ranks * max_bytes..2 * ranks * max_bytes + (128 << 10)).contains(&on.scratch_bytes()));
            let mut rng = Rng::with_seed(5);
            let kinds = [(1, max_bytes), (48, max_bytes / 48), (7, 0), (max_bytes, 1), (3, 2)];
            let exchanges = Vec::from_iter((0..).zip(kinds).map(|(seed, (width, most))| {
                let room = (width == 3).then_some(2 * ranks + 1);
                Exchange::plan(&mut memory, random_counts(ranks, most, &mut rng), width, room, seed)
            }));
            memory.upload()?;
            for (turn, exchange) in (0..).zip(&exchanges) {
                thread::sleep(Duration::from_millis(if turn == comm.rank() { 10 } else { 0 }));
                exchange.run(&on)?;
                exchange.expect(&mut memory);
            }
            comm.host_barrier().and_then(|()| memory.assert_modelled("all-to-alls"))
        })?;
    }
    Ok(())
}

fn a_graph_reads_its_counts_anew(target: Target) -> Outcome {
    target.world(3)?.each(|comm| {
        let (on, mut memory) = (AllToAll::new(comm, &AllToAllOptions::new(40))?, Memory::new(comm)?);
        let plan = |memory: &mut Memory<'_>, seed| {
            memory.clear();
            Exchange::plan(memory, random_counts(3, 4, &mut Rng::with_seed(seed)), 10, Some(12), seed)
        };
        let recorded = plan(&mut memory, 0);
        let mut graph = comm.capture(|| recorded.run(&on))?;
        for seed in 1..=if target == Target::Cpu { 5 } else { 100 } {
            let exchange = plan(&mut memory, seed);
            memory.upload()?;
            // SAFETY: every plan has the same buffers, and all ranks replay.
            unsafe { graph.launch() }?;
            exchange.expect(&mut memory);
            comm.synchronize().and_then(|()| memory.assert_modelled(&format!("replay {seed}")))?;
        }
        comm.host_barrier()
    })?;
    Ok(())
}

/// Each of two ranks sends the other 3 rows of 4 bytes and itself 1, and `max_bytes` holds 5.
fn small(memory: &mut Memory<'_>) -> Result<(AllToAll, Exchange)> {
    let on = AllToAll::new(memory.comm, &AllToAllOptions::new(22))?;
    Ok((on, Exchange::plan(memory, vec![vec![1, 3], vec![3, 1]], 4, None, 1)))
}

type Change = fn(&mut Exchange);

fn wrong_lengths_are_named(target: Target) -> Outcome {
    let changes: [(Change, &str); 7] = [
        (|it| it.width = 0, "a row has 0 bytes; it must have from 1 to 22"),
        (|it| it.width = 23, "a row has 23 bytes"),
        (|it| it.send.len -= 1, "`send` has 15 elements; it must have a multiple of 4"),
        (|it| it.recv.len -= 1, "`recv` has 15 elements"),
        (|it| it.send_counts.len = 1, "`send_counts` has 1 elements; it must have 2"),
        (|it| it.recv_counts.len = 1, "`recv_counts` has 1 elements"),
        (|it| it.recv = it.send, "overlap"),
    ];
    target.world(2)?.each(|comm| {
        let mut memory = Memory::new(comm)?;
        let (on, exchange) = small(&mut memory)?;
        memory.upload()?;
        for (change, words) in changes {
            let mut changed = exchange.clone();
            change(&mut changed);
            assert_error(changed.run(&on), &[words]);
        }
        comm.host_barrier().and_then(|()| memory.assert_modelled("calls that are refused"))?;
        exchange.run(&on)?;
        exchange.expect(&mut memory);
        comm.host_barrier().and_then(|()| memory.assert_modelled("the call after them"))
    })?;
    Ok(())
}

/// Rank 1 sends these counts, and has room for these rows.
fn a_bad_count_writes_no_row(target: Target) -> Outcome {
    let cases = [
        ([3, (1 << 32) + 1], 4, "the count for rank 1 is 4294967297; it must be from 0 to 5"),
        ([3, 1], 3, "the ranks have sent 4 rows, and `recv` has room for 3"),
        ([-1, 1], 4, "the count for rank 0 is -1"),
        ([6, 0], 4, "the count for rank 0 is 6"),
        ([3, 2], 4, "the counts come to 5 rows, and `send` has 4"),
    ];
    in_new_worlds(target, [2, 2], &cases, |memory, &(counts, room, words)| {
        let (comm, (on, mut exchange)) = (memory.comm, small(memory)?);
        if comm.rank() == 1 {
            memory.set_integers(exchange.send_counts, 0, counts);
            exchange.recv.len = room * exchange.width;
        }
        memory.upload()?;
        let outcome = exchange.run(&on);
        match comm.synchronize().and(outcome) {
            // A rank finds that it has too little room only after it has sent.
            Ok(()) if comm.rank() != 1 && room < 4 => exchange.expect(memory),
            outcome => {
                assert_rank_1_rejected(comm, outcome, words);
                memory.poison(exchange.recv_counts);
            }
        }
        memory.assert_modelled(words)
    })
}

fn ranks_that_disagree_are_told(target: Target) -> Outcome {
    in_new_worlds(target, [2, 1], &[()], |memory, ()| {
        let (comm, (on, exchange)) = (memory.comm, small(memory)?);
        memory.upload()?;
        let outcome = Exchange { width: 4 >> comm.rank(), ..exchange.clone() }.run(&on);
        let words = ["disagree on the rows' length", "rank 1 called all_to_all_v(rows of 2 bytes)"];
        assert_error(comm.synchronize().and(outcome), &words);
        memory.poison(exchange.recv_counts);
        memory.assert_modelled("rows of two lengths")
    })
}
