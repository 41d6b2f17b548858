//! The maths keeps its stated bounds, and conversions round as they should.

use std::f64::consts::PI;

use fastrand::Rng;
use symfuse::kernels::Element;
use symfuse::{F8E4M3, Grid, Plain, bf16, f16};
use symfuse_support::reference::Scalar;
use symfuse_test_kernels::toolbox::numbers::{FUNCTIONS, evaluate, scale};

use super::transform;
use crate::common::harness::{BOTH, GPU, Outcome, Suite, Target, tests};

pub fn register(suite: &mut Suite) {
    tests!(suite, BOTH, every_function_keeps_its_bound, scalars_convert);
    tests!(suite, GPU, the_exact_functions_have_the_cpus_bits);
}

fn arguments() -> Vec<f32> {
    let mut rng = Rng::with_seed(18);
    let edges = [0.0, 0.5, 0.5f32.next_down(), 1.0, 1.5, 2.5, 8_388_609.0, 1e-40, f32::MAX, f32::INFINITY, f32::NAN];
    let random = (0..60_000).map(|index| match index % 3 {
        0 => f32::from_bits(rng.u32(..)),
        1 => 200.0 * rng.f32() - 100.0,
        _ => 6.0 * rng.f32() - 3.0,
    });
    edges.into_iter().flat_map(|edge| [edge, -edge]).chain(random).collect()
}

fn evaluated(target: Target, arguments: &[f32]) -> Outcome<Vec<Vec<f32>>> {
    let results = target.world(1)?.each(|comm| {
        let mut values = comm.alloc_local(arguments.len())?;
        values.write(arguments)?;
        let run = |number| transform(comm, evaluate, Grid::new(1, 32), arguments, |to| (values.as_slice(), to, number));
        (0..FUNCTIONS.len() as u32).map(run).collect()
    });
    Ok(results?.remove(0))
}

/// The true value, and how far off a result may be. `None` where nothing is promised.
fn bound(function: &str, x: f64) -> Option<(f64, f64)> {
    let ulps = |right: f64, ulps: f64| {
        let near = (right as f32).abs().min(f32::MAX.next_down());
        Some((right, ulps * f64::from(near.next_up() - near)))
    };
    let is_normal = |value: f64| !(value as f32).is_subnormal();
    let relative =
        |right: f64, bits: f64| (is_normal(x) && is_normal(right)).then(|| (right, right.abs() * bits.exp2() + 1e-45));
    let logarithm =
        |right, bits: f64| if (0.5..=2.0).contains(&x) { Some((right, bits.exp2())) } else { relative(right, bits) };
    match &*function.replace(' ', "") {
        "math::exp" => ulps(x.exp(), 1.0),
        "math::exp2" => ulps(x.exp2(), 1.0),
        "math::exp_m1" => ulps(x.exp_m1(), 1.0),
        "math::ln" => ulps(x.ln(), 1.0),
        "math::ln_1p" => ulps(x.ln_1p(), 1.0),
        "math::log2" => ulps(x.log2(), 1.0),
        "power" => ulps(x.powf(1.7f32.into()), 1.0),
        "math::tanh" => ulps(x.tanh(), 3.0),
        "math::erf" => ulps(erf(x), 1.0),
        "math::sin" => ulps(x.sin(), 1.0),
        "math::cos" => ulps(x.cos(), 1.0),
        "math::rsqrt" => ulps(x.sqrt().recip(), 2.0),
        "math::round" => ulps(x.round(), 0.0),
        "math::round_ties_even" => ulps(x.round_ties_even(), 0.0),
        "math::floor" => ulps(x.floor(), 0.0),
        "math::ceil" => ulps(x.ceil(), 0.0),
        "math::trunc" => ulps(x.trunc(), 0.0),
        "fast::exp2" => relative(x.exp2(), -22.0),
        "fast::log2" => logarithm(x.log2(), -22.0),
        "fast::tanh" => relative(x.tanh(), -10.0),
        "fast::rsqrt" => relative(x.sqrt().recip(), -22.0),
        "fast::recip" => relative(x.recip(), -23.0),
        "fast::sin" => (x.abs() <= PI).then(|| (x.sin(), (-20f64).exp2())),
        "fast::cos" => (x.abs() <= PI).then(|| (x.cos(), (-20f64).exp2())),
        "fast::exp" => relative(x.exp(), (2.0 + x.abs()).log2() - 23.0),
        "fast::ln" => logarithm(x.ln(), -21.0),
        other => panic!("no bound for {other}"),
    }
}

unsafe extern "C" {
    safe fn erf(x: f64) -> f64;
}

fn every_function_keeps_its_bound(target: Target) -> Outcome {
    let arguments = arguments();
    for (function, results) in FUNCTIONS.iter().zip(evaluated(target, &arguments)?) {
        for (&x, found) in arguments.iter().zip(results) {
            let Some((right, error)) = bound(function, x.into()) else { continue };
            let is_near = found == right as f32 || (f64::from(found) - right).abs() <= error;
            assert!(
                is_near || right.is_nan() && found.to_bits() == 0x7fff_ffff,
                "{function}({x:e}) is {found:e}, not {right:e}"
            );
        }
    }
    Ok(())
}

fn the_exact_functions_have_the_cpus_bits(target: Target) -> Outcome {
    let arguments = arguments();
    let both = evaluated(target, &arguments)?.into_iter().zip(evaluated(Target::Cpu, &arguments)?);
    for (function, (gpu, cpu)) in FUNCTIONS.iter().zip(both).filter(|(function, _)| !function.starts_with("fast")) {
        let differing = (0..arguments.len()).find(|&index| gpu[index].to_bits() != cpu[index].to_bits());
        assert_eq!(differing.map(|index| [arguments[index], gpu[index], cpu[index]]), None, "{function}");
    }
    Ok(())
}

fn scalars_convert(target: Target) -> Outcome {
    convert(target, (0..=u16::MAX).map(f16::from_bits).collect(), |value| f16::from_f32(value.to_f32() * 1.3))?;
    convert(target, (0..=u16::MAX).map(bf16::from_bits).collect(), |value| bf16::from_f32(value.to_f32() * 1.3))?;
    convert(target, (0..=u8::MAX).map(F8E4M3::from_bits).collect(), |value| F8E4M3::from_f32(value.to_f32() * 1.3))
}

fn convert<T: Element<Wide = f32> + Scalar + Plain>(target: Target, all: Vec<T>, reference: fn(T) -> T) -> Outcome {
    let grid = Grid::new(all.len() as u32 / 256, 256);
    let found = target.world(1)?.each(|comm| transform(comm, scale::<T>(), grid, &all, |data| (data, 1.3)))?;
    for (&value, &found) in all.iter().zip(&found[0]) {
        assert!(found.matches(reference(value)), "{value:?} gave {found:?}");
    }
    Ok(())
}
