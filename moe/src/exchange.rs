//! What the ranks agree on in a dispatch or a combine, and the checks that the two share.

use std::sync::{MutexGuard, PoisonError};

use bytemuck::{Pod, Zeroable};
use symfuse_host::{Error, Result, Side, Signature, require};
use symfuse_kernels::ElementType;
use symfuse_moe_kernels::routes::{Integers, Routes};

use crate::inbox::slot_bytes;
use crate::{Layout, Moe};

/// The signature of a call, and of both halves of a split one.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Exchange {
    pub width: u32,
    /// The rows for each rank, in any call by rank but a split dispatch.
    pub capacity: u32,
    pub row_scales: u32,
    pub element: u8,
    pub is_combine: u8,
    pub is_split: u8,
    pub has_weights: u8,
}

impl Exchange {
    pub fn element(self) -> ElementType {
        ElementType::ALL[usize::from(self.element) % ElementType::ALL.len()]
    }

    pub fn row_bytes(self) -> u32 {
        self.width * self.element().bytes() as u32
    }

    fn name(self) -> &'static str {
        [["dispatch", "send_tokens"], ["combine", "send_results"]][usize::from(self.is_combine != 0)]
            [usize::from(self.is_split != 0)]
    }
}

impl Signature for Exchange {
    const NAME: &'static str = "moe";

    fn describe(&self, buffers: &str) -> String {
        let scales = if self.row_scales > 0 { format!(" with {} scales", self.row_scales) } else { String::new() };
        let weights = if self.has_weights != 0 { ", with weights" } else { "" };
        let capacity = if self.capacity > 0 { format!(", {} for each rank", self.capacity) } else { String::new() };
        format!("{}(rows of {} {}{scales}{capacity}{weights}{buffers})", self.name(), self.width, self.element().name())
    }

    fn difference(&self, other: &Self) -> &'static str {
        [
            (self.name() != other.name(), "operation"),
            (self.element != other.element, "type"),
            (self.width != other.width, "width"),
            (self.row_scales != other.row_scales, "scales"),
            (self.has_weights != other.has_weights, "weights"),
        ]
        .into_iter()
        .find_map(|(differs, what)| differs.then_some(what))
        .unwrap_or("capacity")
    }
}

/// Refuses a buffer that is not `rows` rows of `width`.
pub fn require_rows(side: Side, rows: u64, width: u32, what: &str) -> Result<()> {
    let (Side { name, len, .. }, wanted) = (side, u128::from(rows) * u128::from(width));
    require!(
        u128::from(len) == wanted,
        "`{name}` has {len} elements; it must have {wanted}, which is {width} for each of {rows} {what}"
    );
    Ok(())
}

/// How many rows of `width` a buffer has.
pub fn rows_in(name: &str, len: u64, width: u64, what: &str) -> Result<u64> {
    require!(
        len.is_multiple_of(width),
        "`{name}` has {len} elements; it must have a multiple of {width}, which is {what}"
    );
    Ok(len / width)
}

impl Moe {
    /// The signature for rows of this kind, if they fit a slot of the inbox.
    pub(crate) fn exchange(
        &self,
        element: ElementType,
        width: Option<usize>,
        scales: impl Fn(usize) -> usize,
    ) -> Result<Exchange> {
        let (width, room) = (width.unwrap_or(self.options.shape.hidden), self.inbox.slot_bytes);
        require!(width > 0, "the width is 0; it must be at least 1");
        let scales = scales(width);
        require!(
            width.max(scales) as u64 <= room && slot_bytes((width * element.bytes()) as u64, scales as u64) <= room,
            "a row of {width} {} and {scales} scales is more than the {room} bytes that were set up for one; raise `hidden`, \
             or state a wider element type",
            element.name(),
        );
        Ok(Exchange { width: width as u32, row_scales: scales as u32, element: element as u8, ..Zeroable::zeroed() })
    }

    pub(crate) fn require_layout(&self, layout: Layout) -> Result<()> {
        let own = self.options.layout;
        require!(
            layout == own,
            "these rows are {}, and the layout that was set up is {}; use one for both",
            layout.name(),
            own.name()
        );
        Ok(())
    }

    /// How many rows for each rank a buffer by rank has.
    pub(crate) fn capacity(&self, name: &str, len: u64, width: u32) -> Result<u32> {
        let (ranks, limit) = (self.channel.ranks, self.options.shape.max_tokens);
        let capacity = rows_in(name, len, u64::from(ranks) * u64::from(width), "a row for each rank")?;
        require!(
            capacity <= limit as u64,
            "`{name}` has {capacity} rows for each rank, and `max_tokens` is {limit}; pass a part of it, or raise that"
        );
        Ok(capacity as u32)
    }

    /// `capacity` is the room for each rank's tokens, if the call has one of its own.
    pub(crate) fn routes(&self, [ids, weights]: [Side; 2], has_weights: bool, capacity: Option<u32>) -> Result<Routes> {
        let (experts, rank) = (self.experts(), self.channel.rank);
        let tokens = rows_in(ids.name, ids.len, experts.top_k.into(), "`top_k`")?;
        let limits = [
            (Some(self.options.shape.max_tokens as u32), "`max_tokens` allows", "raise that"),
            (capacity, "the rows have room for from each rank", "pass more rows"),
        ];
        for (limit, what, mend) in limits.map(|(limit, what, mend)| (limit.unwrap_or(u32::MAX), what, mend)) {
            require!(
                tokens <= limit.into(),
                "rank {rank} has {tokens} tokens, so token {limit} is beyond the {limit} that {what}; {mend}, or split the batch"
            );
        }
        has_weights.then(|| require_rows(weights, tokens, experts.top_k, "tokens")).transpose()?;
        Ok(Routes {
            ids: Integers { address: ids.place.local(), len: ids.len as u32, item_bytes: ids.item_bytes as u32 },
            weights: weights.place.slice(weights.len).into(),
            experts,
            tokens: tokens as u32,
            is_by_expert: (self.options.layout == Layout::ByExpert).into(),
        })
    }

    /// It is held for a whole call, so another thread's does not come between the test and the launches.
    pub(crate) fn in_flight(&self) -> InFlight<'_> {
        InFlight(self.in_flight.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

/// The inbox holds one call's rows, from their sending to their receipt.
pub struct InFlight<'a>(MutexGuard<'a, Option<Exchange>>);

fn half(verb: &str, is_combine: bool) -> String {
    format!("`{verb}_{}`", if is_combine { "results" } else { "tokens" })
}

impl InFlight<'_> {
    pub fn require_none(&self) -> Result<()> {
        let Some(sent) = *self.0 else { return Ok(()) };
        let [send, receive] = ["send", "receive"].map(|verb| half(verb, sent.is_combine != 0));
        Err(Error::InvalidArgument(format!(
            "what {send} has sent is still in the inbox; call {receive} first, or give each overlapping batch a `Moe` of its own"
        )))
    }

    /// What has been sent, for its second half.
    pub fn sent(&self, is_combine: bool) -> Result<Exchange> {
        let [send, receive] = ["send", "receive"].map(|verb| half(verb, is_combine));
        let sent = self.0.filter(|sent| (sent.is_combine != 0) == is_combine);
        sent.ok_or_else(|| {
            Error::InvalidArgument(format!("there is nothing for {receive} to receive; call {send} first"))
        })
    }

    /// Follows a call that was enqueued.
    pub fn note(&mut self, exchange: Exchange, is_received: bool) {
        *self.0 = (!is_received).then_some(exchange);
    }
}
