//! The orders and scopes of PTX's memory model.

/// What an [`Atomic`](crate::Atomic) access or a [`fence`](crate::fence) orders. A load uses only the acquiring half
/// of an order, and a store only the releasing half.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// Nothing else.
    Relaxed,
    /// What follows it comes after all that the value it reads has released.
    Acquire,
    /// It publishes what precedes it, to whoever acquires the value.
    Release,
    /// Both.
    AcqRel,
    /// Both, and all such accesses and fences have one order. So a load cannot overtake an earlier store.
    SeqCst,
}

/// The threads for which an access is atomic and ordered. The scopes of both sides must have both threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Those of this block.
    Block,
    /// Those of this rank, in any kernel.
    Gpu,
    /// Those of all ranks, and the host.
    System,
}

impl Order {
    /// Whether it acquires, and whether it releases.
    #[inline(always)]
    pub(crate) const fn halves(self) -> [bool; 2] {
        match self {
            Self::Relaxed => [false, false],
            Self::Acquire => [true, false],
            Self::Release => [false, true],
            Self::AcqRel | Self::SeqCst => [true, true],
        }
    }
}

/// Where an access goes, whether it acquires and releases, and its scope.
#[derive(Clone, Copy)]
pub struct Strong {
    pub address: u64,
    pub halves: [bool; 2],
    pub scope: Scope,
}
