//! The buffers that a collective takes.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use cudarc::driver::{CudaSlice, CudaStream, CudaView, CudaViewMut};
use symfuse_kernels::SymPtr;

use super::tracking::{InUse, Tracker, Tracking};
use crate::buffer::Registration;
use crate::error::require;
use crate::gpu::Stream;
use crate::rank::Rank;
use crate::signature::{Location, Spot};
use crate::{Plain, Result, SymBuffer, SymView, SymViewMut};

/// A buffer to read: a [`SymBuffer`] or a view of one, or a cudarc slice or view.
pub struct Input<'a, T>(pub(super) Buffer<'a>, PhantomData<&'a [T]>);

/// A buffer to write: a [`SymBuffer`] or a view of one, or a cudarc slice or view.
///
/// Host memory, another element type than the input's, and the input itself do not compile:
///
/// ```compile_fail,E0277
/// # use symfuse_host::*;
/// # fn refused(collectives: &Collectives, floats: &SymBuffer<f32>) -> Result<()> {
/// collectives.all_gather(floats, &mut vec![0f32; 8])
/// # }
/// ```
///
/// ```compile_fail,E0277
/// # use symfuse_host::*;
/// # fn refused(collectives: &Collectives, floats: &SymBuffer<f32>, integers: &mut SymBuffer<i32>) -> Result<()> {
/// collectives.all_gather(floats, integers)
/// # }
/// ```
///
/// ```compile_fail,E0502
/// # use symfuse_host::*;
/// # fn refused(collectives: &Collectives, data: &mut SymBuffer<f32>) -> Result<()> {
/// collectives.all_to_all(&*data, &mut *data)
/// # }
/// ```
pub struct Output<'a, T>(pub(super) Buffer<'a>, PhantomData<&'a mut [T]>);

/// A buffer, whatever its type.
pub(super) struct Buffer<'a> {
    pub len: usize,
    placed: Option<Placed<'a>>,
    tracker: Option<Tracker<'a>>,
}

/// Memory whose place is known without asking cudarc.
struct Placed<'a> {
    rank: &'a Arc<Rank>,
    place: Place,
}

/// Where a buffer is, for the length of one call.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub address: u64,
    /// The same memory through its window, if peers may use it there.
    pub shared: Option<SymPtr<u8>>,
    pub window: Option<WindowName>,
}

/// A window, as the ranks compare it.
#[derive(Clone, Copy)]
pub(super) struct WindowName {
    pub start: u64,
    pub number: u32,
    /// See [`Location`].
    pub identity: u64,
}

impl<'a> Buffer<'a> {
    fn in_window<T: Plain>(view: SymView<'a, T>, tracker: Option<Tracker<'a>>) -> Self {
        Self { tracker, ..Self::at(view.rank(), Place::of(view), view.len()) }
    }

    pub fn at(rank: &'a Arc<Rank>, place: Place, len: usize) -> Self {
        Self { len, placed: Some(Placed { rank, place }), tracker: None }
    }

    pub fn input<T>(self) -> Input<'a, T> {
        Input(self, PhantomData)
    }

    pub fn output<T>(self) -> Output<'a, T> {
        Output(self, PhantomData)
    }

    pub fn belongs_to(&self, rank: &Arc<Rank>, name: &str) -> Result<()> {
        if let Some(placed) = &self.placed {
            require!(
                Arc::ptr_eq(placed.rank, rank),
                "{name} belongs to another rank or communicator; pass this rank's own"
            );
        } else if let Some(home) = self.home() {
            let gpu = rank.gpu("a cudarc buffer")?;
            let (context, own) = (home.context(), gpu.context());
            require!(
                gpu.partition(Stream::Cudarc(home)).is_ok(),
                "{name} is on GPU {} and this rank is on GPU {}; allocate it in that GPU's primary context",
                context.ordinal(),
                own.ordinal(),
            );
        }
        Ok(())
    }

    /// See [`Tracker::acquire`].
    pub fn acquire<'b>(
        &'b mut self,
        rank: &'b Rank,
        tracking: Option<Tracking<'b>>,
    ) -> Result<(Place, Option<InUse<'b>>)> {
        let tracked = self.tracker.as_mut().zip(rank.as_gpu());
        let (address, in_use) = tracked.map_or(Ok((0, None)), |(tracker, gpu)| tracker.acquire(gpu, tracking))?;
        Ok((self.placed.as_ref().map_or(Place::plain(address), |placed| placed.place), in_use))
    }

    pub fn home(&self) -> Option<&Arc<CudaStream>> {
        self.tracker.as_ref()?.home()
    }
}

impl Place {
    pub fn plain(address: u64) -> Self {
        Self { address, shared: None, window: None }
    }

    pub fn of<T: Plain>(view: SymView<'_, T>) -> Self {
        let shared = (!view.is_staged()).then(|| view.sym_ptr().cast());
        let Registration { address: start, number, .. } = *view.registration();
        Self { address: view.address(), shared, window: Some(WindowName { start, number, identity: number.into() }) }
    }

    /// A staged part of a window is a plain buffer to them.
    pub fn as_kernels_see_it(self) -> Self {
        Self { window: self.shared.and(self.window), ..self }
    }

    /// What the ranks compare. `drift` is how far past rank 0's place it lies by design, if it does.
    pub fn location(self, drift: Option<u64>) -> Location {
        let Some(WindowName { start, number, identity }) = self.window else {
            return Location { spot: Spot::PLAIN, window_identity: 0 };
        };
        let offset = self.address - start - drift.unwrap_or(0);
        Location { spot: Spot::in_window(number, offset, drift.is_some()), window_identity: identity }
    }

    /// The starts of two ranges, for each pairing of their mappings in which they overlap. Only unsafe
    /// code can make two buffers of one memory, as from a pointer into a window.
    pub fn overlaps(self, bytes: u64, other: Self, other_bytes: u64) -> impl Iterator<Item = [u64; 2]> {
        [[self.address, other.address], [self.local(), other.address], [self.address, other.local()]]
            .into_iter()
            .filter(move |&[own, others]| own < others + other_bytes && others < own + bytes)
    }

    /// The place `bytes` further on.
    pub fn at(self, bytes: u64) -> Self {
        Self { address: self.address + bytes, shared: self.shared.map(|place| place.add(bytes)), ..self }
    }

    /// The address for a kernel that also reaches the buffer through its window: one kernel uses one mapping.
    pub fn local(self) -> u64 {
        self.shared.map_or(self.address, |place| place.local() as u64)
    }
}

macro_rules! cudarc_buffers {
    ($($type:ty $(, $writable:ident)?;)*) => {$(
        impl<'a, T: Plain> From<&'a $type> for Input<'a, T> {
            fn from(memory: &'a $type) -> Self {
                Buffer { len: memory.len(), placed: None, tracker: Some(Tracker::Read(memory)) }.input()
            }
        }

        $(impl<'a, T: Plain> From<&'a mut $type> for $writable<'a, T> {
            fn from(memory: &'a mut $type) -> Self {
                Buffer { len: memory.len(), placed: None, tracker: Some(Tracker::Write(memory)) }.output()
            }
        })?
    )*};
}

cudarc_buffers! {
    CudaSlice<T>, Output;
    CudaViewMut<'_, T>, Output;
    CudaView<'_, T>;
}

impl<'a, T: Plain> From<SymView<'a, T>> for Input<'a, T> {
    fn from(view: SymView<'a, T>) -> Self {
        Buffer::in_window(view, view.cuda_slice().map(|slice| Tracker::Read(slice))).input()
    }
}

impl<'a, T: Plain> From<&'a SymBuffer<T>> for Input<'a, T> {
    fn from(buffer: &'a SymBuffer<T>) -> Self {
        SymView::from(buffer).into()
    }
}

impl<'a, T: Plain> From<SymViewMut<'a, T>> for Output<'a, T> {
    fn from(view: SymViewMut<'a, T>) -> Self {
        let (view, slice) = view.into_parts();
        Buffer::in_window(view, slice.map(|slice| Tracker::Write(slice))).output()
    }
}

impl<'a, T: Plain> From<&'a mut SymBuffer<T>> for Output<'a, T> {
    fn from(buffer: &'a mut SymBuffer<T>) -> Self {
        SymViewMut::from(buffer).into()
    }
}

impl<T> fmt::Debug for Input<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Input").field("len", &self.0.len).finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for Output<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Output").field("len", &self.0.len).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::collectives::moves::alone;

    #[test]
    fn an_overlap_is_found_through_either_mapping() {
        let window = Place { address: 1000, shared: Some(alone(5000)), window: None };
        let plain = Place::plain;
        for (address, found) in
            [(990, None), (991, Some(1000)), (1099, Some(1000)), (1100, None), (5099, Some(5000)), (5100, None)]
        {
            assert_eq!(window.overlaps(100, plain(address), 10).next(), found.map(|start| [start, address]));
            assert_eq!(plain(address).overlaps(10, window, 100).next(), found.map(|start| [address, start]));
        }
    }
}
