//! The buffers of a dispatch and a combine. All are dense, in row-major order.

use symfuse_host::{Buffer, Input, Output, Plain};
use symfuse_kernels::{Element, ElementType};

use crate::Layout;

/// A type of ids and counts: `i32` or `i64`.
pub trait Integer: Plain + Sealed {}

pub trait Sealed {}

impl Sealed for i32 {}
impl Sealed for i64 {}
impl Integer for i32 {}
impl Integer for i64 {}

/// The experts that a rank's tokens pick.
#[derive(Debug)]
#[must_use]
pub struct Routes<'a> {
    pub(crate) ids: Buffer<'a>,
    pub(crate) weights: Option<Buffer<'a>>,
}

impl<'a> Routes<'a> {
    /// `ids` is `[tokens, top_k]`, and numbers the experts of all ranks. -1 drops a route.
    pub fn new<I: Integer>(ids: impl Into<Input<'a, I>>) -> Self {
        Self { ids: ids.into().named("ids"), weights: None }
    }

    /// A weight for each id. A dispatch takes them to the experts, and a combine by expert multiplies by them.
    pub fn weights(self, weights: impl Into<Input<'a, f32>>) -> Self {
        Self { weights: Some(weights.into().named("weights")), ..self }
    }
}

/// What a rank dispatches: `[tokens, hidden]`.
#[derive(Debug)]
#[must_use]
pub struct Tokens<'a> {
    pub(crate) rows: Buffer<'a>,
    pub(crate) element: ElementType,
    pub(crate) width: Option<usize>,
    pub(crate) scales: Scales<'a>,
}

#[derive(Debug)]
pub enum Scales<'a> {
    None,
    Chosen,
    /// With their number for each token.
    Given(Buffer<'a>, Option<usize>),
}

impl<'a> Tokens<'a> {
    /// They arrive bit for bit.
    pub fn new<T: Element + Plain>(tokens: impl Into<Input<'a, T>>) -> Self {
        Self { rows: tokens.into().named("tokens"), element: T::TYPE, width: None, scales: Scales::None }
    }

    /// They are rounded to e4m3 on the way, and arrive with a scale for each 128 elements: their largest magnitude over
    /// 448, and at least `f32::MIN_POSITIVE`. An element is multiplied by `1 / scale` in `f32`.
    pub fn quantise<T: Element + Plain>(tokens: impl Into<Input<'a, T>>) -> Self {
        Self { scales: Scales::Chosen, ..Self::new(tokens) }
    }

    /// They are quantised already, and arrive bit for bit with their `scales`, of which each has one for 128 elements.
    pub fn quantised<T: Element + Plain>(tokens: impl Into<Input<'a, T>>, scales: impl Into<Input<'a, f32>>) -> Self {
        Self { scales: Scales::Given(scales.into().named("scales"), None), ..Self::new(tokens) }
    }

    /// The same where each has `per_token` scales, or as many words of narrower ones.
    pub fn with_scales<T: Element + Plain>(
        tokens: impl Into<Input<'a, T>>,
        scales: impl Into<Input<'a, f32>>,
        per_token: usize,
    ) -> Self {
        Self { scales: Scales::Given(scales.into().named("scales"), Some(per_token)), ..Self::new(tokens) }
    }

    /// A token has this many elements rather than `hidden`, and no more bytes.
    pub fn width(self, width: usize) -> Self {
        Self { width: Some(width), ..self }
    }
}

/// Where a dispatch delivers. Rows that no token fills keep their contents.
#[derive(Debug)]
#[must_use]
pub struct Received<'a> {
    pub(crate) layout: Layout,
    pub(crate) element: ElementType,
    pub(crate) rows: Buffer<'a>,
    pub(crate) scales: Option<Buffer<'a>>,
    pub(crate) weights: Option<Buffer<'a>>,
    pub(crate) labels: Buffer<'a>,
    pub(crate) offsets: Buffer<'a>,
    pub(crate) counts: Buffer<'a>,
}

impl<'a> Received<'a> {
    /// `rows` is `[ranks, capacity, hidden]`, with any capacity from the most tokens that a rank has up to `max_tokens`.
    /// Row `[r, t]` gets token `t` of rank `r`, if that picks an expert here. `row_ids` is `[ranks, capacity, top_k]`, and
    /// gets each route's expert, counted from this rank's first, or -1.
    ///
    /// If these, and any weights and scales, are all in windows, the peers store straight to them.
    pub fn by_rank<T: Element + Plain>(rows: impl Into<Output<'a, T>>, row_ids: impl Into<Output<'a, i32>>) -> Self {
        let (rows, labels) = (rows.into().named("rows").spared(), row_ids.into().named("row_ids"));
        let (scales, weights, offsets, counts) = Default::default();
        Self { layout: Layout::ByRank, element: T::TYPE, rows, scales, weights, labels, offsets, counts }
    }

    /// Local expert `e` gets `counts[e]` rows from `offsets[e]` on, in the order of their ranks, tokens and picks. A last
    /// offset says where the rows end. `rows` may have any number that holds them, such as [`max_rows`](crate::Moe::max_rows).
    ///
    /// `origins` has a value for each row. It gets `(rank * max_tokens + token) * top_k + pick`, or -1 between two experts' rows.
    pub fn by_expert<T: Element + Plain>(
        rows: impl Into<Output<'a, T>>,
        counts: impl Into<Output<'a, i32>>,
        offsets: impl Into<Output<'a, i32>>,
        origins: impl Into<Output<'a, i32>>,
    ) -> Self {
        let (counts, offsets) = (counts.into().named("counts"), offsets.into().named("offsets"));
        let (rows, labels) = (rows.into().named("rows").spared(), origins.into().named("origins").spared());
        Self { layout: Layout::ByExpert, element: T::TYPE, rows, scales: None, weights: None, labels, offsets, counts }
    }

    /// Gets the routes' weights, laid out as `row_ids` or `origins` are, and zero where those are -1.
    pub fn weights(self, row_weights: impl Into<Output<'a, f32>>) -> Self {
        Self { weights: Some(row_weights.into().named("row_weights").spared()), ..self }
    }

    /// Gets each row's scales. Quantised tokens need it.
    pub fn scales(self, row_scales: impl Into<Output<'a, f32>>) -> Self {
        Self { scales: Some(row_scales.into().named("row_scales").spared()), ..self }
    }
}

/// What the experts have made of the rows, laid out as those were [received](Received). They have the type of the
/// [options](crate::MoeOptions::element), or are `f32` of a [`width`](Self::width) that fits.
#[derive(Debug)]
#[must_use]
pub struct Results<'a> {
    pub(crate) layout: Layout,
    pub(crate) element: ElementType,
    pub(crate) width: Option<usize>,
    pub(crate) rows: Buffer<'a>,
    pub(crate) labels: Buffer<'a>,
    pub(crate) offsets: Buffer<'a>,
}

impl<'a> Results<'a> {
    /// Each row is the weighted sum over its token's experts on this rank. If they are in a window, the peers load them there.
    pub fn by_rank<T: Element + Plain>(results: impl Into<Input<'a, T>>, row_ids: impl Into<Input<'a, i32>>) -> Self {
        let (rows, labels) = (results.into().named("results"), row_ids.into().named("row_ids"));
        Self { layout: Layout::ByRank, element: T::TYPE, width: None, rows, labels, offsets: Buffer::default() }
    }

    /// Each row is one expert's result.
    pub fn by_expert<T: Element + Plain>(
        results: impl Into<Input<'a, T>>,
        offsets: impl Into<Input<'a, i32>>,
        origins: impl Into<Input<'a, i32>>,
    ) -> Self {
        let (labels, offsets) = (origins.into().named("origins"), offsets.into().named("offsets"));
        Self {
            layout: Layout::ByExpert,
            element: T::TYPE,
            width: None,
            rows: results.into().named("results"),
            labels,
            offsets,
        }
    }

    /// A row has this many elements rather than `hidden`, and no more bytes. `top_k` of `f32` always fit.
    pub fn width(self, width: usize) -> Self {
        Self { width: Some(width), ..self }
    }
}
