//! The fused operations as methods.

use symfuse_kernels::Element;

use super::rms_norm::Operands;
use super::{NormElement, Normed, ScaledElement};
use crate::{Calls, Collectives, Input, Output, Plain, Result};

/// Gives [`Collectives`] and [`Calls`] the same methods.
macro_rules! operations {
    ($($(#[$doc:meta])* fn $name:ident[$($generics:tt)*]($($parameter:ident: $type:ty),*), has_peers: $has_peers:literal = |$calls:ident| $body:expr;)*) => {
        impl Collectives {$(
            $(#[$doc])*
            ///
            /// # Errors
            ///
            /// See [the checks](Self#checks). It needs symfuse's own kernels, and cannot be part of a
            /// [`group`](crate::group).
            pub fn $name<'a, $($generics)*>(&'a self, $($parameter: $type),*) -> Result<()> {
                Calls { collectives: self, stream: None, group: None }.$name($($parameter),*)
            }
        )*}

        impl<'a> Calls<'_, 'a> {$(
            #[doc = concat!("See [`Collectives::", stringify!($name), "`].")]
            ///
            /// # Errors
            ///
            /// As there.
            pub fn $name<$($generics)*>(&self, $($parameter: $type),*) -> Result<()> {
                let $calls = self;
                let outcome = self.group.map_or_else(|| $body, |group| group.cannot_hold(stringify!($name)));
                if $has_peers { self.telling_peers_of_a_refusal(outcome) } else { outcome }
            }
        )*}
    };
}

operations! {
    /// Sums all ranks' `input`, adds that to `residual`, and stores each token's RMSNorm to `output`.
    /// A token is as long as `weight`, up to 32,768 elements. The ranks are in one node.
    ///
    /// The bits are those of [`all_reduce`](Self::all_reduce) and then
    /// [`add_rms_norm`](Self::add_rms_norm), and a token's do not depend on the other tokens. Only
    /// `input` is shared: the other buffers may be of either kind, and differ between ranks.
    fn all_reduce_rms_norm[T: NormElement](
        input: impl Into<Input<'a, T>>,
        residual: impl Into<Output<'a, T>>,
        weight: impl Into<Input<'a, T>>,
        epsilon: f32,
        output: impl Into<Normed<'a, T>>
    ), has_peers: true = |calls|
        calls.normalise(true, Operands::new(input.into(), residual.into(), weight.into(), output.into()), epsilon);

    /// The steps of [`all_reduce_rms_norm`](Self::all_reduce_rms_norm) after the sum, on this rank alone.
    ///
    /// `residual` becomes `r = input + residual`, rounded to `T`. The output is
    /// `r * weight / sqrt(mean(r²) + epsilon)`, computed in `f32` and rounded once.
    ///
    /// Ranks that share a GPU make the first call for each type together, as it loads the kernel.
    fn add_rms_norm[T: NormElement](
        input: impl Into<Input<'a, T>>,
        residual: impl Into<Output<'a, T>>,
        weight: impl Into<Input<'a, T>>,
        epsilon: f32,
        output: impl Into<Normed<'a, T>>
    ), has_peers: false = |calls|
        calls.normalise(false, Operands::new(input.into(), residual.into(), weight.into(), output.into()), epsilon);

    /// Rank `i`'s `recv` gets the sum of block `i` of all ranks' `send`, times that rank's `scale`. The
    /// sum and the product are in `f32`, and are rounded once to `U`; fp8 saturates. The ranks are in one node.
    fn reduce_scatter_scaled[T: ScaledElement, U: Element<Wide = f32> + Plain](
        send: impl Into<Input<'a, T>>,
        recv: impl Into<Output<'a, U>>,
        scale: f32
    ), has_peers: true = |calls| calls.scaled_sum(send.into(), recv.into(), scale);
}
