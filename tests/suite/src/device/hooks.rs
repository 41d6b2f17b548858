//! Hooks in the core loop.

use fastrand::Rng;
use symfuse::kernels::Kernel;
use symfuse::{F8E4M3, F8E5M2, Grid, Requirements, bf16, f16};
use symfuse_support::reference::Scalar;
use symfuse_test_kernels::fusion::{self, Hooked};

use crate::common::harness::{BOTH, CPU, FUSION_PTX, Outcome, Suite, Target, assert_error, tests};

pub fn register(suite: &mut Suite) {
    tests!(suite, BOTH, floats_are_hooked_and_cast, integers_are_hooked_and_widened, unused_hooks_change_no_bit);
    tests!(suite, CPU, a_cast_in_place_is_refused);
}

const LONGEST: usize = 5000;

/// Makes random calls. `expected` gets each source's value of an element, and its index.
fn check<T: Scalar, U: Scalar>(
    target: Target,
    kernel: Kernel<(Hooked,)>,
    value: fn(&mut Rng) -> T,
    expected: impl Fn(&[T], usize) -> U + Sync,
) -> Outcome {
    target.world(1)?.each(|comm| {
        let (dev_comm, function) = (comm.device_communicator(Requirements::new(0))?, comm.load(kernel, FUSION_PTX)?);
        let (room, mut rng) = (LONGEST + 64, Rng::with_seed(6));
        let (mut from, mut to, mut calls) =
            (comm.alloc::<T>(11 * room)?, comm.alloc::<U>(3 * room)?, comm.alloc(12 * room)?);
        let inputs: Vec<_> = (0..from.len()).map(|_| value(&mut rng)).collect();
        from.write(&inputs)?;
        for case in 0..120 {
            let (sources, destinations) = ([1, 2, 3, 8, 11][case % 5], rng.usize(1..=3));
            let count = if case % 4 == 0 { rng.usize(..40) } else { rng.usize(..LONGEST) };
            // Half of the calls agree on an alignment, which is not always the buffers' own.
            let (is_aligned, shift) = (rng.bool(), rng.usize(..16));
            let [from_start, to_start] = [(); 2].map(|()| if is_aligned { shift } else { rng.usize(..16) });
            let [source_step, destination_step] = [(); 2].map(|()| 5008 + if is_aligned { 0 } else { rng.usize(..4) });
            let mut right = vec![U::from_f64(3.0); to.len()];
            to.write(&right)?;
            calls.write(&vec![0u32; calls.len()])?;
            let call = Hooked {
                from: from.sym_ptr().window().at_byte((from_start * size_of::<T>()) as u64),
                to: to.sym_ptr().window().at_byte((to_start * size_of::<U>()) as u64),
                calls: calls.sym_ptr(),
                source_step: source_step as u64,
                destination_step: destination_step as u64,
                sources: sources as u32,
                destinations: destinations as u32,
                count: count as u64,
            };
            // SAFETY: the ranges are in the buffers, and disjoint.
            unsafe { function.launch(&dev_comm, Grid::new(1, [7, 32, 100][case % 3]), (call,)) }?;

            for index in 0..count {
                let values: Vec<_> =
                    (0..sources).map(|source| inputs[from_start + source * source_step + index]).collect();
                (0..destinations)
                    .for_each(|to| right[to_start + to * destination_step + index] = expected(&values, index));
            }
            let wrong = to.read()?.iter().zip(&right).position(|(found, right)| !found.matches(*right));
            assert_eq!(wrong, None, "{}, case {case}", kernel.name());
            let is_once = |(at, &calls): (usize, &u32)| calls == u32::from(at < (sources + 1) * count);
            assert!(calls.read()?.iter().enumerate().all(is_once), "{}, case {case}: a hook's calls", kernel.name());
        }
        Ok(())
    })?;
    Ok(())
}

fn floats_are_hooked_and_cast(target: Target) -> Outcome {
    fn floats<T: Scalar + Into<f64>, U: Scalar>(target: Target, kernel: Kernel<(Hooked,)>) -> Outcome {
        check(target, kernel, T::random, |values, index| {
            let before = |(source, &value): (usize, &T)| value.into() as f32 * (source + 1) as f32 + (index % 3) as f32;
            let sum = values.iter().enumerate().map(before).reduce(|a, b| a + b).unwrap();
            U::from_f64((sum * 0.3 - (index % 5) as f32).into())
        })
    }
    floats::<f32, f32>(target, fusion::hooked_f32)?;
    floats::<f16, bf16>(target, fusion::hooked_f16_to_bf16)?;
    floats::<f32, F8E4M3>(target, fusion::hooked_f32_to_e4m3)?;
    floats::<bf16, F8E5M2>(target, fusion::hooked_bf16_to_e5m2)?;
    floats::<F8E4M3, f32>(target, fusion::hooked_e4m3_to_f32)
}

fn integers_are_hooked_and_widened(target: Target) -> Outcome {
    check(
        target,
        fusion::hooked_u8_to_i64,
        |rng| rng.u8(1..),
        |values, index| (i64::from(values.iter().copied().reduce(|a, b| a % b + 1).unwrap()) << 40) - index as i64,
    )
}

fn unused_hooks_change_no_bit(target: Target) -> Outcome {
    let results = target.world(3)?.each(|comm| {
        let (dev_comm, mut from) = (comm.device_communicator(Requirements::new(0))?, comm.alloc::<f32>(999)?);
        let mut rng = Rng::with_seed(comm.rank().into());
        from.write(&[(); 999].map(|()| f32::random(&mut rng)))?;
        let results = [fusion::without_hooks, fusion::with_unused_hooks].map(|kernel| {
            let (function, to) = (comm.load(kernel, FUSION_PTX)?, comm.alloc::<f32>(999)?);
            if comm.rank() == 1 {
                // SAFETY: one rank writes all ranks' buffers, between host barriers.
                unsafe { function.launch(&dev_comm, Grid::new(1, 64), (from.sym_ptr(), to.sym_ptr(), 999)) }?;
            }
            comm.host_barrier().and_then(|()| to.read())
        });
        results.into_iter().collect::<symfuse::Result<Vec<_>>>()
    })?;
    assert!(results.iter().flatten().all(|sums| *sums == results[1][0] && sums[998] != 0.0));
    Ok(())
}

fn a_cast_in_place_is_refused(target: Target) -> Outcome {
    let outcome = target.new_world(1, std::time::Duration::from_secs(10))?.each(|comm| {
        let (dev_comm, data) = (comm.device_communicator(Requirements::new(0))?, comm.alloc::<u8>(1024)?);
        let (from, calls) = (data.sym_ptr(), data.sym_ptr().window().at_byte(512));
        let call = Hooked {
            from,
            to: from,
            calls,
            source_step: 0,
            destination_step: 0,
            sources: 1,
            destinations: 1,
            count: 8,
        };
        // SAFETY: the CPU back end checks the call.
        unsafe { comm.load(fusion::hooked_f32_to_e4m3, FUSION_PTX)?.launch(&dev_comm, Grid::new(1, 32), (call,)) }?;
        comm.synchronize()
    });
    assert_error(outcome, &["overlap"]);
    Ok(())
}
