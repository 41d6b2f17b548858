//! One rank goes wrong in a collective. Every rank must get the right error, and its window holds
//! nothing but what it held and its own poison.

use std::thread;
use std::time::{Duration, Instant};

use bytemuck::Pod;
use fastrand::Rng;
use symfuse::cudarc::driver::result;
use symfuse::{
    Algorithm, CollectiveOptions, Collectives, Communicator, Complex, Error, Max, PreMulSum, Result, Sum, SymBuffer,
    bf16, f16, group,
};

use crate::common::harness::{BOTH, ONE_GPU, Outcome, Suite, Target, assert_error, tests};
use crate::device::barrier::SHORT_TIMEOUT;

pub fn register(suite: &mut Suite) {
    for (seed, fault) in (0..).zip(FAULTS) {
        suite.add(BOTH, &format!("injection::{fault:?}"), move |target| {
            // On the CPU a world is cheap, so each fault meets each algorithm, at several sizes and places.
            (0..if target == Target::Cpu && fault != Fault::Absent { 6 } else { 1 })
                .try_for_each(|round| inject(target, fault, seed + round, &mut Rng::with_seed(100 * seed + round)))
        });
    }
    tests!(suite, BOTH, both_sides_are_shown, algorithms_are_compared_at_set_up, an_abort_ends_a_set_up_call);
    tests!(suite, BOTH, complex_and_cast_types_are_compared, ranks_may_group_their_calls_differently);
    tests!(suite, BOTH, a_receive_has_a_deadline_and_can_be_aborted);
    tests!(suite, ONE_GPU, an_abort_ends_the_wait_to_load_a_kernel);
    tests!(suite, &[Target::Cpu, Target::Multicast], the_switch_compares_calls_too);
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Absent,
    Abort,
    Operation,
    Count,
    /// The counts are so far apart that the ranks choose different protocols.
    Algorithm,
    Empty,
    Type,
    CopiedType,
    Operator,
    Scalar,
    Root,
    Offset,
    Window,
    Plain,
    Hidden,
}

pub const FAULTS: [Fault; 15] = {
    use Fault::*;
    [
        Absent, Abort, Operation, Count, Algorithm, Empty, Type, CopiedType, Operator, Scalar, Root, Offset, Window,
        Plain, Hidden,
    ]
};

const GUARD: usize = 64;
const COUNTS: [usize; 3] = [256, 40_000, 140_000];
const ALGORITHMS: [Algorithm; 6] = {
    use Algorithm::*;
    [Pull, Ring, DenseOneShot, Lsa, DenseTwoShot, TwoShot]
};
const LEN: usize = COUNTS[2] + 2 * GUARD;
/// A mismatch and an abort must not wait for this.
const LONG: Duration = Duration::from_secs(60);

struct Rank {
    on: Collectives,
    data: SymBuffer<f32>,
    other: SymBuffer<f32>,
    integers: SymBuffer<u32>,
    halves: [SymBuffer<bf16>; 4],
}

fn pattern(rank: u32) -> Vec<f32> {
    (0..LEN as u32).map(|index| (index * 8 + rank) as f32).collect()
}

impl Rank {
    fn new(comm: &Communicator, options: CollectiveOptions) -> Result<Self> {
        let (on, halves) = (Collectives::new(comm, &options)?, [(); 4].map(|()| comm.alloc(LEN)));
        let [input, residual, weight, output] = halves;
        let (data, other, integers) = (comm.alloc(LEN)?, comm.alloc(LEN)?, comm.alloc(LEN)?);
        let mut rank = Self { on, data, other, integers, halves: [input?, residual?, weight?, output?] };
        rank.data.write(&pattern(comm.rank()))?;
        Ok(rank)
    }

    /// The call that all ranks should make, or the culprit's.
    fn call(&mut self, fault: Fault, is_culprit: bool, count: usize) -> Result<()> {
        let (on, usual) = (&self.on, GUARD..GUARD + count);
        let data = &mut self.data;
        match (fault, is_culprit) {
            (Fault::Absent | Fault::Abort, true) => Ok(()),
            (Fault::Operation, true) => on.reduce_in_place(data.slice_mut(usual)?, Sum, 0),
            (Fault::Count, true) => on.all_reduce_in_place(data.slice_mut(GUARD..GUARD + count - 1)?, Sum),
            (Fault::Algorithm, true) => {
                let count = if count == COUNTS[2] { COUNTS[0] } else { COUNTS[2] };
                on.all_reduce_in_place(data.slice_mut(GUARD..GUARD + count)?, Sum)
            }
            (Fault::Empty, true) => on.all_reduce_in_place(data.slice_mut(..0)?, Sum),
            (Fault::Type, true) => on.all_reduce_in_place(self.integers.slice_mut(usual)?, Sum),
            (Fault::CopiedType, true) => on.broadcast_in_place(self.integers.slice_mut(usual)?.staged(), 0),
            (Fault::CopiedType, false) => on.broadcast_in_place(self.other.slice_mut(usual)?.staged(), 0),
            (Fault::Operator, true) => on.all_reduce_in_place(data.slice_mut(usual)?, Max),
            (Fault::Scalar, true) => on.all_reduce_in_place(data.slice_mut(usual)?, PreMulSum(1.0)),
            (Fault::Root, _) => on.broadcast_in_place(data.slice_mut(usual)?, is_culprit.into()),
            (Fault::Offset, true) => on.all_reduce_in_place(data.slice_mut(GUARD + 4..GUARD + 4 + count)?, Sum),
            (Fault::Window, true) => on.all_reduce_in_place(self.other.slice_mut(usual)?, Sum),
            (Fault::Plain, true) => on.all_reduce_in_place(self.other.slice_mut(usual)?.staged(), Sum),
            (Fault::Hidden, _) => {
                let ([input, residual, weight, output], hidden) = (&mut self.halves, if is_culprit { 16 } else { 32 });
                let (residual, output) = (residual.slice_mut(..count)?, output.slice_mut(..count)?);
                on.all_reduce_rms_norm(input.slice(..count)?, residual, weight.slice(..hidden)?, 1e-6, output)
            }
            _ => on.all_reduce_in_place(data.slice_mut(usual)?, Sum),
        }
    }
}

/// The algorithm moves on with `turn`. The number of ranks, the culprit, the size and what went before are random.
pub fn inject(target: Target, fault: Fault, turn: u64, rng: &mut Rng) -> Outcome {
    let (ranks, count, before) = (rng.u32(2..=4), COUNTS[rng.usize(..3)], rng.usize(..4));
    let (culprit, late, delay) = (rng.u32(..ranks), rng.u32(..ranks), Duration::from_millis(rng.u64(..30)));
    let timeout = if fault == Fault::Absent { 2 * SHORT_TIMEOUT } else { LONG };
    let algorithm =
        if fault == Fault::Algorithm { Algorithm::Lsa } else { ALGORITHMS[turn as usize % ALGORITHMS.len()] };
    let options =
        CollectiveOptions::new().algorithm(algorithm).block_threads(if target == Target::Cpu { 32 } else { 256 });
    let world = target.new_world(ranks as usize, timeout)?;
    let mut all = world.each(|comm| {
        let mut rank = Rank::new(comm, options)?;
        // These leave the barriers and the mailboxes at different counts, and some kernels loaded.
        COUNTS
            .iter()
            .take(before)
            .try_for_each(|&count| rank.on.all_reduce_in_place(rank.other.slice_mut(..count)?, Sum))?;
        comm.host_barrier().map(|()| rank)
    })?;

    let start = Instant::now();
    let errors = world.each_with(&mut all, |comm, rank| {
        if comm.rank() == late {
            thread::sleep(delay);
        }
        if (fault, comm.rank()) == (Fault::Abort, culprit) {
            thread::sleep(delay);
            world.abort();
        }
        let first = rank.call(fault, comm.rank() == culprit, count).and(comm.synchronize()).err();
        // It stays failed.
        let again = first.as_ref().map(|_| rank.call(Fault::Absent, false, count).and(comm.synchronize()).unwrap_err());
        assert_eq!(first.as_ref().map(Error::to_string), again.as_ref().map(Error::to_string));
        Ok(first)
    })?;
    let case = format!("{fault:?} of rank {culprit} of {ranks}, count {count}, by {algorithm:?}");
    assert!(
        start.elapsed() < if timeout == LONG { LONG / 2 } else { 4 * timeout },
        "{case} took {:?}",
        start.elapsed()
    );
    for (rank, error) in (0..).zip(&errors) {
        let is_right = match (fault, error) {
            (Fault::Absent, Some(Error::Kernel { fault, .. })) => fault.missing_rank() == Some(culprit),
            (Fault::Absent, None) => rank == culprit,
            (Fault::Abort, Some(Error::Aborted { rank: aborted, .. })) => *aborted == rank,
            (_, Some(Error::RanksDisagree(text))) => {
                let names = |rank: u32| text.contains(&format!("rank {rank} called"));
                text.contains(&format!("disagree on the {}:", difference(fault))) && names(rank) && names(culprit)
            }
            _ => false,
        };
        assert!(is_right, "{case}: rank {rank} got {error:?}");
    }
    world.each_with(&all, |comm, rank| {
        let mut values = read_after_failure(comm, &rank.data)?.into_iter().zip(pattern(comm.rank())).enumerate();
        let is_right = |(index, (now, before)): (_, (f32, _))| {
            now == before || now.to_bits() == u32::MAX && (GUARD..LEN - GUARD + 4).contains(&index)
        };
        assert!(values.all(is_right), "{case}: rank {}", comm.rank());
        Ok(())
    })?;
    Ok(())
}

fn difference(fault: Fault) -> &'static str {
    match fault {
        Fault::Operation => "operation",
        Fault::Count | Fault::Algorithm | Fault::Empty => "count",
        Fault::Type | Fault::CopiedType => "type",
        Fault::Operator | Fault::Scalar => "operator",
        Fault::Root => "root",
        Fault::Hidden => "hidden size",
        Fault::Offset | Fault::Window | Fault::Plain => "buffer",
        Fault::Absent | Fault::Abort => "nothing",
    }
}

/// `read` refuses, as the contents may be no results.
pub fn read_after_failure<T: Pod + Send + Sync>(comm: &Communicator, buffer: &SymBuffer<T>) -> Result<Vec<T>> {
    read_start_after_failure(comm, buffer, buffer.len())
}

/// The same for its first `len` elements.
pub fn read_start_after_failure<T: Pod + Send + Sync>(
    comm: &Communicator,
    buffer: &SymBuffer<T>,
    len: usize,
) -> Result<Vec<T>> {
    let mut values = vec![T::zeroed(); buffer.slice(..len)?.len()];
    // SAFETY: the buffer has that many elements, and its kernels have ended. A simulated rank's memory is the host's.
    unsafe {
        match comm.stream() {
            Some(stream) => {
                stream.context().bind_to_thread()?;
                result::memcpy_dtoh_async(&mut values, buffer.address(), stream.cu_stream())
                    .and(stream.synchronize())?;
            }
            None => values.as_mut_ptr().copy_from(buffer.address() as *const T, len),
        }
    }
    Ok(values)
}

fn both_sides_are_shown(target: Target) -> Outcome {
    let outcome = target.new_world(2, LONG)?.each(|comm| {
        let (mut data, on) = (comm.alloc::<f32>(1 << 20)?, Collectives::new(comm, &CollectiveOptions::new())?);
        let part = if comm.rank() == 0 { 4..260 } else { 0..1 << 20 };
        on.all_reduce_in_place(data.slice_mut(part)?, Sum).and(comm.synchronize())
    });
    let sides = [
        "rank 0 called all_reduce(256 f32, Sum, from byte 16 of window 0, to byte 16 of window 0, by Lsa)",
        "rank 1 called all_reduce(1048576 f32, Sum, from byte 0 of window 0, to byte 0 of window 0, by Lsa)",
    ];
    assert_error(outcome, &sides);
    Ok(())
}

fn complex_and_cast_types_are_compared(target: Target) -> Outcome {
    let outcome = target.new_world(2, LONG)?.each(|comm| {
        let (mut first, mut second) = (comm.alloc::<Complex<f16>>(8)?, comm.alloc::<Complex<bf16>>(8)?);
        let on = Collectives::new(comm, &CollectiveOptions::new())?;
        match comm.rank() {
            0 => on.all_reduce_in_place(first.slice_mut(..)?.staged(), Sum)?,
            _ => on.all_reduce_in_place(second.slice_mut(..)?.staged(), Sum)?,
        }
        comm.synchronize()
    });
    assert_error(outcome, &["disagree on the type", "(16 f16", "(16 bf16"]);

    let outcome = target.new_world(2, LONG)?.each(|comm| {
        let (send, mut first, mut second) = (comm.alloc::<f32>(16)?, comm.alloc::<f16>(8)?, comm.alloc::<bf16>(8)?);
        let on = Collectives::new(comm, &CollectiveOptions::new())?;
        match comm.rank() {
            0 => on.reduce_scatter_scaled(&send, &mut first, 1.0)?,
            _ => on.reduce_scatter_scaled(&send, &mut second, 1.0)?,
        }
        comm.synchronize()
    });
    assert_error(outcome, &["disagree on the type", "8 f32 as f16", "8 f32 as bf16"]);
    Ok(())
}

/// Rank 0 finds that its group needs a new kernel while rank 1 waits in the call before.
fn ranks_may_group_their_calls_differently(target: Target) -> Outcome {
    let results = target.new_world(2, LONG)?.each(|comm| {
        let (mut first, mut second) = (comm.alloc::<u32>(1)?, comm.alloc::<u32>(1)?);
        let on = Collectives::new(comm, &CollectiveOptions::new())?;
        on.all_reduce_in_place(&mut first, Sum)?;
        first.write(&[3]).and(second.write(&[comm.rank() + 4]))?;
        if comm.rank() == 0 {
            thread::sleep(Duration::from_millis(100));
            group(|group| {
                group.of(&on).all_reduce_in_place(&mut first, Sum)?;
                group.of(&on).all_reduce_in_place(&mut second, Max)
            })?;
        } else {
            on.all_reduce_in_place(&mut first, Sum).and(on.all_reduce_in_place(&mut second, Max))?;
        }
        Ok([first.read()?[0], second.read()?[0]])
    })?;
    assert_eq!(results, [[6, 5]; 2]);
    Ok(())
}

fn algorithms_are_compared_at_set_up(target: Target) -> Outcome {
    let with = |rank: u32| CollectiveOptions::new().algorithm([Algorithm::TwoShot, Algorithm::Nccl][rank as usize]);
    let outcome = target.world(2)?.each(|comm| Collectives::new(comm, &with(comm.rank())));
    assert_error(outcome, &["the algorithm is TwoShot on rank 0 and Nccl on rank 1"]);
    Ok(())
}

fn the_switch_compares_calls_too(target: Target) -> Outcome {
    let outcome = target.new_world(2, LONG)?.each(|comm| {
        let mut rank = Rank::new(comm, CollectiveOptions::new().algorithm(Algorithm::Multimem))?;
        rank.call(Fault::Offset, comm.rank() == 1, COUNTS[0]).and(comm.synchronize())
    });
    assert_error(outcome, &["disagree on the buffer", "by Multimem"]);
    Ok(())
}

/// What `work` gives for rank 0, which another thread aborts meanwhile.
fn aborted_meanwhile(comm: &Communicator, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let start = Instant::now();
    let outcome = thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(Duration::from_millis(100));
            comm.abort();
        });
        work()
    });
    assert!(start.elapsed() < LONG / 2);
    outcome
}

fn an_abort_ends_a_set_up_call(target: Target) -> Outcome {
    let world = target.new_world(2, LONG)?;
    let [first, second] = world.ranks() else { unreachable!() };
    assert_error(aborted_meanwhile(first, || first.host_barrier()), &["rank 0 was aborted"]);
    assert_error(second.host_barrier(), &["rank 0 did not join"]);
    Ok(())
}

/// The second call needs a new kernel, which cannot be loaded while the first waits for rank 1.
fn an_abort_ends_the_wait_to_load_a_kernel(target: Target) -> Outcome {
    let world = target.new_world(2, LONG)?;
    let mut all = world.each(|comm| Rank::new(comm, CollectiveOptions::new()))?;
    let rank = &mut all[0];
    rank.call(Fault::Operator, false, 1)?;
    assert_error(aborted_meanwhile(&world.ranks()[0], || rank.call(Fault::Operator, true, 1)), &["rank 0 was aborted"]);
    Ok(())
}

/// On a GPU it is NCCL's kernel. One of ours is queued behind it, and a new world works afterwards.
fn a_receive_has_a_deadline_and_can_be_aborted(target: Target) -> Outcome {
    for timeout in [2 * SHORT_TIMEOUT, LONG] {
        let world = target.new_world(2, timeout)?;
        let mut all = world.each(|comm| {
            let mut rank = Rank::new(comm, CollectiveOptions::new())?;
            rank.call(Fault::Absent, false, 1)?;
            // NCCL connects in the first message, for which the host waits.
            if comm.rank() == 0 { rank.on.recv(&mut rank.other, 1) } else { rank.on.send(&rank.data, 0) }?;
            comm.host_barrier().map(|()| rank)
        })?;
        let (comm, rank) = (&world.ranks()[0], &mut all[0]);
        rank.on.recv(&mut rank.other, 1)?;
        rank.call(Fault::Absent, false, 1)?;
        if timeout == LONG {
            assert_error(aborted_meanwhile(comm, || comm.synchronize()), &["rank 0 was aborted"]);
        } else {
            assert_error(comm.synchronize(), &[if target == Target::Cpu { "nothing in time" } else { "through NCCL" }]);
        }
    }
    Ok(())
}
