//! A mixture of experts' calls, on the communicator's stream or on another.

mod combine;
mod dispatch;
pub mod on_stream;

use symfuse_host::{Output, Plain, Result};
use symfuse_kernels::Element;

use crate::calls::combine::Sums;
use crate::{Moe, MoeCalls, Received, Results, Routes, Tokens};

/// Gives [`Moe`] and [`MoeCalls`] the same methods.
macro_rules! calls {
    ($($(#[$doc:meta])* fn $name:ident[$($generics:tt)*]($($parameter:ident: $type:ty),*) = |$calls:ident| $body:expr;)*) => {
        impl Moe {$(
            $(#[$doc])*
            ///
            /// # Errors
            ///
            /// See [those of all calls](Self#errors).
            pub fn $name<'a, $($generics)*>(&'a self, $($parameter: $type),*) -> Result<()> {
                self.on_stream(None).$name($($parameter),*)
            }
        )*}

        impl<'a> MoeCalls<'a> {$(
            #[doc = concat!("See [`Moe::", stringify!($name), "`].")]
            ///
            /// # Errors
            ///
            /// As there.
            pub fn $name<$($generics)*>(&self, $($parameter: $type),*) -> Result<()> {
                let $calls = self;
                $body
            }
        )*}
    };
}

calls! {
    /// Sends each token once to each rank that has one of its experts, and receives the peers'.
    fn dispatch[](tokens: Tokens<'a>, routes: Routes<'a>, received: Received<'a>) =
        |calls| calls.move_tokens(Some((tokens, routes)), Some(received));

    /// The first half of a [`dispatch`](Self::dispatch). It waits for no peer, and its buffers are free once it has run.
    fn send_tokens[](tokens: Tokens<'a>, routes: Routes<'a>) = |calls| calls.move_tokens(Some((tokens, routes)), None);

    /// The second half. Any other work may come between the two, but no other call of this `Moe`.
    fn receive_tokens[](received: Received<'a>) = |calls| calls.move_tokens(None, Some(received));

    /// Gives `output`, which is `[tokens, hidden]`, the sum of each token's results. The ids of `routes` are the dispatch's.
    ///
    /// By expert, each result is multiplied by its weight if `routes` has any. The terms are added in `f32` in the order
    /// of the token's picks, and the sum is rounded once. A token with no route gets zeros.
    fn combine[T: Element + Plain](results: Results<'a>, routes: Routes<'a>, output: impl Into<Output<'a, T>>) =
        |calls| calls.move_results(Some(results), Some(Sums::new(routes, output.into())));

    /// The first half of a [`combine`](Self::combine), as [`send_tokens`](Self::send_tokens) is of a dispatch.
    fn send_results[](results: Results<'a>) = |calls| calls.move_results(Some(results), None);

    /// The second half.
    fn receive_results[T: Element + Plain](routes: Routes<'a>, output: impl Into<Output<'a, T>>) =
        |calls| calls.move_results(None, Some(Sums::new(routes, output.into())));
}
