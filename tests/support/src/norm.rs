//! An RMSNorm whose output form is chosen at run time: how to call it, and what it must give. The
//! reference works in `f64`, and shares no code with the kernels.

use std::iter;

use fastrand::Rng;
use symfuse_collectives::{Collectives, NormElement, Normed};
use symfuse_host::{Communicator, Input, ReduceOp, Result, SymBuffer};
use symfuse_kernels::F8E4M3;

use crate::reference::{Scalar, reduce_at};

pub const EPSILON: f32 = 1e-5;
/// The largest outputs saturate at it.
pub const STATIC_SCALE: f32 = 0.005;

pub trait Half: NormElement + Scalar + Into<f64> {}

impl<T: NormElement + Scalar + Into<f64>> Half for T {}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fp8 {
    Static,
    PerToken,
}

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub tokens: usize,
    pub hidden: usize,
    pub fp8: Option<Fp8>,
}

impl Shape {
    #[allow(clippy::len_without_is_empty, reason = "nothing asks")]
    pub fn len(self) -> usize {
        self.tokens * self.hidden
    }
}

/// All of one rank's buffers but the input.
pub struct Buffers<T> {
    pub residual: SymBuffer<T>,
    pub weight: SymBuffer<T>,
    pub output: SymBuffer<T>,
    pub fp8: SymBuffer<F8E4M3>,
    pub scales: SymBuffer<f32>,
    /// Where a call's part of each starts.
    pub start: usize,
}

/// What a call leaves. The outputs that its form lacks are empty.
pub struct Outcome<T> {
    pub residual: Vec<T>,
    pub output: Vec<T>,
    pub fp8: Vec<F8E4M3>,
    pub scales: Vec<f32>,
}

impl<T: Half> Buffers<T> {
    /// For shapes up to `largest`, which start up to `spare` elements in.
    pub fn new(comm: &Communicator, largest: Shape, spare: usize) -> Result<Self> {
        let len = largest.len() + spare;
        Ok(Self {
            residual: comm.alloc(len)?,
            weight: comm.alloc(largest.hidden + spare)?,
            output: comm.alloc(len)?,
            fp8: comm.alloc(len)?,
            scales: comm.alloc(largest.tokens + spare)?,
            start: 0,
        })
    }

    /// With `is_fused` false, `input` is the sum already.
    pub fn call<'a>(
        &'a mut self,
        on: &'a Collectives,
        is_fused: bool,
        input: Input<'a, T>,
        shape: Shape,
    ) -> Result<()> {
        let part = |len: usize| self.start..self.start + len;
        let output = match shape.fp8 {
            None => self.output.slice_mut(part(shape.len()))?.into(),
            Some(Fp8::Static) => Normed::fp8(self.fp8.slice_mut(part(shape.len()))?, STATIC_SCALE),
            Some(Fp8::PerToken) => Normed::fp8_per_token(
                self.fp8.slice_mut(part(shape.len()))?,
                self.scales.slice_mut(part(shape.tokens))?,
            ),
        };
        let (residual, weight) = (self.residual.slice_mut(part(shape.len()))?, self.weight.slice(part(shape.hidden))?);
        if is_fused {
            on.all_reduce_rms_norm(input, residual, weight, EPSILON, output)
        } else {
            on.add_rms_norm(input, residual, weight, EPSILON, output)
        }
    }

    /// Writes this rank's residual and weight, and poisons the output.
    pub fn fill(&mut self, data: &Data<T>, rank: usize, shape: Shape) -> Result<()> {
        let part = |len: usize| self.start..self.start + len;
        self.residual.slice_mut(part(shape.len()))?.write(&repeated(&data.residuals[rank], shape))?;
        self.weight.slice_mut(part(shape.hidden))?.write(&data.weights[rank])?;
        self.scales.slice_mut(part(shape.tokens))?.write(&vec![f32::NAN; shape.tokens])?;
        if shape.fp8.is_some() {
            self.fp8.slice_mut(part(shape.len()))?.write(&vec![F8E4M3::NAN; shape.len()])
        } else {
            self.output.slice_mut(part(shape.len()))?.write(&vec![T::from_f64(f64::NAN); shape.len()])
        }
    }

    pub fn read(&self, shape: Shape) -> Result<Outcome<T>> {
        let part = |is_used: bool, len: usize| self.start..self.start + if is_used { len } else { 0 };
        Ok(Outcome {
            residual: self.residual.slice(part(true, shape.len()))?.read()?,
            output: self.output.slice(part(shape.fp8.is_none(), shape.len()))?.read()?,
            fp8: self.fp8.slice(part(shape.fp8.is_some(), shape.len()))?.read()?,
            scales: self.scales.slice(part(shape.fp8 == Some(Fp8::PerToken), shape.tokens))?.read()?,
        })
    }
}

/// Each rank's values for a few tokens, which a larger batch repeats.
pub struct Data<T> {
    inputs: Vec<Vec<T>>,
    residuals: Vec<Vec<T>>,
    weights: Vec<Vec<T>>,
}

impl<T: Half> Data<T> {
    /// A prime, so that it is out of step with any way to share the tokens out.
    const TOKENS: usize = 37;

    /// The tokens differ in magnitude, and the third is zero.
    pub fn random(ranks: usize, hidden: usize) -> Self {
        let mut rng = Rng::with_seed(hidden as u64);
        let mut draw = |rows: usize| {
            let magnitude = |index: usize| [1.0, 0.01, 0.0, 30.0, 0.3][index / hidden % 5];
            (0..rows * hidden).map(|index| T::from_f64((4.0 * rng.f64() - 2.0) * magnitude(index))).collect()
        };
        let mut of_ranks = |rows: usize| iter::repeat_with(|| draw(rows)).take(ranks).collect();
        Self { inputs: of_ranks(Self::TOKENS), residuals: of_ranks(Self::TOKENS), weights: of_ranks(1) }
    }

    pub fn input(&self, rank: usize, shape: Shape) -> Vec<T> {
        repeated(&self.inputs[rank], shape)
    }

    /// Counts the residuals that differ at all, the outputs and scales that are over one step of their
    /// type off, and the rows that are not the very bits of the same token earlier in the batch.
    pub fn count_wrong(&self, rank: usize, shape: Shape, outcome: &Outcome<T>) -> usize {
        let (hidden, distinct) = (shape.hidden, shape.tokens.min(Self::TOKENS));
        let mut wrong = unlike_earlier(&outcome.residual, distinct * hidden)
            + unlike_earlier(&outcome.output, distinct * hidden)
            + unlike_earlier(&outcome.fp8, distinct * hidden)
            + unlike_earlier(&outcome.scales, distinct);
        for token in 0..distinct {
            let row = token * hidden..(token + 1) * hidden;
            let added = |at: usize| reduce_at(ReduceOp::Sum, &self.inputs, at).into() + self.residuals[rank][at].into();
            let residual: Vec<T> = row.clone().map(|at| T::from_f64(f64::from(added(at) as f32))).collect();
            let mean = residual.iter().map(|&value| value.into().powi(2)).sum::<f64>() / hidden as f64;
            let normed =
                |(&value, &weight): (&T, &T)| value.into() * weight.into() / (mean + f64::from(EPSILON)).sqrt();
            let output: Vec<T> = iter::zip(&residual, &self.weights[rank]).map(normed).map(T::from_f64).collect();

            wrong += iter::zip(&residual, &outcome.residual[row.clone()]).filter(|(a, b)| !a.matches(**b)).count();
            let Some(form) = shape.fp8 else {
                wrong += iter::zip(&output, &outcome.output[row]).filter(|(a, b)| !are_neighbours(**a, **b)).count();
                continue;
            };
            let scale = if form == Fp8::Static { STATIC_SCALE } else { outcome.scales[token] };
            if form == Fp8::PerToken {
                let largest =
                    output.iter().map(|&value| value.into().abs()).fold(448.0 * f64::from(f32::MIN_POSITIVE), f64::max);
                wrong += usize::from(
                    scale <= 0.0 || !are_neighbours(T::from_f64(448.0 * f64::from(scale)), T::from_f64(largest)),
                );
            }
            let quantised =
                output.iter().map(|&value| Scalar::from_f64((value.into() / f64::from(scale)).clamp(-448.0, 448.0)));
            wrong += quantised.zip(&outcome.fp8[row]).filter(|&(a, &b)| !are_neighbours(a, b)).count();
        }
        wrong
    }
}

fn repeated<T: Copy>(rows: &[T], shape: Shape) -> Vec<T> {
    let mut all = rows.repeat(shape.len().div_ceil(rows.len()));
    all.truncate(shape.len());
    all
}

/// How many periods differ from the first.
fn unlike_earlier<T: Scalar>(values: &[T], period: usize) -> usize {
    let bytes: &[u8] = bytemuck::cast_slice(values);
    bytes.chunks(period.max(1) * size_of::<T>()).filter(|chunk| !bytes.starts_with(chunk)).count()
}

/// Whether two numbers of up to 16 bits are at most one step apart.
fn are_neighbours<T: Scalar>(a: T, b: T) -> bool {
    let sign = 1 << (8 * size_of::<T>() - 1);
    let step = |value: T| {
        let bits = bytemuck::bytes_of(&value).iter().rev().fold(0, |bits, &byte| bits << 8 | i32::from(byte));
        if bits & sign == 0 { bits } else { sign - bits }
    };
    !a.is_nan() && !b.is_nan() && step(a).abs_diff(step(b)) <= 1
}
