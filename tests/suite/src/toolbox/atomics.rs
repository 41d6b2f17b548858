//! Every atomic operation, type, order and scope, on each kind of memory.

use bytemuck::{bytes_of, pod_read_unaligned};
use fastrand::Rng;
use symfuse::{Grid, Plain, ReduceOp, Requirements, bf16, f16};
use symfuse_support::reference::{Scalar, reduce_at};
use symfuse_test_kernels::toolbox::atomics::{OPERATIONS, Operand, contend, operate};

use super::transform;
use crate::common::cases::awkward;
use crate::common::harness::{BOTH, Outcome, Suite, TOOLBOX_PTX, Target, tests};

pub fn register(suite: &mut Suite) {
    macro_rules! types {
        ($($type:ident),*) => {$(
            suite.add(BOTH, concat!("atomics::every_operation::", stringify!($type)), every_operation::<$type>);
        )*};
    }
    types!(u32, i32, u64, i64, f32, f64, f16, bf16);
    tests!(suite, BOTH, no_update_is_lost);
}

const SHARED: u32 = u32::MAX;

/// What rank 0 of two gets for `pairs`, with its elements on `holder`.
fn results<T: Operand + Plain>(target: Target, pairs: &[[T; 2]], holder: u32) -> Outcome<Vec<[T; 2]>> {
    let grid = Grid::new(pairs.len() as u32 / 64, 64).shared_bytes(64 * 8);
    let results = target.world(2)?.each(|comm| {
        let (cells, holder) = (comm.alloc(pairs.len())?, if holder == SHARED { SHARED } else { holder ^ comm.rank() });
        transform(comm, operate::<T>(), grid, pairs, |pairs| (pairs, cells.sym_ptr(), holder))
    });
    Ok(results?.swap_remove(0))
}

fn expected<T: Scalar>(operation: &str, [first, value]: [T; 2], is_shared: bool) -> T {
    let bitwise = |op: fn(u8, u8) -> u8| {
        pod_read_unaligned(&Vec::from_iter(bytes_of(&first).iter().zip(bytes_of(&value)).map(|(&a, &b)| op(a, b))))
    };
    let flushed = |number: T| match bytemuck::try_cast::<T, f32>(number) {
        Ok(float) if T::NAME == "f32" && float.is_subnormal() && !is_shared => bytemuck::cast(0f32.copysign(float)),
        _ => number,
    };
    let reduced = |op, pair: [T; 2]| reduce_at(op, &pair.map(|one| vec![one]), 0);
    match operation {
        "load" | "missed cas" => first,
        "add" => flushed(reduced(ReduceOp::Sum, [first, value].map(flushed))),
        "min" => reduced(ReduceOp::Min, [first, value]),
        "max" => reduced(ReduceOp::Max, [first, value]),
        "and" => bitwise(|a, b| a & b),
        "or" => bitwise(|a, b| a | b),
        "xor" => bitwise(|a, b| a ^ b),
        _ => value,
    }
}

fn every_operation<T: Operand + Scalar + Plain>(target: Target) -> Outcome {
    let rng = &mut Rng::with_seed(17);
    let pairs = Vec::from_iter((0..64 * 15 * T::OPERATIONS).map(|_| [awkward::<T>(rng), awkward(rng)]));
    for holder in [0, 1, SHARED] {
        let found = results(target, &pairs, holder)?;
        for ((&pair, [old, new]), operation) in
            pairs.iter().zip(found).zip(OPERATIONS[..T::OPERATIONS as usize].iter().cycle())
        {
            let right = expected(operation, pair, holder == SHARED);
            let is_right = bytes_of(&old) == bytes_of(&pair[0]) && new.matches(right);
            assert!(is_right, "{operation} of {pair:?} on {holder} gave {old:?}, and left {new:?} for {right:?}");
        }
    }
    Ok(())
}

fn no_update_is_lost(target: Target) -> Outcome {
    let counts = target.world(4)?.each(|comm| {
        let (counts, dev_comm) = (comm.alloc::<u32>(4)?, comm.device_communicator(Requirements::new(0))?);
        let function = comm.load(contend, TOOLBOX_PTX)?;
        // SAFETY: there are four counts, and the host reads them after all ranks' kernels.
        unsafe { function.launch(&dev_comm, Grid::new(3, 40).shared_bytes(4), (counts.sym_ptr(),)) }?;
        comm.host_barrier().and_then(|()| counts.read())
    })?;
    assert_eq!(counts[0], [480, 480, 480, 0]);
    Ok(())
}
