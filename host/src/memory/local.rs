//! A rank's own plain buffers.

use std::fmt;

use symfuse_kernels::{Slice, SliceMut};

use crate::backend::rank::Label;
use crate::{Backend, Communicator, Input, Output, Plain, Result, SymBuffer, SymView, SymViewMut, require};

/// A plain buffer, which only this rank's kernels reach. It is released as a [`SymBuffer`] is.
///
/// It is on both back ends what a cudarc slice is on a GPU. Kernels take it as a [`Slice`] or a [`SliceMut`], and
/// checked calls as an [`Input`] or an [`Output`].
pub struct LocalBuffer<T>(SymBuffer<T>);

impl Communicator {
    /// Allocates `len` zeroed elements on this rank. A [set-up call](crate#set-up-calls), in which the ranks' lengths
    /// may differ.
    ///
    /// # Errors
    ///
    /// If a rank is out of memory.
    #[track_caller]
    pub fn alloc_local<T: Plain>(&self, len: usize) -> Result<LocalBuffer<T>> {
        let (set_up, label) = (self.begin_set_up("alloc_local")?, Label::of::<T>("a plain buffer"));
        let memory = super::buffer::bytes_in::<T>(len).and_then(|bytes| self.rank.device.alloc_plain(bytes, label));
        Ok(LocalBuffer(SymBuffer::new(&self.rank, set_up.all_succeed(memory)?, len)))
    }

    /// The same on the CPU back end, with no wait for the other ranks.
    ///
    /// # Errors
    ///
    /// If it is out of memory, and on a GPU, where an allocation can hold up another rank's kernel.
    #[track_caller]
    pub fn alloc_simulated<T: Plain>(&self, len: usize) -> Result<LocalBuffer<T>> {
        require!(
            self.properties().backend == Backend::Cpu,
            "`alloc_simulated` is for the CPU back end; use `alloc_local`"
        );
        let (bytes, label) = (super::buffer::bytes_in::<T>(len)?, Label::of::<T>("a plain buffer"));
        // Ranks number their windows alike, so this one cannot count.
        Ok(LocalBuffer(SymBuffer::unnumbered(&self.rank, self.rank.device.alloc_plain(bytes, label)?, len)))
    }
}

impl<T: Plain> LocalBuffer<T> {
    /// How many elements it has.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Its address, for a [raw buffer](Input::from_raw).
    pub fn address(&self) -> u64 {
        self.0.address()
    }

    /// All of it, for this rank's kernels to read.
    pub fn as_slice(&self) -> Slice<T> {
        Slice::from_raw(self.0.address(), self.len() as u64)
    }

    /// All of it, for them to write too.
    pub fn as_slice_mut(&mut self) -> SliceMut<T> {
        SliceMut::from_raw(self.0.address(), self.len() as u64)
    }

    /// See [`SymView::read`].
    ///
    /// # Errors
    ///
    /// If a kernel of this rank has failed.
    #[track_caller]
    pub fn read(&self) -> Result<Vec<T>> {
        self.0.read()
    }

    /// See [`SymViewMut::write`].
    ///
    /// # Errors
    ///
    /// If the lengths differ, or a kernel of this rank has failed.
    #[track_caller]
    pub fn write(&mut self, data: &[T]) -> Result<()> {
        self.0.write(data)
    }
}

impl<'a, T: Plain> From<&'a LocalBuffer<T>> for Input<'a, T> {
    fn from(buffer: &'a LocalBuffer<T>) -> Self {
        SymView::from(&buffer.0).staged().into()
    }
}

impl<'a, T: Plain> From<&'a mut LocalBuffer<T>> for Output<'a, T> {
    fn from(buffer: &'a mut LocalBuffer<T>) -> Self {
        SymViewMut::from(&mut buffer.0).staged().into()
    }
}

impl<T: Plain> fmt::Debug for LocalBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LocalBuffer").field("rank", &self.0.rank.properties.rank).field("len", &self.len()).finish()
    }
}
