//! Parts of symmetric buffers.

use std::fmt;
use std::ops::{Bound, Range, RangeBounds};
use std::panic::Location;
use std::sync::{Arc, OnceLock};

use bytemuck::{CheckedBitPattern, NoUninit, Zeroable};
use cudarc::driver::CudaSlice;
use symfuse_kernels::{SymPtr, Window};

use super::tracking;
use crate::backend::rank::{Rank, Registration};
use crate::{Error, Result, require};

/// A type that buffers can hold: any `Pod` type, and others with no padding such as `bool` and `char`.
///
/// A type with padding or with no size does not compile:
///
/// ```compile_fail,E0277
/// # fn refused(comm: &symfuse_host::Communicator) {
/// comm.alloc::<(u8, u32)>(1);
/// # }
/// ```
///
/// ```compile_fail,E0080
/// # let world = symfuse_host::World::cpu(1, &Default::default()).unwrap();
/// world.ranks()[0].alloc::<()>(1);
/// ```
pub trait Plain: NoUninit + CheckedBitPattern + Zeroable + Send + Sync {}

impl<T: NoUninit + CheckedBitPattern + Zeroable + Send + Sync> Plain for T {}

/// A part of a [`SymBuffer`](crate::SymBuffer).
#[derive(Clone, Copy)]
pub struct SymView<'a, T> {
    pub(super) registration: &'a Registration,
    pub(super) rank: &'a Arc<Rank>,
    pub(super) cuda_slice: Option<&'a OnceLock<CudaSlice<T>>>,
    pub(super) start: usize,
    pub(super) len: usize,
    pub(super) is_staged: bool,
}

impl<'a, T: Plain> SymView<'a, T> {
    /// How many elements it has.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Its first element, for this rank's kernels.
    pub fn sym_ptr(&self) -> SymPtr<T> {
        bytemuck::must_cast::<_, Window>(self.registration.window).at_byte(self.byte_offset())
    }

    /// The same part, for calls to treat as a plain buffer. The ranks may then pass different
    /// parts, except where NCCL does the work, as it knows the window.
    #[must_use]
    pub fn staged(self) -> Self {
        Self { is_staged: true, ..self }
    }

    /// Waits for the communicator's stream, then copies this rank's elements to the host.
    ///
    /// # Errors
    ///
    /// If a kernel of this rank has failed, or has left bits that are no `T`.
    #[track_caller]
    pub fn read(&self) -> Result<Vec<T>> {
        let len = self.len;
        tracking::follow_writes(self.rank, self.cuda_slice.and_then(OnceLock::get));
        self.rank.synchronize()?;
        let mut data = Vec::<T>::new();
        data.try_reserve_exact(len)
            .map_err(|_| Error::Unsupported(format!("the host has no memory for {len} elements; read a slice")))?;
        // SAFETY: the view is inside live memory, this rank's kernels have ended, and the bytes
        // become elements only once they are known to be valid.
        unsafe {
            data.as_mut_ptr().write_bytes(0, len);
            let bytes = std::slice::from_raw_parts_mut(data.as_mut_ptr().cast::<u8>(), len * size_of::<T>());
            self.rank.device.read(self.address(), bytes, Location::caller())?;
            let name = std::any::type_name::<T>();
            require!(
                bytemuck::checked::try_cast_slice::<u8, T>(bytes).is_ok(),
                "the buffer holds bits that are no `{name}`; check what wrote to it"
            );
            data.set_len(len);
        }
        Ok(data)
    }

    /// A part of it.
    ///
    /// # Errors
    ///
    /// If `range` is not inside it.
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let Range { start, end } = resolve(&range, self.len)?;
        Ok(Self { start: self.start + start, len: end - start, ..self })
    }

    pub(crate) fn address(&self) -> u64 {
        self.registration.address + self.byte_offset()
    }

    pub(super) fn byte_offset(&self) -> u64 {
        (self.start * size_of::<T>()) as u64
    }
}

fn resolve(range: &impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    require!(start <= end && end <= len, "the range {start}..{end} is not inside the buffer's {len} elements");
    Ok(start..end)
}

impl<T> fmt::Debug for SymView<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SymView").field("start", &self.start).field("len", &self.len).finish_non_exhaustive()
    }
}

/// A part of a [`SymBuffer`](crate::SymBuffer) that may be written.
#[derive(Debug)]
pub struct SymViewMut<'a, T> {
    pub(super) view: SymView<'a, T>,
    pub(super) cuda_slice: Option<&'a mut OnceLock<CudaSlice<T>>>,
}

impl<'a, T: Plain> SymViewMut<'a, T> {
    /// The same part, for reading.
    pub fn as_view(&self) -> SymView<'_, T> {
        SymView { cuda_slice: self.cuda_slice.as_deref(), ..self.view }
    }

    /// A part of it, or with `..` all of it for one call.
    ///
    /// # Errors
    ///
    /// If `range` is not inside it.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<SymViewMut<'_, T>> {
        SymViewMut { view: self.view, cuda_slice: self.cuda_slice.as_deref_mut() }.into_slice(range)
    }

    /// The elements before `middle`, and the rest.
    ///
    /// # Errors
    ///
    /// If `middle` is beyond its end.
    pub fn split_at(self, middle: usize) -> Result<(Self, Self)> {
        let Self { view, cuda_slice } = self;
        let parts = [view.slice(..middle)?, view.slice(middle..)?];
        // Two parts cannot share cudarc's record.
        cuda_slice.map(|slice| tracking::hand_over(view.rank, slice)).transpose()?;
        Ok(parts.map(|view| Self { view, cuda_slice: None }).into())
    }

    /// See [`SymView::staged`].
    #[must_use]
    pub fn staged(self) -> Self {
        Self { view: self.view.staged(), ..self }
    }

    /// Waits for the communicator's stream, then copies `data` to this rank's elements.
    ///
    /// # Errors
    ///
    /// If the lengths differ, or a kernel of this rank has failed.
    #[track_caller]
    pub fn write(&mut self, data: &[T]) -> Result<()> {
        let (SymView { rank, len, .. }, address) = (self.view, self.view.address());
        require!(data.len() == len, "cannot write {} elements to {len}; slice the buffer to match", data.len());
        let origin = Location::caller();
        tracking::while_writing(rank, self.cuda_slice.as_deref_mut().and_then(OnceLock::get_mut), || {
            rank.synchronize()?;
            // SAFETY: the view is inside live memory, and this rank's kernels have ended.
            unsafe { rank.device.write(address, bytemuck::cast_slice(data), origin) }
        })
    }

    pub(crate) fn into_slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        Ok(Self { view: self.view.slice(range)?, ..self })
    }
}
