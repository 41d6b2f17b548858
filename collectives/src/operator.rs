//! Operators, and the types that each can reduce.

use num_complex::Complex;
use symfuse_host::Reduction;
use symfuse_kernels::{Element, F8E4M3, F8E5M2, Max, Min, Product, ReduceOp, Sum, bf16, f16};

/// The sum divided by the number of ranks. Within a node, floats are rounded once, after the division. An integer
/// sum wraps, and the division truncates towards zero.
#[derive(Clone, Copy, Debug)]
pub struct Average;

/// The sum of each rank's values times that rank's own scalar. Each product is rounded to the element.
#[derive(Clone, Copy, Debug)]
pub struct PreMulSum<T>(pub T);

/// A way to reduce `T`s.
///
/// | `T` | Operators |
/// |---|---|
/// | Each [`Element`] | [`Sum`], [`Product`], [`Min`], [`Max`], [`Average`], [`PreMulSum<T>`], [`ReduceOp`] |
/// | `Complex<F>`, for a float `F` of 16 bits or more | [`Sum`], [`Average`], [`PreMulSum<F>`] |
/// | `bool` | [`Min`], which is "all", and [`Max`], which is "any" |
///
/// Code that is generic over the element takes a [`ReduceOp`]. Other pairings do not compile:
///
/// ```compile_fail,E0277
/// # use {symfuse_collectives::*, symfuse_host::*};
/// # fn refused(collectives: &Collectives, complex: &mut SymBuffer<Complex<f32>>) -> Result<()> {
/// collectives.all_reduce_in_place(complex, Product)
/// # }
/// ```
///
/// ```compile_fail,E0277
/// # use {symfuse_collectives::*, symfuse_host::*};
/// # fn refused(collectives: &Collectives, complex: &mut SymBuffer<Complex<f32>>) -> Result<()> {
/// collectives.all_reduce_in_place(complex, PreMulSum(Complex::new(0f32, 1.0)))
/// # }
/// ```
///
/// ```compile_fail,E0277
/// # use {symfuse_collectives::*, symfuse_host::*};
/// # fn refused(collectives: &Collectives, flags: &mut SymBuffer<bool>) -> Result<()> {
/// collectives.all_reduce_in_place(flags, Sum)
/// # }
/// ```
///
/// ```compile_fail,E0277
/// # use {symfuse_collectives::*, symfuse_host::*};
/// # fn refused(collectives: &Collectives, structs: &mut SymBuffer<[u8; 3]>) -> Result<()> {
/// collectives.all_reduce_in_place(structs, Max)
/// # }
/// ```
///
/// ```compile_fail,E0277
/// # use {symfuse_collectives::*, symfuse_host::*};
/// # fn refused(collectives: &Collectives, floats: &mut SymBuffer<f32>) -> Result<()> {
/// collectives.all_reduce_in_place(floats, |a: f32, b: f32| a - b)
/// # }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot reduce `{T}`",
    note = "complex numbers have Sum, Average and PreMulSum of a real scalar, and bool has Min and Max; other types than the elements can only be copied"
)]
pub trait Operator<T>: Describe<T> {}

/// Seals [`Operator`].
pub trait Describe<T> {
    /// Its element is what the caller's type is made of.
    fn describe(self) -> Reduction;
}

fn by<E: Element>(op: ReduceOp) -> Reduction {
    Reduction::new(op, E::TYPE)
}

fn scaled<E: Element>(scalar: E) -> Reduction {
    let mut bits = [0; 8];
    bits[..size_of::<E>()].copy_from_slice(bytemuck::bytes_of(&scalar));
    Reduction { scalar: Some(u64::from_le_bytes(bits)), ..by::<E>(ReduceOp::Sum) }
}

/// A float that complex numbers are made of.
pub trait Real: Element {}

impl Real for f16 {}
impl Real for bf16 {}
impl Real for f32 {}
impl Real for f64 {}

macro_rules! operators {
    ($([$($generics:tt)*] $operator:ty, $type:ty: |$value:pat_param| $reduction:expr;)*) => {$(
        #[diagnostic::do_not_recommend]
        impl<$($generics)*> Operator<$type> for $operator {}

        impl<$($generics)*> Describe<$type> for $operator {
            fn describe(self) -> Reduction {
                let $value = self;
                $reduction
            }
        }
    )*};
}

/// Spelled out by type, because a rule for every `Element` could not leave room for `bool` and `Complex`.
macro_rules! element_operators {
    ($($type:ty),*) => {operators! {$(
        [] Sum, $type: |_| by::<$type>(ReduceOp::Sum);
        [] Product, $type: |_| by::<$type>(ReduceOp::Product);
        [] Min, $type: |_| by::<$type>(ReduceOp::Min);
        [] Max, $type: |_| by::<$type>(ReduceOp::Max);
        [] Average, $type: |_| by::<$type>(ReduceOp::Average);
    )*}};
}

element_operators!(f32, f64, f16, bf16, F8E4M3, F8E5M2, i8, u8, i16, u16, i32, u32, i64, u64);

operators! {
    [T: Element] ReduceOp, T: |op| by::<T>(op);
    [T: Element] PreMulSum<T>, T: |PreMulSum(scalar)| scaled(scalar);
    [F: Real] Sum, Complex<F>: |_| by::<F>(ReduceOp::Sum);
    [F: Real] Average, Complex<F>: |_| by::<F>(ReduceOp::Average);
    [F: Real] PreMulSum<F>, Complex<F>: |PreMulSum(scalar)| scaled(scalar);
    [] Min, bool: |_| by::<u8>(ReduceOp::Min);
    [] Max, bool: |_| by::<u8>(ReduceOp::Max);
}
