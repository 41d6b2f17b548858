//! Set-up, launches and teardown.

use std::any::Any;
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use symfuse::collectives::PTX;
use symfuse::cudarc::driver::DevicePtr;
use symfuse::{CollectiveOptions, Collectives, Grid, Options, Requirements, Sum, World};
use symfuse_test_kernels::barrier::take_turns;
use symfuse_test_kernels::lsa::{self, Aligned16};

use crate::common::checker::set_up;
use crate::common::harness::{BOTH, CPU, GPU, LSA_PTX, ONE_GPU, Outcome, Suite, Target, assert_error, tests};
use crate::device::barrier::{SHORT_TIMEOUT, Turns};

pub fn register(suite: &mut Suite) {
    tests!(
        suite,
        BOTH,
        arguments_arrive_whole,
        bad_grids_are_refused,
        set_up_faults_reach_every_rank,
        buffers_check_their_bounds,
        reused_memory_is_zero,
        any_drop_order_is_safe,
        a_drop_outlasts_a_peer_that_never_launches,
        a_drop_does_not_hold_up_a_peers_launch,
        a_slow_rank_holds_up_set_up_only,
    );
    tests!(suite, CPU, a_silent_rank_times_out, gpu_calls_say_so);
    tests!(
        suite,
        ONE_GPU,
        blocks_that_cannot_be_resident_are_refused,
        the_callers_streams_are_used,
        own_memory_can_be_registered,
    );
    tests!(suite, GPU, nccl_windows_can_be_read_on_the_device, gpu_set_up_errors_name_the_cause);
}

fn arguments_arrive_whole(target: Target) -> Outcome {
    target.world(2)?.each(|comm| {
        let (own, other) =
            (comm.device_communicator(Requirements::new(3))?, comm.device_communicator(Requirements::new(5))?);
        let (out, function) = (comm.alloc(6)?, comm.load(lsa::echo, LSA_PTX)?);
        let args = (0xab, other.handle(), Aligned16([u64::MAX - 1, 1 << 40]), 0xdead_beef, out.sym_ptr());
        // SAFETY: the kernel writes six elements.
        unsafe { function.launch(&own, Grid::new(1, 1), args) }?;
        let rank = u64::from(comm.rank());
        assert_eq!(out.read()?, [0xab, 300 + rank, 500 + rank, u64::MAX - 1, 1 << 40, 0xdead_beef]);
        Ok(())
    })?;
    Ok(())
}

fn bad_grids_are_refused(target: Target) -> Outcome {
    let ranks = target.world(2)?.each(|comm| {
        Ok((
            Turns::new(comm, Requirements::new(16))?,
            comm.load(take_turns, LSA_PTX)?,
            comm.load(lsa::copy_with_u32_count, LSA_PTX)?,
        ))
    })?;
    let (turns, function, bounded) = &ranks[0];
    // SAFETY: each launch is refused.
    let launch = |dev_comm, grid| unsafe { function.launch(dev_comm, grid, (turns.slots.sym_ptr(), 1, 1)) };
    assert_error(launch(&turns.dev_comm, Grid::new(17, 32)), &["needs 17 barriers", "has 16"]);
    assert_error(launch(&turns.dev_comm, Grid::xyz([4, 5, 1], [32, 1, 1])), &["needs 20 barriers", "has 16"]);
    assert_error(launch(&turns.dev_comm, Grid::new(1, 64).barriers(64)), &["needs 64 barriers"]);
    assert_error(launch(&turns.dev_comm, Grid::new(1, 0)), &["from 1 to 1024"]);
    assert_error(launch(&ranks[1].0.dev_comm, Grid::new(1, 32)), &["different ranks"]);
    assert_error(bounded.resident_blocks(513), &["1 to 512 threads, not 513", "max_threads"]);
    assert_eq!(turns.slots.read()?, [0; 32]);
    Ok(())
}

fn blocks_that_cannot_be_resident_are_refused(target: Target) -> Outcome {
    let world = target.world(8)?;
    let with = |blocks| {
        world.each(|comm| {
            let options =
                CollectiveOptions::new().blocks(blocks).block_threads(512).algorithm(symfuse::Algorithm::Pull);
            Collectives::new(comm, &options)?.all_reduce_in_place(&mut comm.alloc::<f32>(1)?, Sum)
        })
    };
    assert_error(with(200), &["200 blocks of 512 threads", "cannot be resident together", "used by 8"]);
    with(2)?;
    Ok(())
}

fn set_up_faults_reach_every_rank(target: Target) -> Outcome {
    let world = target.world(3)?;
    for outcome in world.each(|comm| Ok(comm.alloc::<u32>(if comm.rank() == 2 { 5 } else { 4 })))? {
        assert_error(outcome, &["16 on rank 0 and 20 on rank 2"]);
    }
    for outcome in
        world.each(|comm| Ok(if comm.rank() == 0 { comm.host_barrier() } else { comm.alloc::<u8>(1).map(drop) }))?
    {
        assert_error(outcome, &["same set-up calls in the same order"]);
    }
    assert_error(world.each(|comm| comm.alloc::<u64>(usize::MAX)), &["more than any memory holds"]);
    assert_error(world.each(|comm| comm.alloc::<u8>(1 << 50)), &["1125899906842624 bytes"]);
    assert_error(
        world.each(|comm| comm.device_communicator(Requirements::new(comm.rank()))),
        &["barriers is 0 on rank 0"],
    );
    assert_error(
        world.each(|comm| if comm.rank() == 1 { Ok(()) } else { comm.host_barrier() }),
        &["rank 1 did not join"],
    );
    // The communicator is none the worse.
    assert_eq!(world.each(|comm| comm.alloc::<u8>(0)?.read())?, vec![vec![]; 3]);
    Ok(())
}

fn a_silent_rank_times_out(target: Target) -> Outcome {
    let world = target.new_world(2, Duration::from_millis(50))?;
    assert_error(world.ranks()[0].alloc::<u8>(1), &["rank 1 did not join `alloc`", "own thread"]);
    Ok(())
}

fn gpu_calls_say_so(target: Target) -> Outcome {
    let world = target.world(1)?;
    // SAFETY: the call is refused.
    assert_error(unsafe { world.ranks()[0].register::<u8>(4096, 1) }, &["needs a GPU"]);
    assert_error(World::cpu(0, &Options::new()), &["from 1 to 128 ranks, not 0"]);
    assert_error(world.ranks()[0].capture(|| world.ranks()[0].synchronize()), &["during `capture`"]);
    Ok(())
}

fn gpu_set_up_errors_name_the_cause(target: Target) -> Outcome {
    let world = target.world(1)?;
    assert_error(World::gpu(&[99], &Options::new()), &["no GPU 99"]);
    assert_error(World::gpu(&[0; 17], &Options::new()), &["17 ranks cannot be resident together"]);
    assert_error(
        World::gpu(&[0], &Options::new().nccl_library("/nowhere/libnccl.so.2")),
        &["/nowhere", "SYMFUSE_NCCL"],
    );
    let future = Requirements::new(1).nccl_headers(symfuse::Version::new(2, 99, 0));
    assert_error(world.ranks()[0].device_communicator(future), &["needs NCCL 2.99.0"]);
    assert_error(world.ranks()[0].load(take_turns, PTX), &["no kernel `take_turns`"]);
    Ok(())
}

fn buffers_check_their_bounds(target: Target) -> Outcome {
    let mut data = target.world(1)?.ranks()[0].alloc::<u16>(10)?;
    assert_error(data.slice(4..11), &["4..11", "10 elements"]);
    assert_error(data.slice(..=usize::MAX), &["10 elements"]);
    assert_error(data.write(&[1; 9]), &["9 elements to 10"]);
    data.slice_mut(7..=8)?.write(&[5, 6])?;
    assert_eq!(data.slice(6..)?.read()?, [0, 5, 6, 0]);
    let (_, mut rest) = data.slice_mut(..)?.split_at(6)?;
    rest.slice_mut(..1)?.write(&[4])?;
    assert_error(rest.slice_mut(..5), &["0..5", "4 elements"]);
    assert_eq!(rest.as_view().slice(..2)?.read()?, [4, 5]);
    Ok(())
}

fn reused_memory_is_zero(target: Target) -> Outcome {
    target.world(2)?.each(|comm| {
        for round in 1..20 {
            let mut data = comm.alloc::<u8>(100_000 / round)?;
            assert!(data.read()?.iter().all(|&byte| byte == 0));
            data.write(&vec![0xff; data.len()])?;
        }
        Ok(())
    })?;
    Ok(())
}

/// Each rank drops everything, in an order of its own, while its kernel may still be running.
fn any_drop_order_is_safe(target: Target) -> Outcome {
    for seed in 0..if target == Target::Cpu { 20 } else { 3 } {
        let ranks = target.new_world(3, Duration::from_secs(20))?.into_ranks();
        let finish = |comm: symfuse::Communicator| {
            let (mut data, mut result) = (comm.alloc::<u32>(50_000)?, comm.alloc(50_000)?);
            let all_reduce = Collectives::new(&comm, &CollectiveOptions::new().block_threads(64))?;
            data.write(&vec![comm.rank() + 1; 50_000])?;
            all_reduce.all_reduce(&data, &mut result, Sum)?;
            let mut rng = Rng::with_seed(seed * 3 + u64::from(comm.rank()));
            let mut owners: Vec<Box<dyn Any>> = vec![Box::new(comm), Box::new(data), Box::new(all_reduce)];
            rng.shuffle(&mut owners);
            drop(owners);
            if rng.bool() { result.read().map(Some) } else { Ok(None) }
        };
        let results: Vec<_> = thread::scope(|scope| {
            let threads: Vec<_> = ranks.into_iter().map(|comm| scope.spawn(|| finish(comm))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        for result in results {
            assert!(result?.is_none_or(|sums| sums == [6; 50_000]));
        }
    }
    Ok(())
}

/// Nobody waits for rank 0's kernel before its owners go, in each of their orders.
fn a_drop_outlasts_a_peer_that_never_launches(target: Target) -> Outcome {
    let orders = [[0, 1, 2], [2, 1, 0], [1, 0, 2], [0, 2, 1], [1, 2, 0], [2, 0, 1]];
    for order in &orders[..if target == Target::Cpu { 6 } else { 2 }] {
        let world = target.new_world(2, if target == Target::Cpu { SHORT_TIMEOUT / 4 } else { SHORT_TIMEOUT })?;
        let mut all = set_up::<u32>(&world, 100)?;
        let (on, mut data, witness) = all.swap_remove(0);
        on.all_reduce_in_place(&mut data, Sum)?;
        let mut owners: [Option<Box<dyn Any>>; 3] =
            [Some(Box::new((world, all))), Some(Box::new(data)), Some(Box::new(on))];
        order.iter().for_each(|&index| owners[index] = None);
        assert_error(witness.read(), &["rank 1 did not reach"]);
    }
    Ok(())
}

/// On a shared GPU the release comes in the host barrier, and waits for the whole device.
fn a_drop_does_not_hold_up_a_peers_launch(target: Target) -> Outcome {
    target.world(2)?.each(|comm| {
        let mut spares = (0..30).map(|_| comm.alloc::<u8>(1)).collect::<Result<Vec<_>, _>>()?;
        let (mut data, all_reduce) = (comm.alloc::<u32>(1)?, Collectives::new(comm, &CollectiveOptions::new())?);
        data.write(&[1])?;
        for round in 0..30 {
            if round % 2 == comm.rank() {
                spares.truncate(spares.len() - 2);
            }
            comm.host_barrier()?;
            all_reduce.all_reduce_in_place(&mut data, Sum)?;
        }
        assert_eq!(data.read()?, [1 << 30]);
        Ok(())
    })?;
    Ok(())
}

fn a_slow_rank_holds_up_set_up_only(target: Target) -> Outcome {
    let sums = target.world(2)?.each(|comm| {
        let dawdle = || thread::sleep(Duration::from_millis(200 * u64::from(comm.rank())));
        dawdle();
        let (mut data, all_reduce) = (comm.alloc::<i32>(3)?, Collectives::new(comm, &CollectiveOptions::new())?);
        dawdle();
        data.write(&[1, 2, 3])?;
        all_reduce.all_reduce_in_place(&mut data, Sum)?;
        data.read()
    })?;
    assert_eq!(sums, [[2, 4, 6]; 2]);
    Ok(())
}

fn the_callers_streams_are_used(target: Target) -> Outcome {
    let world = target.new_world(2, Duration::from_secs(20))?;
    let context = world.ranks()[0].stream().unwrap().context().clone();
    assert_error(world.ranks()[0].set_stream(context.per_thread_stream()), &["per-thread"]);
    assert_error(world.ranks()[0].set_stream(context.default_stream()), &["share a GPU"]);
    let streams = [context.new_stream()?, context.new_stream()?];
    world.each_with(streams, |comm, stream| {
        let (turns, function) = (Turns::new(comm, Requirements::new(1))?, comm.load(take_turns, LSA_PTX)?);
        // SAFETY: all ranks launch alike, and the stream is idle before the slots are read.
        unsafe { function.launch_on(&stream, &turns.dev_comm, Grid::new(1, 32), (turns.slots.sym_ptr(), 1, 1000)) }?;
        stream.synchronize()?;
        turns.assert_reached(1000)?;

        comm.set_stream(stream.clone())?;
        let (mut data, all_reduce) = (comm.alloc::<f32>(4)?, Collectives::new(comm, &CollectiveOptions::new())?);
        stream.memcpy_htod(&[1.0, 2.0, 3.0, 4.0], &mut data.cuda_view_mut().unwrap())?;
        all_reduce.all_reduce_in_place(&mut data, Sum)?;
        assert_eq!(stream.clone_dtoh(&data.cuda_view().unwrap())?, [2.0, 4.0, 6.0, 8.0]);
        Ok(())
    })?;
    Ok(())
}

fn own_memory_can_be_registered(target: Target) -> Outcome {
    let world = target.world(2)?;
    let stream = world.ranks()[0].stream().unwrap();
    let (addresses, plain) = ([virtual_memory(&stream)?, virtual_memory(&stream)?], stream.alloc_zeros::<u32>(1024)?);
    let register = |address: &(dyn Fn(usize) -> u64 + Sync), len: usize| {
        // SAFETY: the memory is this test's alone, and is never freed.
        world.each(|comm| unsafe { comm.register::<u32>(address(comm.rank() as usize), len) })
    };
    let plain_address = plain.device_ptr(&stream).0;
    assert_error(register(&|_| plain_address, 8), &["not memory from `ncclMemAlloc`"]);
    assert_error(register(&|rank| addresses[rank] + 16, 8), &["multiple of 4096"]);
    assert_error(register(&|rank| addresses[rank] + 4096 * rank as u64, 8), &["0 on rank 0 and 4096 on rank 1"]);
    assert_error(register(&|rank| addresses[rank], 1 << 20), &["shorten it"]);

    let sums = world.each_with(register(&|rank| addresses[rank] + 8192, 1000)?, |comm, mut data| {
        data.write(&[comm.rank() + 1; 1000])?;
        Collectives::new(comm, &CollectiveOptions::new())?.all_reduce_in_place(&mut data, Sum)?;
        data.read()
    })?;
    assert_eq!(sums, [[3; 1000]; 2]);
    Ok(())
}

/// 2 MiB from CUDA's virtual memory functions, as a framework's allocator would get them.
fn virtual_memory(stream: &symfuse::cudarc::driver::CudaStream) -> Outcome<u64> {
    use symfuse::cudarc::driver::sys;
    const BYTES: usize = 2 << 20;
    stream.context().bind_to_thread()?;
    let (mut handle, mut address) = (0, 0);
    // SAFETY: both structs are valid as zeros, which also name device 0, and the range is new.
    unsafe {
        let (mut properties, mut access): (sys::CUmemAllocationProp, sys::CUmemAccessDesc) = std::mem::zeroed();
        properties.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.requestedHandleTypes = sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
        properties.location.type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
        (access.location, access.flags) =
            (properties.location, sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
        sys::cuMemCreate(&raw mut handle, BYTES, &raw const properties, 0).result()?;
        sys::cuMemAddressReserve(&raw mut address, BYTES, 0, 0, 0).result()?;
        sys::cuMemMap(address, BYTES, 0, handle, 0).result()?;
        sys::cuMemSetAccess(address, BYTES, &raw const access, 1).result()?;
    }
    Ok(address)
}

fn nccl_windows_can_be_read_on_the_device(target: Target) -> Outcome {
    target.world(3)?.each(|comm| {
        let (data, dev_comm) = (comm.alloc::<u32>(4)?, comm.device_communicator(Requirements::new(0))?);
        let function = comm.load(lsa::greet_through_nccl_window, LSA_PTX)?;
        // SAFETY: each rank writes its own element.
        unsafe { function.launch(&dev_comm, Grid::new(1, 1), (data.nccl_window().unwrap(),)) }?;
        comm.host_barrier()?;
        assert_eq!(data.read()?, [1, 2, 3, 0]);
        Ok(())
    })?;
    Ok(())
}
