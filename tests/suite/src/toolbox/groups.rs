//! Shuffles, votes, scans and fills in every group, checked slices, and printing.

use std::time::Duration;

use symfuse::kernels::Element;
use symfuse::{Error, FaultKind, Grid, Plain, Requirements, bf16};
use symfuse_test_kernels::toolbox::groups::{self, compose, fill_range, overrun, pass_values, value_of, votes};

use super::transform;
use crate::common::harness::{BOTH, Outcome, Suite, TOOLBOX_PTX, Target, assert_error, tests};
use crate::device::machine_code::tool;
use crate::runtime::processes::child;

pub fn register(suite: &mut Suite) {
    tests!(
        suite,
        BOTH,
        every_group_passes_values,
        a_fill_keeps_to_its_range,
        an_index_out_of_bounds_is_a_fault,
        a_generic_kernel_needs_its_instance,
        a_kernel_prints,
        a_deep_stack_holds_up_no_neighbour,
    );
}

fn every_group_passes_values(target: Target) -> Outcome {
    // The last group is partial in most.
    for (width, threads) in [(1, 5), (8, 43), (32, 100), (96, 230), (1024, 1024), (1024, 77), (1024, 9)] {
        let empty = vec![[[0; 2]; 7]; threads as usize];
        let run = |comm: &_| transform(comm, pass_values, Grid::new(1, threads), &empty, |results| (results, width));
        for (own, &found) in (0..).zip(&target.world(1)?.each(run)?[0]) {
            let (start, rank) = (own / width * width, own % width);
            let (size, scan) = (width.min(threads - start), |end| (start..end).map(value_of).reduce(compose));
            let count = |end| (start..end).filter(|&thread| votes(thread)).count() as u32;
            let lanes =
                (start + rank / 32 * 32..start + size).take(32).rfold(0, |bits, one| bits << 1 | u32::from(votes(one)));
            let right = [
                scan(start + size).unwrap(),
                value_of(start + (7 * rank + 5) % size),
                value_of(start + 37 % size),
                [count(start + size), count(own)],
                [lanes, 0],
                scan(own + 1).unwrap(),
                scan(own).unwrap_or([0, 9]),
            ];
            assert_eq!(found, right, "thread {own} of {threads}, in groups of {width}");
        }
    }
    Ok(())
}

fn a_fill_keeps_to_its_range(target: Target) -> Outcome {
    fill(target, 7u8)?;
    fill(target, bf16::from_f32(1.5))?;
    fill(target, -0.1f64)
}

fn fill<T: Element + Plain + PartialEq>(target: Target, value: T) -> Outcome {
    target.world(2)?.each(|comm| {
        let (mut data, dev_comm) = (comm.alloc::<T>(2100)?, comm.device_communicator(Requirements::new(0))?);
        let function = comm.load(fill_range::<T>(), TOOLBOX_PTX)?;
        for (start, count, width) in [(0, 2048, 64), (3, 2001, 64), (1, 3, 64), (5, 77, 8), (9, 40, 1), (4, 0, 64)] {
            data.write(&[T::zeroed(); 2100])?;
            comm.host_barrier()?;
            let args = (data.sym_ptr().add(start as u64), value, count as u32, width);
            // SAFETY: the range is in the window, and the hosts wait around the launch.
            (comm.rank() == 0).then(|| unsafe { function.launch(&dev_comm, Grid::new(1, 64), args) }).transpose()?;
            comm.host_barrier()?;
            let right =
                (0..2100).map(|index| if (start..start + count).contains(&index) { value } else { T::zeroed() });
            assert!(data.read()?.into_iter().eq(right), "{count} `{}` from {start}", T::NAME);
        }
        Ok(())
    })?;
    Ok(())
}

fn an_index_out_of_bounds_is_a_fault(target: Target) -> Outcome {
    for way in 0..7 {
        let outcome = target.new_world(1, Duration::from_secs(10))?.each(|comm| {
            let window = comm.alloc(4)?;
            transform(comm, overrun, Grid::new(1, 1), &[1; 4], |data| (data, window.sym_ptr(), way))
        });
        let kind = if way == 6 { FaultKind::SharedMemory } else { FaultKind::OutOfBounds };
        assert!(matches!(&outcome, Err(Error::Kernel { fault, .. }) if fault.kind() == kind), "{way}: {outcome:?}");
    }
    Ok(())
}

fn a_generic_kernel_needs_its_instance(target: Target) -> Outcome {
    assert_eq!(fill_range::<bf16>().name(), "fill_range_bf16");
    let outcome = target.world(1)?.each(|comm| comm.load(fill_range::<f32>(), TOOLBOX_PTX));
    assert_error(outcome, &["`fill_range` is not compiled", "#[instances]"]);
    Ok(())
}

/// The part of a child process.
pub fn greet(target: Target) -> Outcome {
    target.world(1)?.each(|comm| transform(comm, groups::greet, Grid::new(1, 2), &[0u8], |_| (0.125,)))?;
    Ok(())
}

fn a_kernel_prints(target: Target) -> Outcome {
    target.world(1)?;
    let output = tool(&mut child(if target == Target::Cpu { "greet on the CPU" } else { "greet on a GPU" })?)?;
    let mut lines = Vec::from_iter(output.lines().filter(|line| !line.starts_with("NCCL")));
    lines.sort_unstable();
    let cut_off = "é".repeat(127);
    assert_eq!(
        lines,
        [
            "    0,",
            ")",
            "Some(",
            "thread 0 of rank 0 has 0.12 and [0, 0]",
            "thread 1 of rank 0 has 0.12 and [1, 1]",
            &cut_off
        ]
    );
    Ok(())
}

fn a_deep_stack_holds_up_no_neighbour(target: Target) -> Outcome {
    let found = target.world(2)?.each(|comm| {
        let (dev_comm, mut data) = (comm.device_communicator(Requirements::new(1))?, comm.alloc_local(700)?);
        let (meet, look_up) = (comm.load(groups::meet, TOOLBOX_PTX)?, comm.load(groups::look_up, TOOLBOX_PTX)?);
        data.write(&Vec::from_iter(300..1000))?;
        // Rank 0 launches both before rank 1 launches either.
        std::thread::sleep(Duration::from_millis(300) * comm.rank());
        // SAFETY: both ranks meet, and the data is the rank's own.
        unsafe {
            meet.launch(&dev_comm, Grid::new(1, 1), ())?;
            look_up.launch(&dev_comm, Grid::new(1, 1), (data.as_slice_mut(),))?;
        }
        comm.host_barrier()?;
        Ok(data.read()?[0])
    })?;
    assert_eq!(found, [600; 2]);
    Ok(())
}
