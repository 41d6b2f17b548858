//! Communicators that span nodes, which here are runs of ranks on one machine.

use std::time::Duration;

use symfuse::{Algorithm, Collective, CollectiveOptions, Collectives, Options, ReduceOp, Sum, World, group};
use symfuse_support::operation::{Combine, Kind, Operation};
use symfuse_support::reference::Scalar;

use crate::common::checker::{Checker, PLAIN_OPERATORS, kinds, set_up, small};
use crate::common::harness::{BOTH, CPU, Outcome, Suite, Target, assert_error, tests};

pub fn register(suite: &mut Suite) {
    tests!(suite, BOTH, two_nodes_of_two, three_nodes_of_one);
    tests!(suite, CPU, other_shapes_work, kernels_carry_only_their_nodes_part, what_cannot_span_nodes_is_named);
}

pub fn nodes(target: Target, ranks: usize, ranks_per_node: u32) -> Outcome<World> {
    target.world_with(
        ranks,
        &Options::new()
            .timeout(Duration::from_secs(if target == Target::Cpu { 60 } else { 10 }))
            .ranks_per_node(ranks_per_node),
    )
}

/// Every operation and form, and then the operators that need care across nodes.
pub fn check_everything(target: Target, world: &World) -> Outcome {
    world.each(|comm| {
        let of = |kind, combine| Operation { kind, combine, root: comm.size() - 1 };
        let mut checker = Checker::new(comm, small(target, Algorithm::Lsa), 3001, i32::random)?;
        for (kind, count) in kinds().flat_map(|kind| [0, 1, 3001].map(|count| (kind, count))) {
            checker.check_all_forms(of(kind, Combine::Op(ReduceOp::Sum)), count)?;
        }
        let mut floats = Checker::new(comm, small(target, Algorithm::Lsa), 301, f32::random_exact)?;
        for kind in kinds().filter(|kind| kind.reduces()) {
            let delicate = [Combine::Op(ReduceOp::Average), Combine::PreMulSum];
            for combine in PLAIN_OPERATORS.into_iter().chain(delicate) {
                checker.check(of(kind, combine), 301, false, [false; 2])?;
            }
            // NCCL's own average multiplies by a rounded reciprocal.
            let is_nccls = kind == Kind::Reduce || comm.properties().lsa_size == 1;
            if !is_nccls || comm.size().is_power_of_two() {
                delicate.into_iter().try_for_each(|combine| floats.check(of(kind, combine), 301, true, [false; 2]))?;
            }
        }
        Ok(())
    })?;
    Ok(())
}

fn two_nodes_of_two(target: Target) -> Outcome {
    let world = nodes(target, 4, 2)?;
    let places: Vec<_> =
        world.ranks().iter().map(|comm| (comm.properties().lsa_rank, comm.properties().lsa_size)).collect();
    assert_eq!(places, [(0, 2), (1, 2), (0, 2), (1, 2)]);
    check_everything(target, &world)?;

    let mut ranks = set_up::<u64>(&world, 100_000)?;
    let ours = kinds().filter_map(Kind::collective).filter(|&collective| ranks[0].0.plan(collective, 8).is_some());
    assert!(ours.eq([Collective::AllReduce, Collective::AllGather, Collective::ReduceScatter]));
    (1..).zip(&mut ranks).try_for_each(|(value, (_, data, _))| data.write(&vec![value; 100_000]))?;
    group(|group| ranks.iter_mut().try_for_each(|(on, data, _)| group.of(on).all_reduce_in_place(data, Sum)))?;
    world.each_with(&mut ranks, |comm, (on, data, _)| {
        let mut graph = comm.capture(|| on.all_reduce_in_place(&mut *data, Sum))?;
        // SAFETY: the buffer and the collectives are alive, and all ranks replay.
        (0..2).try_for_each(|_| unsafe { graph.launch() })?;
        assert!(data.read()? == vec![160; 100_000]);
        comm.host_barrier()
    })?;
    Ok(())
}

fn three_nodes_of_one(target: Target) -> Outcome {
    let world = nodes(target, 3, 1)?;
    let (on, ..) = &set_up::<u8>(&world, 1)?[0];
    assert_eq!((on.algorithm(), on.plan(Collective::AllReduce, 8)), (Algorithm::Nccl, None));
    check_everything(target, &world)
}

fn other_shapes_work(target: Target) -> Outcome {
    [3, 2].into_iter().try_for_each(|size| check_everything(target, &nodes(target, 6, size)?))
}

/// What each rank of two nodes of four loads and stores within its node, in blocks.
fn kernels_carry_only_their_nodes_part(target: Target) -> Outcome {
    const COUNT: usize = 1 << 13;
    for (kind, formula) in
        [(Kind::AllReduce, [0.75, 0.75]), (Kind::ReduceScatter, [6.0, 0.0]), (Kind::AllGather, [0.0, 6.0])]
    {
        nodes(target, 8, 4)?.each(|comm| {
            let operation = Operation { kind, combine: Combine::Op(ReduceOp::Sum), root: 0 };
            let options = CollectiveOptions::new().block_threads(32);
            Checker::new(comm, options, COUNT, u64::random)?.check(operation, COUNT, true, [false; 2])?;
            let traffic = comm.remote_traffic().unwrap();
            let blocks = [traffic.loaded, traffic.stored].map(|bytes| bytes as f64 / (8 * COUNT) as f64);
            assert!(
                blocks.iter().zip(formula).all(|(found, right)| (found - right).abs() < 0.05),
                "{kind:?}: {blocks:?}"
            );
            Ok(())
        })?;
    }
    Ok(())
}

fn what_cannot_span_nodes_is_named(target: Target) -> Outcome {
    for size in [0, 3] {
        assert_error(
            World::cpu(4, &Options::new().ranks_per_node(size)),
            &["`ranks_per_node` is", "divide the 4 ranks"],
        );
    }
    let world = nodes(target, 4, 2)?;
    let pushing = CollectiveOptions::new().algorithm(Algorithm::OneShot);
    assert_error(world.each(|comm| Collectives::new(comm, &pushing)), &["OneShot works within one node only"]);
    let (on, mut data, _) = set_up::<i16>(&world, 1)?.remove(0);
    assert_error(on.all_reduce_in_place(&mut data, Sum), &["NCCL cannot reduce i16", "within one node"]);
    Ok(())
}
