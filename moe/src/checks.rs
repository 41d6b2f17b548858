//! The checks that a dispatch and a combine share.

use bytemuck::Zeroable;
use symfuse_host::{Result, Side, require};
use symfuse_kernels::ElementType;
use symfuse_moe_kernels::routes::{Integers, Routes};

use crate::moe::exchange::Exchange;
use crate::moe::inbox::slot_bytes;
use crate::{Layout, Moe};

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
            (self.options.shape.max_tokens as u32, "`max_tokens` allows", "raise that"),
            (capacity.unwrap_or(u32::MAX), "the rows have room for from each rank", "pass more rows"),
        ];
        for (limit, what, mend) in limits {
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
}
