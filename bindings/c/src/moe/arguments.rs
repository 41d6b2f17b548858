//! The buffers of a dispatch and a combine. The contract of every `unsafe` function is the header's.
//!
//! A buffer with no elements may be null, so a count or a flag says whether an optional one is there.

use std::ffi::c_void;

use symfuse_host::{Input, Output, Plain, Result, require};
use symfuse_moe::{Layout, Moe, Received, Results, Routes, Tokens};

use crate::codes::{DataType, element, is_int64, with_element};
use crate::fields::{flag, read_sized};

/// The experts that a rank's tokens pick. Start from SYMFUSE_MOE_ROUTES_INITIALIZER.
pub type MoeRoutes = MoeRoutesFields;

// Later versions may only add fields to these three, and must accept each earlier size.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct MoeRoutesFields {
    pub size: usize,
    /// How many this rank has in this call. Ranks may differ, and may have none.
    pub tokens: usize,
    /// [tokens, topK]. They number the experts of all ranks, and -1 drops a route.
    pub ids: *const c_void,
    /// One for each id. A dispatch takes them to the experts, and a combine by expert multiplies by them.
    pub weights: *const f32,
    /// symfuseInt32 at first, or symfuseInt64.
    pub id_type: DataType,
    /// 1 if there are `weights`, on a rank with no tokens too. A combine by rank takes none.
    pub has_weights: u32,
}

/// What a rank dispatches. Start from SYMFUSE_MOE_TOKENS_INITIALIZER.
pub type MoeTokens = MoeTokensFields;

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct MoeTokensFields {
    pub size: usize,
    /// [tokens, width], with as many tokens as the routes have.
    pub data: *const c_void,
    /// [tokens, scalesPerToken], for tokens that are quantised already.
    pub scales: *const f32,
    /// Zero means `hidden`. A token and its scales have no more bytes than were set up.
    pub width: usize,
    /// Zero if there are no `scales`. Narrower ones count by their words of four bytes.
    pub scales_per_token: usize,
    /// symfuseBfloat16 at first. Tokens of any type arrive bit for bit.
    pub data_type: DataType,
    /// 1 rounds tokens of the options' type to symfuseFloat8e4m3 on the way, with (width + 127) / 128 scales each.
    pub quantise: u32,
}

/// Where a dispatch delivers, and where a combine finds the experts' results. Start from SYMFUSE_MOE_ROWS_INITIALIZER.
/// The other layout's fields are ignored, and a combine ignores the scales, the weights and the counts.
/// By rank, if all that a call uses is in windows, the peers store to it and load from it with no copy.
pub type MoeRows = MoeRowsFields;

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct MoeRowsFields {
    pub size: usize,
    /// How many there is room for, as from symfuseMoeGetRows. By rank it is the same on all ranks, and each rank's
    /// tokens have an equal run.
    pub rows: usize,
    /// [rows, width]. Rows that no token fills keep their contents.
    pub data: *mut c_void,
    /// [rows, scalesPerRow].
    pub scales: *mut f32,
    /// The routes' weights, laid out as `rowIds` or `origins` are, and zero where those are -1.
    pub weights: *mut f32,
    /// By rank, [rows, topK]: each route's expert, counted from this rank's first, or -1.
    pub row_ids: *mut i32,
    /// By expert, one for each row: (rank * maxTokens + token) * topK + pick, or -1 between two experts' rows.
    pub origins: *mut i32,
    /// By expert: how many rows each local expert has.
    pub counts: *mut i32,
    /// By expert: where each local expert's rows start, and then where the rows end.
    pub offsets: *mut i32,
    /// Zero means `hidden`.
    pub width: usize,
    /// As many as a token arrives with.
    pub scales_per_row: usize,
    /// symfuseBfloat16 at first. It is the type that the tokens arrive as. Results have the options' type, or are
    /// symfuseFloat32 of a width that takes no more bytes.
    pub data_type: DataType,
    /// 1 if there are `weights`.
    pub has_weights: u32,
}

/// `rows` rows of `width`. A call refuses a length that has saturated.
pub unsafe fn input<'a, T: Plain>(address: *const T, rows: usize, width: usize) -> Input<'a, T> {
    // SAFETY: see the module's contract.
    unsafe { Input::from_raw(address as u64, rows.saturating_mul(width)) }
}

/// The same, to write.
pub unsafe fn output<'a, T: Plain>(address: *mut T, rows: usize, width: usize) -> Output<'a, T> {
    // SAFETY: see the module's contract.
    unsafe { Output::from_raw(address as u64, rows.saturating_mul(width)) }
}

pub fn width_or_hidden(width: usize, moe: &Moe) -> usize {
    if width == 0 { moe.shape().hidden } else { width }
}

/// Refuses a buffer that the call would silently leave out.
fn check_announced(name: &str, address: *const f32, field: &str, is_announced: bool) -> Result<bool> {
    require!(is_announced || address.is_null(), "`{name}` is set, and `{field}` is 0; change one of them");
    Ok(is_announced)
}

impl MoeRoutes {
    /// It also tells the number of tokens.
    pub unsafe fn read<'a>(routes: *const Self, moe: &Moe) -> Result<(Routes<'a>, usize)> {
        // SAFETY: see the module's contract. Any bits are routes.
        unsafe {
            let Self { tokens, ids, weights, id_type, has_weights, .. } = read_sized("routes", routes, "MOE_ROUTES")?;
            let (top_k, has_weights) = (moe.shape().top_k, flag("routes->hasWeights", has_weights)?);
            let mut routes = match is_int64("routes->idType", id_type)? {
                true => Routes::new(input::<i64>(ids.cast(), tokens, top_k)),
                false => Routes::new(input::<i32>(ids.cast(), tokens, top_k)),
            };
            if check_announced("routes->weights", weights, "hasWeights", has_weights)? {
                routes = routes.weights(input(weights, tokens, top_k));
            }
            Ok((routes, tokens))
        }
    }
}

impl MoeTokens {
    pub unsafe fn read<'a>(tokens: *const Self, count: usize, moe: &Moe) -> Result<Tokens<'a>> {
        // SAFETY: see the module's contract. Any bits are tokens.
        unsafe {
            let Self { data, scales, width, scales_per_token, data_type, quantise, .. } =
                read_sized("tokens", tokens, "MOE_TOKENS")?;
            let (width, quantises) = (width_or_hidden(width, moe), flag("tokens->quantise", quantise)?);
            let has_scales = check_announced("tokens->scales", scales, "scalesPerToken", scales_per_token > 0)?;
            require!(
                !(quantises && has_scales),
                "`tokens->quantise` is 1, and tokens with scales are quantised already; set it or `scalesPerToken` to 0"
            );
            with_element!(element(data_type)?, T => {
                let data = input::<T>(data.cast(), count, width);
                let tokens = match (quantises, has_scales) {
                    (true, _) => Tokens::quantise(data),
                    (_, true) => Tokens::with_scales(data, input(scales, count, scales_per_token), scales_per_token),
                    _ => Tokens::new(data),
                };
                Ok(tokens.width(width))
            })
        }
    }
}

impl MoeRows {
    pub unsafe fn read(name: &str, rows: *const Self, moe: &Moe) -> Result<Self> {
        // SAFETY: see the module's contract. Any bits are rows.
        let rows = unsafe { read_sized(name, rows, "MOE_ROWS") }?;
        Ok(Self { width: width_or_hidden(rows.width, moe), ..rows })
    }

    pub unsafe fn received<'a>(self, moe: &Moe) -> Result<Received<'a>> {
        let (Self { rows, data, scales, weights, width, scales_per_row, .. }, experts) =
            (self, moe.local_experts().len());
        let routes_per_row = if moe.layout() == Layout::ByRank { moe.shape().top_k } else { 1 };
        // SAFETY: see the module's contract.
        unsafe {
            let mut received = with_element!(element(self.data_type)?, T => {
                let data = output::<T>(data.cast(), rows, width);
                Ok(match moe.layout() {
                    Layout::ByRank => Received::by_rank(data, output(self.row_ids, rows, routes_per_row)),
                    Layout::ByExpert => {
                        let (counts, offsets) = (output(self.counts, experts, 1), output(self.offsets, experts + 1, 1));
                        Received::by_expert(data, counts, offsets, output(self.origins, rows, 1))
                    }
                })
            })?;
            let has_weights = flag("received->hasWeights", self.has_weights)?;
            if check_announced("received->weights", weights, "hasWeights", has_weights)? {
                received = received.weights(output(weights, rows, routes_per_row));
            }
            if check_announced("received->scales", scales, "scalesPerRow", scales_per_row > 0)? {
                received = received.scales(output(scales, rows, scales_per_row));
            }
            Ok(received)
        }
    }

    pub unsafe fn results<'a>(self, moe: &Moe) -> Result<Results<'a>> {
        let (Self { rows, data, width, row_ids, origins, offsets, .. }, experts) = (self, moe.local_experts().len());
        // SAFETY: see the module's contract.
        unsafe {
            with_element!(element(self.data_type)?, T => {
                let data = input::<T>(data.cast(), rows, width);
                let results = match moe.layout() {
                    Layout::ByRank => Results::by_rank(data, input(row_ids, rows, moe.shape().top_k)),
                    Layout::ByExpert => Results::by_expert(data, input(offsets, experts + 1, 1), input(origins, rows, 1)),
                };
                Ok(results.width(width))
            })
        }
    }
}
