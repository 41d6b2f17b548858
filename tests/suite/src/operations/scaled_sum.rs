//! The reduce-scatter that scales and casts.

use fastrand::Rng;
use symfuse::{CollectiveOptions, Collectives, Element, F8E4M3, F8E5M2, ScaledElement, bf16, f16};
use symfuse_support::reference::Scalar;

use crate::common::harness::{BOTH, Outcome, Suite, Target, assert_error, tests};

pub fn register(suite: &mut Suite) {
    tests!(suite, BOTH, every_pair_of_types_is_rounded_once, lengths_must_fit);
}

fn check<T: ScaledElement + Scalar + Into<f64>, U: Element<Wide = f32> + Scalar>(
    target: Target,
    ranks: usize,
) -> Outcome {
    let longest = if target == Target::Cpu { 3001 } else { 300_001 };
    let mut rng = Rng::with_seed(ranks as u64);
    let inputs: Vec<Vec<T>> = (0..ranks).map(|_| (0..ranks * longest).map(|_| T::random(&mut rng)).collect()).collect();
    target.world(ranks)?.each(|comm| {
        let on = Collectives::new(comm, &CollectiveOptions::new().staging_bytes(longest * ranks * 2 + (16 << 10)))?;
        let (mut send, mut recv, own) =
            (comm.alloc(ranks * longest)?, comm.alloc::<U>(longest + 2)?, comm.rank() as usize);
        send.write(&inputs[own])?;
        let scale = 0.3 * (own + 1) as f32;
        for (count, start, is_staged) in
            [(0, 0, false), (5, 1, true), (2048, 0, false), (longest, own % 2, false), (longest, 0, true)]
        {
            let mut right = vec![U::from_f64(3.0); recv.len()];
            recv.write(&right)?;
            let from = send.slice(..ranks * count)?;
            comm.host_barrier()?;
            on.reduce_scatter_scaled(
                if is_staged { from.staged() } else { from },
                recv.slice_mut(start..start + count)?,
                scale,
            )?;
            // No peer reads it any more, or the simulator would report this.
            send.write(&inputs[own])?;
            comm.host_barrier()?;
            for index in 0..count {
                let sum = inputs.iter().map(|input| input[own * count + index].into() as f32).reduce(|a, b| a + b);
                right[start + index] = U::from_f64((sum.unwrap() * scale).into());
            }
            let wrong = recv.read()?.iter().zip(&right).position(|(found, right)| !found.matches(*right));
            assert_eq!(wrong, None, "{count} of {} to {}", T::NAME, U::NAME);
        }
        Ok(())
    })?;
    Ok(())
}

fn every_pair_of_types_is_rounded_once(target: Target) -> Outcome {
    fn from<T: ScaledElement + Scalar + Into<f64>>(target: Target) -> Outcome {
        check::<T, f32>(target, 3)?;
        check::<T, f16>(target, 2)?;
        check::<T, bf16>(target, 8)?;
        check::<T, F8E4M3>(target, 3)?;
        check::<T, F8E5M2>(target, 1)
    }
    [from::<f32>, from::<f16>, from::<bf16>].into_iter().try_for_each(|check| check(target))
}

fn lengths_must_fit(target: Target) -> Outcome {
    target.world(2)?.each(|comm| {
        let (on, send) = (Collectives::new(comm, &CollectiveOptions::new())?, comm.alloc::<f32>(10)?);
        let outcome = on.reduce_scatter_scaled(&send, &mut comm.alloc::<bf16>(4)?, 1.0);
        assert_error(outcome, &["`send` has 10", "`recv` has 4", "2 ranks"]);
        Ok(())
    })?;
    Ok(())
}
