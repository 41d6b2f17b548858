//! The primitives through the switch: emulated on both back ends, and real where there is one.

use fastrand::Rng;
use symfuse::{
    Algorithm, CollectiveOptions, Collectives, Element, F8E4M3, F8E5M2, Grid, ReduceOp, Requirements, bf16, f16,
};
use symfuse_support::reference::{Scalar, reduce_at};
use symfuse_test_kernels::multimem;

use crate::common::arena::{Arena, put};
use crate::common::cases::{Case, Holder, ListedKernel, Place, Tested, awkward, for_all_types};
use crate::common::harness::{CPU, ONE_GPU, Outcome, Stop, Suite, Target, WITH_SWITCH, assert_error, tests};

pub fn register(suite: &mut Suite) {
    for_all_types!(suite, WITH_SWITCH, "multimem::stores", stores);
    macro_rules! summable {
        ($($type:ty = $kernel:ident),*) => {$(
            let name = format!("multimem::sums::{}", <$type>::NAME);
            suite.add(WITH_SWITCH, &name, |target| sums::<$type>(target, multimem::$kernel));
        )*};
    }
    summable!(
        f32 = from_switch_f32,
        f64 = from_switch_f64,
        f16 = from_switch_f16,
        bf16 = from_switch_bf16,
        F8E4M3 = from_switch_e4m3,
        F8E5M2 = from_switch_e5m2,
        i32 = from_switch_i32,
        u32 = from_switch_u32,
        i64 = from_switch_i64,
        u64 = from_switch_u64
    );
    tests!(suite, WITH_SWITCH, the_switch_adds_in_the_wide_type, the_all_reduce_body_is_right);
    tests!(suite, &[Target::Cpu, Target::Multicast], the_host_gives_multicast_pointers);
    tests!(suite, CPU, what_the_switch_cannot_do_is_refused);
    tests!(suite, ONE_GPU, asking_without_multicast_is_an_error);
}

pub fn arena(target: Target, ranks: usize, kernel: ListedKernel) -> Outcome<Arena> {
    Arena::new(target.world(ranks)?, kernel, target.multimem_ptx(), target.has_switch())
}

/// Turns the destinations into multicast ones. They are raw at times, where whole words allow it.
fn multicast_destinations<T>(case: &mut Case, rng: &mut Rng) {
    let whole_words = case.destinations.iter().all(|place| (place.1 | (case.count * size_of::<T>())).is_multiple_of(4));
    for place in &mut case.destinations {
        place.0 = if whole_words && rng.bool() { Holder::RawMulticast } else { Holder::Multicast };
    }
}

fn stores<T: Tested>(target: Target) -> Outcome {
    let (mut arena, rng) = (arena(target, 3, T::TO_SWITCH)?, &mut Rng::with_seed(20));
    (0..120).try_for_each(|round| {
        let mut case = Case::random::<T>(rng, 3, round % 3 + 1, round / 3 % 3 + 1);
        multicast_destinations::<T>(&mut case, rng);
        arena.check(&case, ReduceOp::Sum, rng, awkward::<T>)
    })
}

fn sums<T: Scalar>(target: Target, kernel: ListedKernel) -> Outcome {
    if target == Target::Multicast && size_of::<T>() == 1 {
        target.world(3)?;
        if symfuse::gpus()?[0].compute_capability.0 != 10 {
            return Err(Stop::Skipped("the switch adds fp8 only on sm_100f".to_owned()));
        }
    }
    let (mut arena, rng) = (arena(target, 3, kernel)?, &mut Rng::with_seed(21));
    (0..160).try_for_each(|round| {
        let mut case =
            Case { variant: round as u64 % 2, ..Case::random::<T>(rng, 3, round / 2 % 3 + 1, round / 6 % 3 + 1) };
        case.sources
            .iter_mut()
            .for_each(|place| place.0 = if rng.bool() { Holder::Multicast } else { Holder::RawMulticast });
        if case.variant == 1 {
            multicast_destinations::<T>(&mut case, rng);
        }
        arena.check(&case, ReduceOp::Sum, rng, T::random_exact)
    })
}

/// In bf16 the two ones would be lost unless they were added to each other first.
fn the_switch_adds_in_the_wide_type(target: Target) -> Outcome {
    let (mut arena, rng) = (arena(target, 3, multimem::from_switch_bf16)?, &mut Rng::with_seed(22));
    let case = Case::new(vec![Place(Holder::Multicast, 66)], vec![Place(Holder::Rank(0), 1026)], 100);
    (0..3).try_for_each(|large| {
        let mut memory = arena.fill(&case, rng, |_| bf16::ZERO);
        (0..3).for_each(|rank| {
            put(&mut memory[rank], 66, &[bf16::from_f32(if rank == large { 256.0 } else { 1.0 }); 100])
        });
        arena.check_model(&case, &memory, |_, _| bf16::from_f32(258.0))
    })
}

fn the_all_reduce_body_is_right(target: Target) -> Outcome {
    let world = target.world(4)?;
    let input =
        |rank: usize| (0..5003).map(|index| bf16::from_f32(((index * 7 + rank * 3) % 17) as f32)).collect::<Vec<_>>();
    let inputs: Vec<_> = (0..world.ranks().len()).map(input).collect();
    world.each(|comm| {
        let mut data = comm.alloc(5003)?;
        let dev_comm = comm.device_communicator(Requirements::new(3).multimem(target.has_switch()))?;
        let function = comm.load(multimem::all_reduce_in_place, target.multimem_ptx())?;
        for (start, count) in [(0, 0), (1, 1), (0, 4096), (1, 5001), (3, 777)] {
            let mut expected = inputs[comm.rank() as usize].clone();
            data.write(&expected)?;
            comm.host_barrier()?;
            // SAFETY: all ranks launch alike, on a range inside the buffer.
            unsafe { function.launch(&dev_comm, Grid::new(3, 96), (data.sym_ptr().add(start as u64), count as u64)) }?;
            (start..start + count).for_each(|index| expected[index] = reduce_at(ReduceOp::Sum, &inputs, index));
            comm.host_barrier()?;
            assert_eq!(data.read()?, expected);
        }
        Ok(())
    })?;
    Ok(())
}

fn the_host_gives_multicast_pointers(target: Target) -> Outcome {
    target.world(2)?.each(|comm| {
        assert!(comm.properties().multimem);
        let (data, plain) = (comm.alloc::<u32>(8)?, comm.device_communicator(Requirements::new(1))?);
        assert_error(data.multicast_ptr(&plain), &["multimem(true)"]);
        let pointer = data.multicast_ptr(&comm.device_communicator(Requirements::new(1).multimem(true))?)?;
        assert!(pointer.address() != 0 && pointer.address() != data.sym_ptr().local() as u64);
        assert_eq!(pointer.add(3).address(), pointer.address() + 12);
        Ok(())
    })?;
    Ok(())
}

fn what_the_switch_cannot_do_is_refused(target: Target) -> Outcome {
    let (world, options) = (target.world(2)?, CollectiveOptions::new().algorithm(Algorithm::Multimem));
    world.each(|comm| {
        let (on, mut bytes, mut floats) =
            (Collectives::new(comm, &options)?, comm.alloc::<i8>(2)?, comm.alloc::<f32>(2)?);
        assert_error(on.all_reduce_in_place(&mut bytes, ReduceOp::Sum), &["cannot add i8"]);
        assert_error(on.all_reduce_in_place(&mut floats, ReduceOp::Max), &["only sums"]);
        assert_error(on.all_gather_in_place(&mut floats), &["does no AllGather"]);
        Ok(())
    })?;
    Ok(())
}

/// Ranks that share a GPU never have multicast.
fn asking_without_multicast_is_an_error(target: Target) -> Outcome {
    let (world, options) = (target.world(2)?, CollectiveOptions::new().algorithm(Algorithm::Multimem));
    assert!(!world.ranks()[0].properties().multimem);
    assert_error(world.each(|comm| comm.device_communicator(Requirements::new(1).multimem(true))), &["no multicast"]);
    assert_error(world.each(|comm| Collectives::new(comm, &options)), &["no multicast"]);
    Ok(())
}
