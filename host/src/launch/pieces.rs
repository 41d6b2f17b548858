//! Peers reach only symmetric memory, so any other buffer that they need goes through the staging
//! memory, a piece of each chunk at a time.

use std::array;

use symfuse_kernels::{Parts, SymPtr};

use super::staging::{ALIGNMENT, Staging};
use crate::{Error, Function, Grid, Launches, Place, Result, Side, require};

/// A kernel that moves [`Parts`] on one rank, and may change them on the way.
#[derive(Clone, Copy, Debug)]
pub struct Copier<'a> {
    /// The kernel.
    pub function: &'a Function<(Parts, u64)>,
    /// Its grid.
    pub grid: Grid,
    /// Its last argument.
    pub scalar: u64,
    /// The bytes in what it counts.
    pub item_bytes: u64,
}

/// How a call is [cut](Launches::in_pieces). The default serves most.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pieces<'a> {
    /// The most items of a chunk in one piece, if that is less than the staging memory allows.
    pub max_len: Option<u64>,
    /// What copies in, in place of the executor's own kernel and grid.
    pub copy_in: Option<Copier<'a>>,
    /// What copies out.
    pub copy_out: Option<Copier<'a>>,
}

/// The same run of items in each chunk of `N` sides.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Piece<const N: usize> {
    /// How many pieces came before.
    pub index: u64,
    /// Its first item's place in a chunk.
    pub start: u64,
    /// How many items it has.
    pub len: u64,
    /// Where it is in each side's first chunk: in the buffer itself, or in the staging memory.
    pub places: [Place; N],
    /// The bytes from there to the next chunk's.
    pub steps: [u64; N],
}

impl Launches<'_> {
    /// Has `launch` work on `sides`, which have as many items in each chunk. That takes one piece if none is
    /// staged, and none if they are empty. Staged pieces are copied in before it, and out after it.
    ///
    /// # Errors
    ///
    /// If the sides' lengths differ or the staging memory is too small, and that of `launch`.
    ///
    /// # Safety
    ///
    /// The sides lie in the call's buffers, and the copiers do what the executor's does. By the end of a
    /// piece's last kernel no peer uses the piece any more, as after a barrier's `sync`.
    pub unsafe fn in_pieces<const N: usize>(
        &self,
        sides: [Side; N],
        pieces: Pieces<'_>,
        mut launch: impl FnMut(Launches<'_>, Piece<N>) -> Result<()>,
    ) -> Result<()> {
        let total = sides.first().map_or(0, |side| side.len);
        let (staging, own) = self.stager()?;
        let mut longest = pieces.max_len.unwrap_or(u64::MAX).min(total).max(1);
        for Side { name, len, chunks, item_bytes, is_staged, .. } in sides {
            require!(len == total, "`{}` has {total} elements and `{name}` has {len}; they must match", sides[0].name);
            if is_staged {
                // Whole pieces keep the buffers' alignment.
                let room = staging.capacity(N, chunks) / item_bytes.max(1);
                longest = longest.min(if room >= ALIGNMENT { room / ALIGNMENT * ALIGNMENT } else { room });
            }
        }
        require!(longest > 0, "the staging memory has no room for these buffers; raise `staging_bytes`");
        let Some(last) = total.div_ceil(longest).checked_sub(1) else { return Ok(()) };

        let piece = |index: u64, is_in_buffers: bool| {
            let (start, slots) = (index * longest, staging.slots::<N>());
            let at = |side: usize| match sides[side] {
                Side { is_staged: true, item_bytes, .. } if !is_in_buffers => {
                    (slots[side], (longest * item_bytes).next_multiple_of(ALIGNMENT))
                }
                Side { place, item_bytes, .. } => (place.at(start * item_bytes), total * item_bytes),
            };
            let found: [_; N] = array::from_fn(at);
            Piece {
                index,
                start,
                len: longest.min(total - start),
                places: found.map(|at| at.0),
                steps: found.map(|at| at.1),
            }
        };
        let copy = |launches: Self, index: u64, is_inward: bool| {
            let Copier { function, grid, scalar, item_bytes } =
                if is_inward { pieces.copy_in } else { pieces.copy_out }.unwrap_or(own);
            let is_copied = |side: &Side| side.is_staged && if is_inward { side.is_read } else { side.is_written };
            sides.iter().enumerate().filter(|(_, side)| is_copied(side)).try_for_each(|(at, side)| {
                let (from, to) = (piece(index, is_inward), piece(index, !is_inward));
                let count = from.len * side.item_bytes / item_bytes;
                let parts = Parts {
                    from: from.places[at].local(),
                    from_step: from.steps[at],
                    to: SymPtr::local_only(to.places[at].local()),
                    to_step: to.steps[at],
                    count,
                    total: u64::from(side.chunks) * count,
                    parts: side.chunks,
                    flags: 0,
                };
                // SAFETY: the pieces are in the buffers and the slots. Peers use a slot only during a piece's kernels.
                unsafe { launches.launch_copy(function, grid, (parts, scalar)) }
            })
        };

        let late = self.staging(&sides);
        let early = Self { is_early: true, ..late };
        (0..=last).try_for_each(|index| {
            let launches = if index == last { late } else { early };
            copy(early, index, true)?;
            launch(launches, piece(index, false))?;
            copy(launches, index, false)
        })
    }

    /// Has `launch` work on `sides` of any lengths, in one piece. Each place's window ends where its side does. Staged
    /// sides are copied in before it and out after it, and lie one after another in the staging memory.
    ///
    /// # Errors
    ///
    /// If they do not fit there, and that of `launch`.
    ///
    /// # Safety
    ///
    /// As for [`in_pieces`](Self::in_pieces).
    pub unsafe fn in_one_piece<const N: usize>(
        &self,
        sides: [Side; N],
        launch: impl FnOnce(Launches<'_>, [Place; N]) -> Result<()>,
    ) -> Result<()> {
        let ((staging, copier), mut used) = (self.stager()?, 0);
        let places = sides.map(|side| {
            // Peers can name an empty side too.
            let place = if side.is_staged || side.bytes() == 0 { staging.slots::<1>()[0].at(used) } else { side.place };
            used += if side.is_staged { side.bytes().next_multiple_of(ALIGNMENT) } else { 0 };
            place.ending_after(side.bytes())
        });
        let staged = || sides.iter().zip(places).filter(|(side, _)| side.is_staged);
        require!(
            used <= staging.0.len() as u64,
            "staging `{}` takes {used} bytes, and there are {}; pass symmetric buffers, or raise `staging_bytes`",
            Vec::from_iter(staged().map(|(side, _)| side.name)).join("`, `"),
            staging.0.len(),
        );
        let copy = |launches: Self, side: &Side, [from, to]: [Place; 2]| {
            let (from, to, count) = (from.local(), SymPtr::local_only(to.local()), side.bytes());
            let parts = Parts { from, from_step: 0, to, to_step: 0, count, total: count, parts: 1, flags: 0 };
            // SAFETY: both are of the side's length. Peers use the staging memory only during the kernels of `launch`.
            unsafe { launches.launch_copy(copier.function, copier.grid, (parts, 0)) }
        };
        let late = self.staging(&sides);
        let early = Self { is_early: true, ..late };
        staged().filter(|(side, _)| side.is_read).try_for_each(|(side, slot)| copy(early, side, [side.place, slot]))?;
        launch(late, places)?;
        staged().filter(|(side, _)| side.is_written).try_for_each(|(side, slot)| copy(late, side, [slot, side.place]))
    }

    /// The staging memory, and the executor's own way to copy.
    fn stager(&self) -> Result<(&Staging, Copier<'_>)> {
        let no_staging = || Error::Unsupported("an executor for NCCL alone has no staging memory".to_owned());
        let ((staging, function), rank) =
            (self.executor().staging.as_ref().ok_or_else(no_staging)?, &self.executor().rank);
        let grid = Grid::new(rank.properties.multiprocessors.min(64), rank.device.helper_threads()).barriers(0);
        Ok((staging, Copier { function, grid, scalar: 0, item_bytes: 1 }))
    }
}
