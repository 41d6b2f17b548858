//! A buffer whose kind a flag chooses.

use symfuse::{Communicator, Input, LocalBuffer, Output, Result, SymBuffer};
use symfuse_harness::round_trip::poison;
use symfuse_support::reference::Scalar;

pub enum Memory<T> {
    Window(SymBuffer<T>),
    Plain(LocalBuffer<T>),
}

impl<T: Scalar> Memory<T> {
    /// Only a plain one may differ in length between the ranks.
    pub fn new(comm: &Communicator, len: usize, is_window: bool) -> Result<Self> {
        if is_window && len > 0 { comm.alloc(len).map(Self::Window) } else { comm.alloc_local(len).map(Self::Plain) }
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Window(buffer) => buffer.len(),
            Self::Plain(buffer) => buffer.len(),
        }
    }

    pub fn input(&self) -> Input<'_, T> {
        match self {
            Self::Window(buffer) => buffer.into(),
            Self::Plain(buffer) => buffer.into(),
        }
    }

    pub fn output(&mut self) -> Output<'_, T> {
        match self {
            Self::Window(buffer) => buffer.into(),
            Self::Plain(buffer) => buffer.into(),
        }
    }

    pub fn read(&self) -> Result<Vec<T>> {
        match self {
            Self::Window(buffer) => buffer.read(),
            Self::Plain(buffer) => buffer.read(),
        }
    }

    pub fn write(&mut self, data: &[T]) -> Result<()> {
        match self {
            Self::Window(buffer) => buffer.write(data),
            Self::Plain(buffer) => buffer.write(data),
        }
    }

    pub fn poison(&mut self) -> Result<()> {
        self.write(&poison(self.len()))
    }
}
