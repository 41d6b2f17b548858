//! The average of finite values is finite, even where their sum is not.

use symfuse::{Algorithm, Collectives, F8E4M3, F8E5M2, ReduceOp, World, bf16, f16};
use symfuse_support::reference::Scalar;

use crate::common::checker::small;
use crate::common::harness::{BOTH, Outcome, Suite, Target, tests};
use crate::operations::all_reduce::LSA;
use crate::operations::nodes::nodes;

pub fn register(suite: &mut Suite) {
    tests!(suite, BOTH, the_largest_value_is_its_own_average, it_is_across_nodes_too, infinities_and_zeros_stay);
}

/// Element `i` of rank `r` is `columns[i][r]`, and the columns repeat.
fn averages<T: Scalar>(world: &World, target: Target, algorithm: Algorithm, columns: &[&[T]]) -> Outcome<Vec<T>> {
    let mut results = world.each(|comm| {
        let (on, mut data) = (Collectives::new(comm, &small(target, algorithm))?, comm.alloc(301)?);
        data.write(&Vec::from_iter(columns.iter().cycle().take(301).map(|column| column[comm.rank() as usize])))?;
        on.all_reduce_in_place(&mut data, ReduceOp::Average)?;
        data.read()
    })?;
    let mut first = results.swap_remove(0);
    for result in results.iter().chain([&first]) {
        assert!(result.iter().zip(first[..columns.len()].iter().cycle()).all(|(one, other)| one.matches(*other)));
    }
    first.truncate(columns.len());
    Ok(first)
}

fn check_largest<T: Scalar>(world: &World, target: Target, algorithm: Algorithm, largest: f64) -> Outcome {
    let (ranks, expected) = (world.ranks().len(), [largest, -largest].map(T::from_f64));
    let found = averages(world, target, algorithm, &[&vec![expected[0]; ranks], &vec![expected[1]; ranks]])?;
    assert!(
        found.iter().zip(expected).all(|(found, right)| found.matches(right)),
        "{found:?} of {ranks} by {algorithm:?}"
    );
    Ok(())
}

fn the_largest_value_is_its_own_average(target: Target) -> Outcome {
    for (ranks, algorithm) in [2, 4].into_iter().flat_map(|ranks| LSA.map(|algorithm| (ranks, algorithm))) {
        let world = &*target.world(ranks)?;
        check_largest::<bf16>(world, target, algorithm, bf16::MAX.into())?;
        check_largest::<f32>(world, target, algorithm, f32::MAX.into())?;
        check_largest::<f64>(world, target, algorithm, f64::MAX)?;
    }
    let world = &*target.world(3)?;
    check_largest::<bf16>(world, target, Algorithm::Lsa, bf16::MAX.into())?;
    check_largest::<f16>(world, target, Algorithm::Lsa, f16::MAX.into())?;
    check_largest::<F8E4M3>(world, target, Algorithm::Lsa, 448.0)?;
    check_largest::<F8E5M2>(world, target, Algorithm::Lsa, 57_344.0)
}

fn it_is_across_nodes_too(target: Target) -> Outcome {
    for (ranks, ranks_per_node) in [(4, 2), (2, 1)] {
        let world = &nodes(target, ranks, ranks_per_node)?;
        check_largest::<bf16>(world, target, Algorithm::Pull, bf16::MAX.into())?;
        check_largest::<f32>(world, target, Algorithm::Pull, f32::MAX.into())?;
        check_largest::<f64>(world, target, Algorithm::Pull, f64::MAX)?;
    }
    // Each node's sum is rounded, and here the last step rounds up.
    let found = averages(&nodes(target, 6, 3)?, target, Algorithm::Lsa, &[&[bf16::MAX; 6], &[bf16::INFINITY; 6]])?;
    assert!(
        found[0].is_finite() && found[0].to_f32() > 0.99 * bf16::MAX.to_f32() && found[1] == bf16::INFINITY,
        "{found:?}"
    );
    Ok(())
}

fn infinities_and_zeros_stay(target: Target) -> Outcome {
    let (big, infinite, tiny) = (f32::MAX, f32::INFINITY, f32::from_bits(3));
    let columns: [&[f32]; 5] =
        [&[big, big, -big], &[big, big, infinite], &[big, big, -infinite], &[-0.0; 3], &[tiny; 3]];
    for algorithm in LSA {
        let found = averages(&*target.world(3)?, target, algorithm, &columns)?;
        let expected = [big / 3.0, infinite, f32::NAN, -0.0, tiny];
        assert!(found.iter().zip(expected).all(|(found, right)| found.matches(right)), "{found:?}");
    }
    Ok(())
}
