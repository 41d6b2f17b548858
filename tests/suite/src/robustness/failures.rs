//! What a failed call leaves behind, and how its peers hear of it.

use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use symfuse::{
    Algorithm, Collective, CollectiveOptions, Collectives, Communicator, Error, F8E4M3, Max, Normed, Options, Result,
    RmsNorm, Sum, SymBuffer, World, bf16,
};

use crate::common::checker::{set_up, small};
use crate::common::harness::{BOTH, CPU, GPU, Outcome, Suite, Target, assert_error, tests};
use crate::device::barrier::SHORT_TIMEOUT;
use crate::robustness::injection::read_after_failure;
use crate::robustness::refusals::for_each_route;

pub fn register(suite: &mut Suite) {
    tests!(suite, BOTH, ranks_that_disagree_are_told_and_poisoned, every_replay_poisons_what_it_would_write);
    tests!(suite, BOTH, a_norm_poisons_all_its_outputs, a_late_peer_writes_to_no_rank_that_has_left);
    tests!(suite, BOTH, a_norm_with_options_poisons_its_outputs_alone);
    tests!(suite, BOTH, a_rank_whose_work_fails_ends_its_peers_waits, a_rank_that_comes_late_to_nccl_fails);
    tests!(suite, GPU, nccls_kernels_end_with_no_further_call, the_wait_to_connect_ends);
    tests!(suite, GPU, a_receive_fails_if_its_sender_has_given_up);
    tests!(suite, CPU, the_most_ranks_have_their_stacks, the_queue_is_bounded, nor_does_a_peer_that_has_waited_longer);
}

const LONG: Duration = Duration::from_secs(3600);
const POISON: u32 = u32::MAX;

fn filled(comm: &Communicator, len: usize) -> Result<SymBuffer<u32>> {
    let mut buffer = comm.alloc(len)?;
    buffer.write(&vec![7; len]).map(|()| buffer)
}

fn ranks_that_disagree_are_told_and_poisoned(target: Target) -> Outcome {
    for_each_route(target, |world, options| {
        world.each(|comm| {
            let (on, send, mut recv) = (Collectives::new(comm, &options)?, comm.alloc(300)?, comm.alloc::<f32>(302)?);
            on.all_reduce(&send, recv.slice_mut(1..301)?, Sum).and(comm.host_barrier())?;
            recv.write(&[f32::from_bits(7); 302])?;
            // Across nodes, each node agrees within itself.
            let count = if comm.rank() < comm.size() / 2 { 299 } else { 300 };
            let outcome = on.all_reduce(send.slice(..count)?, recv.slice_mut(1..=count)?, Sum).and(comm.synchronize());
            assert_error(outcome, &["disagree on the count", "all_reduce(299 f32", "all_reduce(300 f32"]);
            let expected = (0..302).map(|index| if (1..=count).contains(&index) { POISON } else { 7 });
            assert!(
                read_after_failure(comm, &recv)?.into_iter().map(f32::to_bits).eq(expected),
                "rank {}",
                comm.rank()
            );
            Ok(())
        })?;
        Ok(())
    })
}

/// Rank 1 of two skips the replays of `calls`, each of which is queued before the first has failed.
fn replay_alone<S: Send>(
    target: Target,
    options: CollectiveOptions,
    new: impl Fn(&Communicator) -> Result<S> + Sync,
    calls: impl Fn(&Collectives, &mut S) -> Result<()> + Sync,
) -> Outcome<(World, S)> {
    let world = target.new_world(2, LONG)?;
    let mut ranks = world.each(|comm| {
        let (on, mut state) = (Collectives::new(comm, &options)?, new(comm)?);
        Ok((comm.capture(|| calls(&on, &mut state))?, on, state))
    })?;
    // SAFETY: all that it uses is alive.
    unsafe { ranks[0].0.launch() }?;
    world.ranks()[0].abort();
    assert_error(world.ranks()[0].synchronize(), &["aborted"]);
    Ok((world, ranks.swap_remove(0).2))
}

fn every_replay_poisons_what_it_would_write(target: Target) -> Outcome {
    // A ring takes it in several turns.
    const BLOCK: usize = 1500;
    for algorithm in [Algorithm::OneShot, Algorithm::Pull, Algorithm::Ring] {
        let new = |comm: &Communicator| (0..7).map(|_| filled(comm, 2 * BLOCK)).collect::<Result<Vec<_>>>();
        let (world, buffers) = replay_alone(target, small(target, algorithm), new, |on, buffers| {
            let [send, summed, staged, gathered, scattered, kept, rooted] = &mut buffers[..] else { unreachable!() };
            on.all_reduce_in_place(summed, Max)?;
            on.all_reduce(send.slice(..)?.staged(), staged.slice_mut(..)?.staged(), Max)?;
            on.all_gather_in_place(gathered.slice_mut(..)?.staged())?;
            on.reduce_scatter_in_place(scattered, Max)?;
            on.broadcast_in_place(kept.slice_mut(..)?.staged(), 0)?;
            on.reduce(&*send, Some(rooted.into()), Max, 0)
        })?;
        // The root's data is right as it stands, and so is a rank's own block of a gather.
        let blocks = [[7; 2], [POISON; 2], [POISON; 2], [7, POISON], [POISON, 7], [7; 2], [POISON; 2]];
        for (index, (buffer, blocks)) in buffers.iter().zip(blocks).enumerate() {
            let expected = blocks.map(|value| [value; BLOCK]).concat();
            assert!(read_after_failure(&world.ranks()[0], buffer)? == expected, "buffer {index} of {algorithm:?}");
        }
    }
    Ok(())
}

fn a_norm_poisons_all_its_outputs(target: Target) -> Outcome {
    const HIDDEN: usize = 520;
    use Algorithm::*;
    for (algorithm, tokens) in [(OneShot, 1), (TwoShot, 40), (DenseTwoShot, 5), (Pull, 3), (Ring, 9)] {
        let new = |comm: &Communicator| {
            let rows = || comm.alloc::<bf16>(tokens * HIDDEN);
            Ok((rows()?, rows()?, comm.alloc::<F8E4M3>(tokens * HIDDEN)?, comm.alloc::<f32>(tokens)?))
        };
        let options = CollectiveOptions::new().algorithm(algorithm);
        let (world, (_, residual, output, scales)) =
            replay_alone(target, options, new, |on, (input, residual, output, scales)| {
                on.all_reduce_rms_norm(
                    &*input,
                    residual,
                    input.slice(..HIDDEN)?,
                    1e-6,
                    Normed::fp8_per_token(output, scales),
                )
            })?;
        let comm = &world.ranks()[0];
        assert!(read_after_failure(comm, &residual)?.iter().all(|value| value.is_nan()), "{algorithm:?}");
        assert!(read_after_failure(comm, &output)?.iter().all(|value| value.to_bits() == 0xff), "{algorithm:?}");
        assert!(read_after_failure(comm, &scales)?.iter().all(|value| value.is_nan()), "{algorithm:?}");
    }
    Ok(())
}

/// With no residual: in place, with a scale for each group, and with a scale that is only read.
fn a_norm_with_options_poisons_its_outputs_alone(target: Target) -> Outcome {
    const LEN: usize = 3 * 520;
    let new = |comm: &Communicator| {
        let mut scales = comm.alloc::<f32>(17)?;
        scales.write(&[1.0; 17])?;
        Ok((comm.alloc::<bf16>(LEN)?, comm.alloc::<f32>(520)?, comm.alloc::<F8E4M3>(2 * LEN)?, scales))
    };
    let options = CollectiveOptions::new().algorithm(Algorithm::Pull);
    let (world, (input, _, fp8, scales)) = replay_alone(target, options, new, |on, (input, weight, fp8, scales)| {
        let to = Normed::fp8_per_group(fp8.slice_mut(..LEN)?, scales.slice_mut(..15)?);
        on.all_reduce_rms_norm_with(RmsNorm::new(&*input, &*weight, 1.0, to))?;
        let to = Normed::fp8_with_device_scale(fp8.slice_mut(LEN..)?, scales.slice(16..)?);
        on.all_reduce_rms_norm_with(RmsNorm::new(&*input, &*weight, 1.0, to))?;
        on.all_reduce_rms_norm_with(RmsNorm::in_place(input, &*weight, 1.0))
    })?;
    let comm = &world.ranks()[0];
    assert!(read_after_failure(comm, &input)?.iter().all(|value| value.is_nan()));
    assert!(read_after_failure(comm, &fp8)?.iter().all(|value| value.to_bits() == 0xff));
    let scales = read_after_failure(comm, &scales)?;
    assert!(scales[..15].iter().all(|scale| scale.is_nan()) && scales[15..] == [1.0; 2], "{scales:?}");
    Ok(())
}

/// Rank 0's greeting is still there when rank 1 comes, and the program may have reused its buffer.
fn a_late_peer_writes_to_no_rank_that_has_left(target: Target) -> Outcome {
    let world = target.new_world(2, 2 * SHORT_TIMEOUT)?;
    let mut ranks = world.each(|comm| {
        let (on, mut data) = (Collectives::new(comm, &small(target, Algorithm::Pull))?, filled(comm, 5000)?);
        on.all_reduce_in_place(&mut data, Sum).map(|()| (on, data))
    })?;
    for ((on, data), (comm, cause)) in ranks.iter_mut().zip(world.ranks().iter().zip(["did not reach", "has failed"])) {
        assert_error(on.all_reduce_in_place(data, Sum).and(comm.synchronize()), &[cause]);
    }
    assert!(read_after_failure(&world.ranks()[0], &ranks[0].1)? == [POISON; 5000]);
    Ok(())
}

/// Rank 1 hears from rank 0 in good time, and from rank 2 only once rank 0 has given up. `call` has waited when it returns.
pub fn in_a_straggling_order(comm: &Communicator, first_has_left: &Barrier, call: impl FnOnce() -> Result<()>) {
    match comm.rank() {
        1 => thread::sleep(SHORT_TIMEOUT * 3 / 4),
        2 => drop(first_has_left.wait()),
        _ => {}
    }
    let outcome = call();
    (comm.rank() == 0).then(|| first_has_left.wait());
    assert_error(outcome, &[if comm.rank() == 0 { "rank 2 did not reach" } else { "has failed" }]);
}

fn nor_does_a_peer_that_has_waited_longer(target: Target) -> Outcome {
    let (world, first_has_left) = (target.new_world(3, SHORT_TIMEOUT)?, Barrier::new(2));
    let data = world.each(|comm| {
        let (on, mut data) = (Collectives::new(comm, &small(target, Algorithm::Pull))?, filled(comm, 5000)?);
        on.all_reduce_in_place(&mut data, Sum).and(comm.host_barrier())?;
        let send = filled(comm, 5000)?;
        in_a_straggling_order(comm, &first_has_left, || on.all_reduce(&send, &mut data, Sum).and(comm.synchronize()));
        Ok((data, send, on))
    })?;
    assert!(read_after_failure(&world.ranks()[0], &data[0].0)? == [POISON; 5000]);
    Ok(())
}

fn a_rank_whose_work_fails_ends_its_peers_waits(target: Target) -> Outcome {
    for_each_route(target, |world, options| {
        let mut ranks = world.each(|comm| Ok((Collectives::new(comm, &options)?, comm.alloc::<f32>(8)?)))?;
        let outcome = world.each_with(&mut ranks, |comm, (on, data)| {
            on.all_reduce_in_place(&mut *data, Sum)?;
            if comm.rank() == 1 {
                return Err(Error::InvalidArgument("its own trouble".to_owned()));
            }
            assert_error(on.all_reduce_in_place(data, Sum).and(comm.synchronize()), &["has failed"]);
            Ok(())
        });
        assert_error(outcome, &["its own trouble"]);
        Ok(())
    })
}

/// An aborted kernel of NCCL's sends what it holds, and the late rank's would take that for its part.
fn a_rank_that_comes_late_to_nccl_fails(target: Target) -> Outcome {
    let world = target.new_world(2, 3 * SHORT_TIMEOUT)?;
    let mut ranks = world.each(|comm| {
        let (on, mut data) = (Collectives::new(comm, &small(target, Algorithm::Nccl))?, filled(comm, 64)?);
        on.all_reduce_in_place(&mut data, Sum).and(comm.host_barrier()).map(|()| (on, data))
    })?;
    for ((on, data), comm) in ranks.iter_mut().zip(world.ranks()) {
        on.all_reduce_in_place(&mut *data, Sum)?;
        if comm.rank() == 0 {
            comm.abort();
        }
        comm.synchronize().unwrap_err();
        assert_eq!(read_after_failure(comm, data)?, [POISON; 64]);
    }
    Ok(())
}

/// The message is longer than NCCL's buffers, which the aborted send overwrites.
fn a_receive_fails_if_its_sender_has_given_up(target: Target) -> Outcome {
    let world = target.new_world(2, 3 * SHORT_TIMEOUT)?;
    let call = |comm: &Communicator, (on, data): &mut (Collectives, SymBuffer<u32>)| match comm.rank() {
        0 => on.send(&*data, 1),
        _ => on.recv(data, 0),
    };
    let mut ranks =
        world.each(|comm| Ok((Collectives::new(comm, &CollectiveOptions::new())?, filled(comm, 1 << 24)?)))?;
    world.each_with(&mut ranks, |comm, rank| call(comm, rank).and(comm.host_barrier()))?;
    let [sender, receiver] = world.ranks() else { unreachable!() };
    call(sender, &mut ranks[0])?;
    sender.abort();
    sender.synchronize().unwrap_err();
    call(receiver, &mut ranks[1]).and(receiver.synchronize()).unwrap_err();
    assert!(read_after_failure(receiver, &ranks[1].1)?.iter().all(|&value| value == POISON));
    Ok(())
}

/// The second node never calls, and the program waits on the stream itself.
fn nccls_kernels_end_with_no_further_call(target: Target) -> Outcome {
    for (timeout, collective) in [(LONG, Collective::AllReduce), (4 * SHORT_TIMEOUT, Collective::Broadcast)] {
        let world = target.world_with(4, &Options::new().timeout(timeout).ranks_per_node(2))?;
        let call = |(on, data, _): &mut (Collectives, SymBuffer<u32>, _)| match collective {
            Collective::AllReduce => on.all_reduce_in_place(data, Sum),
            _ => on.broadcast_in_place(data, 3),
        };
        let mut ranks = set_up::<u32>(&world, 1000)?;
        world.each_with(&mut ranks, |comm, rank| call(rank).and(comm.host_barrier()))?;
        ranks[..2].iter_mut().try_for_each(call)?;
        let first_node = &world.ranks()[..2];
        first_node.iter().filter(|_| timeout == LONG).for_each(Communicator::abort);
        for (comm, (_, data, _)) in first_node.iter().zip(&ranks) {
            comm.stream().unwrap().synchronize()?;
            assert_eq!(read_after_failure(comm, data)?, [POISON; 1000]);
        }
        assert_error(first_node[0].synchronize(), &[if timeout == LONG { "was aborted" } else { "through NCCL" }]);
    }
    Ok(())
}

/// NCCL connects two ranks in their first message, and waits for that on the host.
fn the_wait_to_connect_ends(target: Target) -> Outcome {
    let world = target.new_world(2, 2 * SHORT_TIMEOUT)?;
    let (on, data, _) = &mut set_up::<u32>(&world, 1)?[0];
    assert_error(on.recv(data, 1), &["not all ranks joined `a call through NCCL`"]);
    Ok(())
}

fn the_most_ranks_have_their_stacks(target: Target) -> Outcome {
    let sums = target.new_world(128, Duration::from_secs(600))?.each(|comm| {
        let options = CollectiveOptions::new().algorithm(Algorithm::Pull).blocks(1).block_threads(512);
        let (on, mut data) = (Collectives::new(comm, &options)?, filled(comm, 1)?);
        on.all_reduce_in_place(&mut data, Sum)?;
        data.read()
    })?;
    assert_eq!(sums, [[7 * 128]; 128]);
    Ok(())
}

/// Rank 1 never calls, so nothing leaves the queue until the abort.
fn the_queue_is_bounded(target: Target) -> Outcome {
    let world = target.new_world(2, LONG)?;
    let mut ranks =
        world.each(|comm| Ok((Collectives::new(comm, &small(target, Algorithm::Lsa))?, filled(comm, 1)?)))?;
    let (on, data) = &mut ranks[0];
    let enqueued = thread::scope(|scope| {
        let caller =
            scope.spawn(|| (0..50_000).take_while(|_| on.all_reduce_in_place(&mut *data, Sum).is_ok()).count());
        thread::sleep(Duration::from_secs(1));
        world.abort();
        caller.join().unwrap()
    });
    assert!(enqueued < 5000, "{enqueued}");
    Ok(())
}
