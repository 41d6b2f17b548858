//! Operators, and the types that each can reduce.

use num_complex::Complex;
use symfuse_kernels::{Element, F8E4M3, F8E5M2, Max, Min, Product, Sum, bf16, f16};

use crate::element::ElementType;

/// The sum divided by the number of ranks. Within a node, floats are rounded once, after the division. An integer
/// sum wraps, and the division truncates towards zero.
#[derive(Clone, Copy, Debug)]
pub struct Average;

/// The sum of each rank's values times that rank's own scalar. Each product is rounded to the element.
#[derive(Clone, Copy, Debug)]
pub struct PreMulSum<T>(pub T);

/// An operator that is chosen at run time. `symfuse_kernels` says what each does with NaN.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ReduceOp {
    /// The sum. Integers wrap.
    #[default]
    Sum,
    /// The product. Integers wrap.
    Product,
    /// The smallest value.
    Min,
    /// The largest value.
    Max,
    /// As [`Average`].
    Average,
}

impl ReduceOp {
    /// As in the entries' names.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Sum => "sum",
            Self::Product => "product",
            Self::Min => "min",
            Self::Max => "max",
            Self::Average => "average",
        }
    }
}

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
/// # use symfuse_host::*;
/// # fn refused(collectives: &Collectives, complex: &mut SymBuffer<Complex<f32>>) -> Result<()> {
/// collectives.all_reduce_in_place(complex, Product)
/// # }
/// ```
///
/// ```compile_fail,E0277
/// # use symfuse_host::*;
/// # fn refused(collectives: &Collectives, complex: &mut SymBuffer<Complex<f32>>) -> Result<()> {
/// collectives.all_reduce_in_place(complex, PreMulSum(Complex::new(0f32, 1.0)))
/// # }
/// ```
///
/// ```compile_fail,E0277
/// # use symfuse_host::*;
/// # fn refused(collectives: &Collectives, flags: &mut SymBuffer<bool>) -> Result<()> {
/// collectives.all_reduce_in_place(flags, Sum)
/// # }
/// ```
///
/// ```compile_fail,E0277
/// # use symfuse_host::*;
/// # fn refused(collectives: &Collectives, structs: &mut SymBuffer<[u8; 3]>) -> Result<()> {
/// collectives.all_reduce_in_place(structs, Max)
/// # }
/// ```
///
/// ```compile_fail,E0277
/// # use symfuse_host::*;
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
    fn describe(self) -> Reduction;
}

/// An operator and the element that it works on, whatever the caller's type is made of.
#[derive(Clone, Copy, Debug)]
pub struct Reduction {
    pub(super) op: ReduceOp,
    pub(super) element: ElementType,
    /// The bits of the element by which this rank's values are multiplied first.
    pub(super) scalar: Option<u64>,
}

impl Reduction {
    pub(super) fn of<E: Element>(op: ReduceOp) -> Self {
        Self { op, element: ElementType::of::<E>(), scalar: None }
    }

    fn scaled<E: Element>(scalar: E) -> Self {
        let mut bits = [0; 8];
        bits[..size_of::<E>()].copy_from_slice(bytemuck::bytes_of(&scalar));
        Self { scalar: Some(u64::from_le_bytes(bits)), ..Self::of::<E>(ReduceOp::Sum) }
    }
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
        [] Sum, $type: |_| Reduction::of::<$type>(ReduceOp::Sum);
        [] Product, $type: |_| Reduction::of::<$type>(ReduceOp::Product);
        [] Min, $type: |_| Reduction::of::<$type>(ReduceOp::Min);
        [] Max, $type: |_| Reduction::of::<$type>(ReduceOp::Max);
        [] Average, $type: |_| Reduction::of::<$type>(ReduceOp::Average);
    )*}};
}

element_operators!(f32, f64, f16, bf16, F8E4M3, F8E5M2, i8, u8, i16, u16, i32, u32, i64, u64);

operators! {
    [T: Element] ReduceOp, T: |op| Reduction::of::<T>(op);
    [T: Element] PreMulSum<T>, T: |PreMulSum(scalar)| Reduction::scaled(scalar);
    [F: Real] Sum, Complex<F>: |_| Reduction::of::<F>(ReduceOp::Sum);
    [F: Real] Average, Complex<F>: |_| Reduction::of::<F>(ReduceOp::Average);
    [F: Real] PreMulSum<F>, Complex<F>: |PreMulSum(scalar)| Reduction::scaled(scalar);
    [] Min, bool: |_| Reduction::of::<u8>(ReduceOp::Min);
    [] Max, bool: |_| Reduction::of::<u8>(ReduceOp::Max);
}
