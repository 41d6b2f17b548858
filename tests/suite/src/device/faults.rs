//! A kernel that breaks the contract is reported with its cause, and writes nothing.

use std::time::Duration;

use symfuse::kernels::{Kernel, SymPtr};
use symfuse::{Args, Error, FaultKind, Grid, Ptx, Requirements};
use symfuse_test_kernels::misuse::{LEN, MISUSES, copy_raw, divide, fail_between_barriers, misuse, sync_alone};

use crate::common::harness::{
    BOTH, CHECKED_PTX, CPU, EMULATED_PTX, EXPERIMENTAL_PTX, GPU, Outcome, Suite, Target, assert_error, tests,
};

pub fn register(suite: &mut Suite) {
    for (variant, (name, kind)) in (0..).zip(MISUSES) {
        suite.add(BOTH, &format!("faults::{name}"), move |target| expect_fault(target, CHECKED_PTX, variant, kind));
    }
    tests!(suite, BOTH, a_panic_is_reported, peers_hear_of_unfinished_work, a_right_call_passes_the_checks);
    tests!(suite, CPU, a_stray_pointer_is_caught, a_lone_group_sync_is_caught);
    tests!(suite, GPU, a_raw_multicast_edge_is_reported_without_checks, the_experimental_feature_stores_raw_edges);
}

const RAW_MULTICAST_EDGE: u32 = MISUSES.len() as u32 - 1;

fn counting() -> Vec<u16> {
    (1..=LEN as u16).collect()
}

/// Rank 0 of two launches. Returns its outcome, and rank 1's data, which it may have written.
fn attempt<A: Args>(
    target: Target,
    (kernel, ptx): (Kernel<A>, Ptx),
    threads: u32,
    args: impl Fn(SymPtr<u16>) -> A,
) -> Outcome<(symfuse::Result<()>, Vec<u16>)> {
    let world = target.new_world(2, Duration::from_secs(20))?;
    let ranks = world.each(|comm| {
        let mut data = comm.alloc(LEN as usize)?;
        data.write(&counting())?;
        Ok((
            data,
            comm.device_communicator(Requirements::new(1).multimem(target.has_switch()))?,
            comm.load(kernel, ptx)?,
        ))
    })?;
    let (data, dev_comm, function) = &ranks[0];
    // SAFETY: the checks, which are under test, stop each misuse before it touches memory.
    unsafe { function.launch(dev_comm, Grid::new(1, threads), args(data.sym_ptr())) }?;
    Ok((world.ranks()[0].synchronize(), ranks[1].0.read()?))
}

fn expect_fault(target: Target, ptx: Ptx, variant: u32, kind: FaultKind) -> Outcome {
    let (outcome, peer_data) = attempt(target, (misuse, ptx), 32, |data| (data, variant))?;
    assert!(matches!(&outcome, Err(Error::Kernel { rank: 0, fault, .. }) if fault.kind() == kind), "{outcome:?}");
    assert_eq!(peer_data, counting());
    Ok(())
}

fn a_raw_multicast_edge_is_reported_without_checks(target: Target) -> Outcome {
    expect_fault(target, EMULATED_PTX, RAW_MULTICAST_EDGE, FaultKind::MulticastEdge)
}

fn the_experimental_feature_stores_raw_edges(target: Target) -> Outcome {
    let (outcome, peer_data) = attempt(target, (misuse, EXPERIMENTAL_PTX), 32, |data| (data, RAW_MULTICAST_EDGE))?;
    let mut expected = counting();
    expected.copy_within(..8, LEN as usize / 2 + 1);
    assert_eq!(peer_data, expected);
    Ok(outcome?)
}

fn a_right_call_passes_the_checks(target: Target) -> Outcome {
    // Ranges that only touch, and a range that ends with its window.
    attempt(target, (copy_raw, CHECKED_PTX), 32, |data| (data, 8))?.0?;
    Ok(attempt(target, (copy_raw, CHECKED_PTX), 32, |data| (data, LEN - 8))?.0?)
}

fn a_panic_is_reported(target: Target) -> Outcome {
    let words: &[_] = if target == Target::Cpu { &["panicked", "divide by zero"] } else { &["panicked"] };
    assert_error(attempt(target, (divide, EMULATED_PTX), 1, |data| (data, 0))?.0, words);
    Ok(())
}

fn peers_hear_of_unfinished_work(target: Target) -> Outcome {
    // Loading can take longer than the short timeout, unless the driver has the kernel in its cache.
    target.world(2)?.each(|comm| comm.load(fail_between_barriers, EMULATED_PTX))?;
    for (panics, cause) in [(0, "whole 4-byte words"), (1, "panicked")] {
        let outcomes = target.new_world(2, Duration::from_secs(2))?.each(|comm| {
            let (data, function) = (comm.alloc(LEN as usize)?, comm.load(fail_between_barriers, EMULATED_PTX)?);
            let dev_comm = comm.device_communicator(Requirements::new(1).multimem(target.has_switch()))?;
            // SAFETY: the ranges are inside the buffer, and all ranks launch alike.
            unsafe { function.launch(&dev_comm, Grid::new(1, 128), (data.sym_ptr(), panics)) }?;
            Ok(comm.synchronize())
        })?;
        assert_error(outcomes[0].clone(), &[cause]);
        assert_error(outcomes[1].clone(), &["rank 0 has failed"]);
    }
    Ok(())
}

fn a_stray_pointer_is_caught(target: Target) -> Outcome {
    assert_error(attempt(target, (copy_raw, CHECKED_PTX), 32, |data| (data, LEN - 4))?.0, &["outside every buffer"]);
    Ok(())
}

fn a_lone_group_sync_is_caught(target: Target) -> Outcome {
    assert_error(attempt(target, (sync_alone, CHECKED_PTX), 32, |_| ())?.0, &["1 threads of block 0", "never reaches"]);
    Ok(())
}
