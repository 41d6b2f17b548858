//! The buffers that a call takes.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use cudarc::driver::{CudaSlice, CudaView, CudaViewMut};

use super::borrowed;
use super::tracking::{InUse, Tracker, Tracking};
use crate::backend::rank::Rank;
use crate::common::signature::Location;
use crate::{Place, Plain, Result, Side, Stream, SymBuffer, SymView, SymViewMut, require};

/// A buffer to read: a [`SymBuffer`] or a view of one, a [`LocalBuffer`](crate::LocalBuffer), a cudarc slice or view, or a raw address.
pub struct Input<'a, T>(Buffer<'a>, PhantomData<&'a [T]>);

/// A buffer to write: a [`SymBuffer`] or a view of one, a [`LocalBuffer`](crate::LocalBuffer), a cudarc slice or view, or a raw address.
pub struct Output<'a, T>(Buffer<'a>, PhantomData<&'a mut [T]>);

/// An [`Input`] or an [`Output`] as a [call](crate::Executor::call) declares it. The default is an argument
/// that is left out.
#[derive(Default)]
pub struct Buffer<'a> {
    name: &'static str,
    len: usize,
    item_bytes: usize,
    is_written: bool,
    /// Whether peers load from it, and store to it.
    pub(crate) is_shared: [bool; 2],
    /// Whether it is to be treated as a plain buffer.
    is_staged: bool,
    is_spared: bool,
    memory: Memory<'a>,
    tracker: Option<Tracker<'a>>,
}

#[derive(Default)]
enum Memory<'a> {
    /// Only cudarc tells its address.
    #[default]
    Tracked,
    InWindow(&'a Arc<Rank>, Place),
    Raw {
        address: u64,
        alignment: usize,
    },
}

macro_rules! operands {
    ($($operand:ident, is_written: $is_written:literal;)*) => {$(
        impl<'a, T: Plain> $operand<'a, T> {
            /// `len` elements at `address`. A call refuses an address that is null, misaligned or not its GPU's,
            /// and finds it in the windows that were [added](crate::Communicator::add_window).
            ///
            /// # Safety
            ///
            /// The memory has that length until the call has run, and the caller orders it with its other users.
            pub unsafe fn from_raw(address: u64, len: usize) -> Self {
                Self::new(Buffer { len, memory: Memory::Raw { address, alignment: align_of::<T>() }, ..Buffer::default() })
            }

            /// Declares it under the name that messages give it. Only this rank's kernels use it, unless that says more.
            pub fn named(self, name: &'static str) -> Buffer<'a> {
                Buffer { name, ..self.0 }
            }

            fn new(buffer: Buffer<'a>) -> Self {
                const { assert!(size_of::<T>() > 0, "an element needs a size") };
                Self(Buffer { item_bytes: size_of::<T>(), is_written: $is_written, ..buffer }, PhantomData)
            }
        }

        impl<T> fmt::Debug for $operand<'_, T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_tuple(stringify!($operand)).field(&self.0).finish()
            }
        }
    )*};
}

operands! {
    Input, is_written: false;
    Output, is_written: true;
}

impl<'a> Buffer<'a> {
    /// Peers load from it. All ranks then pass the same part of the same window, or plain buffers.
    #[must_use]
    pub fn loaded_by_peers(self) -> Self {
        Self { is_shared: [true, self.is_shared[1]], ..self }
    }

    /// Peers store to it, and all ranks pass it alike too. Unless they also load from it, the call writes all of it.
    #[must_use]
    pub fn stored_by_peers(self) -> Self {
        Self { is_shared: [self.is_shared[0], true], ..self }
    }

    /// It is to be treated as a plain buffer, even if it is in a window.
    #[must_use]
    pub fn staged(self) -> Self {
        Self { is_staged: true, ..self }
    }

    /// A failure does not poison it, because another output tells which of its elements are results.
    #[must_use]
    pub fn spared(self) -> Self {
        Self { is_spared: true, ..self }
    }

    /// Its argument's name.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// How many elements it has.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether it is a part of a [`SymBuffer`] that peers may use as it is.
    pub fn is_symmetric(&self) -> bool {
        matches!(self.memory, Memory::InWindow(..)) && !self.is_staged
    }

    fn in_window<T: Plain>(view: SymView<'a, T>, tracker: Option<Tracker<'a>>) -> Self {
        let (memory, SymView { len, is_staged, .. }) = (Memory::InWindow(view.rank, Place::of(view)), view);
        Self { len, is_staged, memory, tracker, ..Self::default() }
    }

    pub(crate) fn is_tracked(&self) -> bool {
        self.tracker.as_ref().is_some_and(|tracker| tracker.home().is_some())
    }

    /// Checks and finds it, and has the call's stream wait for its other users until the guard is dropped.
    pub(crate) fn acquire<'b>(
        &'b mut self,
        rank: &'b Arc<Rank>,
        stream: Option<Stream<'_>>,
        tracking: Option<&'b Tracking<'b>>,
    ) -> Result<(Side, Option<InUse<'b>>)> {
        let Self { name, len, item_bytes, is_written, is_shared, is_staged, is_spared, .. } = *self;
        require!(is_written || !is_shared[1], "`{name}` is an `Input`, and peers store to it; make it an `Output`");
        let known = match self.memory {
            Memory::Tracked => None,
            Memory::InWindow(owner, place) => {
                require!(
                    Arc::ptr_eq(owner, rank),
                    "`{name}` belongs to another rank or communicator; pass this rank's own"
                );
                Some(Place { shared: place.shared.filter(|_| !is_staged), ..place })
            }
            Memory::Raw { address, alignment } => {
                let place = borrowed::find(rank, name, address, [len, item_bytes, alignment], stream)?;
                Some(if is_staged { Place::plain(place.address) } else { place })
            }
        };
        let tracked = self.tracker.as_mut().map(|tracker| tracker.acquire(rank, name, tracking));
        let (address, in_use) = tracked.transpose()?.unwrap_or_default();
        let place = known.unwrap_or(Place::plain(address));
        let is_staged = is_shared != [false; 2] && len > 0 && !place.is_symmetric();
        let is_read = !is_written || is_shared[0];
        let (len, item_bytes) = (len as u64, item_bytes as u64);
        let is_poisoned = is_written && !is_spared;
        Ok((Side { name, place, chunks: 1, len, item_bytes, is_staged, is_read, is_written, is_poisoned }, in_use))
    }
}

impl Place {
    pub(crate) fn of<T: Plain>(view: SymView<'_, T>) -> Self {
        if view.registration.is_plain() {
            return Self::plain(view.address());
        }
        let number = view.registration.number;
        let location = Location { offset: view.byte_offset(), number, identity: number.into() };
        Self { address: view.address(), shared: Some(view.sym_ptr().cast()), location: Some(location) }
    }
}

macro_rules! cudarc_buffers {
    ($($type:ty $(, $writable:ident)?;)*) => {$(
        impl<'a, T: Plain> From<&'a $type> for Input<'a, T> {
            fn from(memory: &'a $type) -> Self {
                Self::new(Buffer { len: memory.len(), tracker: Some(Tracker::Read(memory)), ..Buffer::default() })
            }
        }

        $(impl<'a, T: Plain> From<&'a mut $type> for $writable<'a, T> {
            fn from(memory: &'a mut $type) -> Self {
                Self::new(Buffer { len: memory.len(), tracker: Some(Tracker::Write(memory)), ..Buffer::default() })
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
        Self::new(Buffer::in_window(view, view.cuda_slice.map(|slice| Tracker::Read(slice))))
    }
}

impl<'a, T: Plain> From<&'a SymBuffer<T>> for Input<'a, T> {
    fn from(buffer: &'a SymBuffer<T>) -> Self {
        SymView::from(buffer).into()
    }
}

impl<'a, T: Plain> From<SymViewMut<'a, T>> for Output<'a, T> {
    fn from(SymViewMut { view, cuda_slice }: SymViewMut<'a, T>) -> Self {
        Self::new(Buffer::in_window(view, cuda_slice.map(|slice| Tracker::Write(slice))))
    }
}

impl<'a, T: Plain> From<&'a mut SymBuffer<T>> for Output<'a, T> {
    fn from(buffer: &'a mut SymBuffer<T>) -> Self {
        SymViewMut::from(buffer).into()
    }
}

impl fmt::Debug for Buffer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("name", &self.name).field("len", &self.len).finish_non_exhaustive()
    }
}
