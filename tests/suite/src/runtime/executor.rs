//! A user's own kernel behind a checked call.

use std::panic::{self, AssertUnwindSafe};
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use symfuse::kernels::SymPtr;
use symfuse::{
    Buffer, CollectiveOptions, Collectives, Communicator, Executor, ExecutorOptions, Function, Grid, Input, Options,
    Output, Pieces, Requirements, Result, Signature, Stream, Sum, SymBuffer, World,
};
use symfuse_test_kernels::executor::{SUPPORT_KERNELS, own_sum, sum_without_rank_1};

use crate::common::harness::{BOTH, CPU, FUSION_PTX, GPU, Outcome, Suite, Target, assert_error, tests};
use crate::device::barrier::SHORT_TIMEOUT;
use crate::robustness::injection::read_after_failure;

pub fn register(suite: &mut Suite) {
    tests!(suite, BOTH, any_kind_of_buffer_is_summed_in_pieces, a_graph_replays_between_ready_made_calls);
    tests!(suite, BOTH, the_rank_that_differs_is_named_at_once, a_missing_rank_leaves_poison);
    tests!(suite, BOTH, misuse_is_refused_and_writes_nothing, one_ranks_refusal_fails_its_peers);
    tests!(suite, BOTH, a_call_that_is_given_up_is_not_paired_with_the_next, ranks_in_different_executors_are_told);
    tests!(suite, CPU, a_spared_output_is_not_poisoned);
    tests!(suite, GPU, calls_on_two_streams_keep_their_order, a_wrapped_communicator_is_left_alive);
}

const RANKS: u32 = 3;
/// Several pieces of the staging memory, and an odd end.
const LEN: usize = 3001;
const STAGING_BYTES: usize = 16 << 10;
const LONG: Duration = Duration::from_secs(30);

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
struct Step {
    number: u32,
}

impl Signature for Step {
    const NAME: &'static str = "step";
}

type Kernel = Function<(SymPtr<u32>, SymPtr<u32>, u64)>;

struct Summer {
    executor: Executor,
    kernel: Kernel,
    grid: Grid,
    step: Step,
}

impl Summer {
    fn new(comm: &Communicator) -> Result<Self> {
        let options = ExecutorOptions::new(Requirements::new(3)).staging_bytes(STAGING_BYTES);
        let executor = Executor::new(comm, SUPPORT_KERNELS, FUSION_PTX, &options)?;
        Ok(Self { executor, kernel: comm.load(own_sum, FUSION_PTX)?, grid: Grid::new(2, 64), step: Step { number: 1 } })
    }

    /// One buffer is summed in place.
    fn call<'a, const N: usize>(&'a self, buffers: [Buffer<'a>; N], stream: Option<Stream<'a>>) -> Result<()> {
        // SAFETY: the kernel keeps to its piece, and ends with a barrier.
        self.executor.call(self.step, buffers).on(stream).run(|launches, sides| unsafe {
            launches.in_pieces(sides, Pieces::default(), |launches, piece| {
                let arguments = (piece.places[0].sym_ptr(), piece.places[N - 1].sym_ptr(), piece.len);
                launches.launch(&self.kernel, self.grid, arguments)
            })
        })
    }

    fn sum<'a>(&'a self, send: impl Into<Input<'a, u32>>, recv: impl Into<Output<'a, u32>>) -> Result<()> {
        self.call([send.into().named("send").loaded_by_peers(), recv.into().named("recv").stored_by_peers()], None)
    }
}

fn in_place<'a>(data: impl Into<Output<'a, u32>>) -> [Buffer<'a>; 1] {
    [data.into().named("data").loaded_by_peers().stored_by_peers()]
}

fn ramp(factor: u32) -> Vec<u32> {
    (1..=LEN as u32).map(|value| value * factor).collect()
}

/// The inputs add up to `ramp(6)`, and the output is zeros.
fn set_up(comm: &Communicator) -> Result<(Summer, SymBuffer<u32>, SymBuffer<u32>)> {
    let (summer, mut send, recv) = (Summer::new(comm)?, comm.alloc(LEN)?, comm.alloc(LEN)?);
    send.write(&ramp(comm.rank() + 1)).and(comm.host_barrier()).map(|()| (summer, send, recv))
}

fn any_kind_of_buffer_is_summed_in_pieces(target: Target) -> Outcome {
    target.world(RANKS as usize)?.each(|comm| {
        let (summer, send, mut recv) = set_up(comm)?;
        for (count, stages_send, stages_recv) in [
            (LEN, false, false),
            (LEN, true, false),
            (LEN, false, true),
            (LEN, true, true),
            (7, true, true),
            (0, true, false),
        ] {
            recv.write(&[0; LEN]).and(comm.host_barrier())?;
            let (from, to) = (send.slice(..count)?, recv.slice_mut(..count)?);
            summer.sum(if stages_send { from.staged() } else { from }, if stages_recv { to.staged() } else { to })?;
            assert_eq!(recv.read()?, [&ramp(6)[..count], &[0; LEN][count..]].concat(), "{stages_send}, {stages_recv}");
        }
        recv.write(&ramp(1))?;
        summer.call(in_place(recv.slice_mut(..)?.staged()), None)?;
        assert_eq!(recv.read()?, ramp(RANKS));
        comm.host_barrier()
    })?;
    Ok(())
}

fn a_graph_replays_between_ready_made_calls(target: Target) -> Outcome {
    target.world(RANKS as usize)?.each(|comm| {
        let ((summer, mut data, _), on) = (set_up(comm)?, Collectives::new(comm, &CollectiveOptions::new())?);
        on.all_reduce_in_place(&mut data, Sum)?;
        let mut graph = comm.capture(|| summer.call(in_place(data.slice_mut(..)?.staged()), None))?;
        for _ in 0..3 {
            // SAFETY: the buffer and the executor are alive, and all ranks replay.
            unsafe { graph.launch() }?;
            on.all_reduce_in_place(&mut data, Sum)?;
        }
        assert_eq!(data.read()?, ramp(6 * RANKS.pow(6)));
        comm.host_barrier()
    })?;
    Ok(())
}

fn the_rank_that_differs_is_named_at_once(target: Target) -> Outcome {
    for (what, shown) in [
        ("arguments", "Step { number: 7 }"),
        ("kernel", "Step { number: 1 }, with `sum_without_rank_1`"),
        ("grid", "Step { number: 1 }, with `own_sum` on 3 blocks of 64 threads"),
        ("buffers' places or lengths", "Step { number: 1 }, with `own_sum`"),
        ("buffer", "Step { number: 1 }, with `own_sum` on 2 blocks of 64 threads, from a plain buffer"),
    ] {
        target.new_world(RANKS as usize, LONG)?.each(|comm| {
            let ((mut summer, send, mut recv), other) = (set_up(comm)?, comm.load(sum_without_rank_1, FUSION_PTX)?);
            let (mut from, start) = (send.slice(..500)?, Instant::now());
            match what {
                _ if comm.rank() != 1 => {}
                "arguments" => summer.step.number = 7,
                "kernel" => summer.kernel = other,
                "grid" => summer.grid = Grid::new(3, 64),
                "buffer" => from = from.staged(),
                _ => from = from.slice(..499)?,
            }
            let outcome = summer.sum(from, recv.slice_mut(..from.len())?).and_then(|()| comm.synchronize());
            assert_error(outcome, &[&format!("disagree on the {what}"), &format!("rank 1 called {shown}")]);
            assert!(start.elapsed() < LONG, "it was the deadline that ended the wait");
            let found = read_after_failure(comm, &recv)?;
            assert!(found[..from.len()].iter().all(|&value| value == u32::MAX), "{what}: {:?}", &found[..8]);
            assert!(found[from.len()..].iter().all(|&value| value == 0), "{what}");
            Ok(())
        })?;
    }
    Ok(())
}

fn a_missing_rank_leaves_poison(target: Target) -> Outcome {
    for is_staged in [false, true] {
        target.new_world(RANKS as usize, SHORT_TIMEOUT)?.each(|comm| {
            let (mut summer, send, mut recv) = set_up(comm)?;
            summer.kernel = comm.load(sum_without_rank_1, FUSION_PTX)?;
            let to = recv.slice_mut(..500)?;
            let outcome = summer.sum(send.slice(..500)?, if is_staged { to.staged() } else { to });
            let outcome = outcome.and_then(|()| comm.synchronize());
            if comm.rank() != 1 {
                assert_error(outcome, &["rank 1"]);
                assert_eq!(read_after_failure(comm, &recv)?[..500], [u32::MAX; 500]);
            }
            Ok(())
        })?;
    }
    Ok(())
}

/// The mixture of experts' tests show the same for kernels that carry the checks, on a GPU too.
fn a_spared_output_is_not_poisoned(target: Target) -> Outcome {
    target.new_world(RANKS as usize, LONG)?.each(|comm| {
        let ((summer, send, mut recv), mut told) = (set_up(comm)?, comm.alloc::<u32>(2)?);
        let (from, to) = (send.sym_ptr(), recv.sym_ptr());
        let buffers =
            [Output::from(&mut recv).named("recv").stored_by_peers().spared(), Output::from(&mut told).named("told")];
        let call = summer.executor.call(Step { number: comm.rank() }, buffers);
        // SAFETY: the ranks disagree, so the kernel does not pass its first barrier.
        let outcome = call.run(|launches, _| unsafe { launches.launch(&summer.kernel, summer.grid, (from, to, 500)) });
        assert_error(outcome.and(comm.synchronize()), &["disagree on the arguments"]);
        assert_eq!(read_after_failure(comm, &recv)?, [0; LEN]);
        assert_eq!(read_after_failure(comm, &told)?, [u32::MAX; 2]);
        Ok(())
    })?;
    Ok(())
}

fn misuse_is_refused_and_writes_nothing(target: Target) -> Outcome {
    target.world(RANKS as usize)?.each(|comm| {
        let (mut summer, send, mut recv) = set_up(comm)?;
        assert_error(summer.sum(&send, recv.slice_mut(1..)?), &["`send` has 3001 elements and `recv` has 3000"]);
        // SAFETY: the range is in the buffer, and the call is refused.
        let inside = unsafe { Input::from_raw(recv.address() + 4, 8) };
        assert_error(summer.sum(inside, recv.slice_mut(..8)?), &["`send` at", "`recv` at", "overlap"]);

        let stored = Input::from(&send).named("send").stored_by_peers();
        assert_error(summer.call([stored], None), &["`send` is an `Input`"]);

        let [data] = in_place(recv.slice_mut(..)?.staged());
        let call = summer.executor.call(summer.step, [Input::from(&send).named("send"), data]);
        // SAFETY: the launch is refused.
        let left_out = call.run(|launches, [send, data]| unsafe {
            let arguments = (send.place.sym_ptr(), data.place.sym_ptr(), data.len);
            launches.in_pieces([send], Pieces::default(), |launches, _| {
                launches.launch(&summer.kernel, summer.grid, arguments)
            })
        });
        assert_error(left_out, &["peers cannot reach `data`", "in_pieces"]);
        assert_error(
            summer.executor.call(summer.step, []).run(|_, []| summer.sum(&send, &mut recv)),
            &["inside another"],
        );
        summer.grid = Grid::new(4, 64);
        assert_error(summer.sum(send.slice(..)?.staged(), &mut recv), &["barriers"]);
        assert_eq!(recv.read()?, [0; LEN]);

        summer.grid = Grid::new(3, 32);
        comm.host_barrier().and(summer.sum(&send, &mut recv))?;
        assert_eq!(recv.read()?, ramp(6));
        comm.host_barrier()
    })?;
    Ok(())
}

fn one_ranks_refusal_fails_its_peers(target: Target) -> Outcome {
    target.new_world(RANKS as usize, LONG)?.each(|comm| {
        let (summer, send, mut recv) = set_up(comm)?;
        if comm.rank() == 2 {
            assert_error(summer.sum(&send, recv.slice_mut(1..)?), &["they must match"]);
        }
        assert_error(summer.sum(&send, &mut recv).and_then(|()| comm.synchronize()), &["rank 2", "refused"]);
        Ok(())
    })?;
    Ok(())
}

fn a_call_that_is_given_up_is_not_paired_with_the_next(target: Target) -> Outcome {
    for panics in [false, true] {
        target.new_world(RANKS as usize, LONG)?.each(|comm| {
            let (summer, send, mut recv) = set_up(comm)?;
            if comm.rank() == 2 {
                let call = summer.executor.call(summer.step, []);
                let give_up = || panics.then(|| call.run(|_, []| panic::resume_unwind(Box::new(()))));
                assert_eq!(panic::catch_unwind(AssertUnwindSafe(give_up)).is_err(), panics);
            }
            assert_error(summer.sum(&send, &mut recv).and_then(|()| comm.synchronize()), &["rank 2 was refused"]);
            Ok(())
        })?;
    }
    Ok(())
}

fn ranks_in_different_executors_are_told(target: Target) -> Outcome {
    target.new_world(RANKS as usize, LONG)?.each(|comm| {
        let ((first, send, mut recv), second) =
            (set_up(comm)?, Summer { step: Step { number: 2 }, ..Summer::new(comm)? });
        let outcome = if comm.rank() == 0 { &second } else { &first }.sum(&send, &mut recv);
        assert_error(outcome.and_then(|()| comm.synchronize()), &["rank 0 called Step { number: 2 }"]);
        Ok(())
    })?;
    Ok(())
}

fn calls_on_two_streams_keep_their_order(target: Target) -> Outcome {
    target.world(RANKS as usize)?.each(|comm| {
        let (summer, own) = (Summer::new(comm)?, comm.stream().unwrap());
        let (other, mut data) = (own.context().new_stream()?, own.clone_htod(&ramp(1))?);
        comm.host_barrier()?;
        for stream in [&other, &own, &other, &other, &own] {
            summer.call(in_place(&mut data), Some(Stream::Cudarc(stream)))?;
        }
        comm.host_barrier()?;
        assert_eq!(own.clone_dtoh(&data)?, ramp(RANKS.pow(5)));
        comm.host_barrier()
    })?;
    Ok(())
}

fn a_wrapped_communicator_is_left_alive(target: Target) -> Outcome {
    let owner = target.new_world(RANKS as usize, LONG)?;
    let handles = Vec::from_iter(owner.ranks().iter().filter_map(Communicator::nccl_comm));
    let sum = |comm: &Communicator| {
        let (summer, send, mut recv) = set_up(comm)?;
        summer.sum(&send, &mut recv)?;
        assert_eq!(recv.read()?, ramp(6));
        comm.host_barrier()
    };
    // SAFETY: the owner outlives the wrappers, and is idle while they are used.
    unsafe {
        assert_error(World::wrap(&handles[..2], &Options::new()), &["ranks"]);
        World::wrap(&handles, &Options::new().timeout(LONG))?.each(sum)?;
    }
    owner.each(sum)?;
    Ok(())
}
