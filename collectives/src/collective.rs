//! The shapes of the plain collectives.

/// A kind of collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each is a method of `Collectives`")]
pub enum Collective {
    AllReduce,
    Broadcast,
    Reduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    Gather,
    Scatter,
}

impl Collective {
    /// In their order.
    pub(crate) const NAMES: [&str; 8] =
        ["all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter", "all_to_all", "gather", "scatter"];

    /// Whether it has an operator.
    pub fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce | Self::ReduceScatter)
    }

    /// How many chunks its `send` and its `recv` have.
    pub fn chunks(self, ranks: u32) -> [u32; 2] {
        match self {
            Self::AllReduce | Self::Broadcast | Self::Reduce => [1, 1],
            Self::AllGather | Self::Gather => [1, ranks],
            Self::ReduceScatter | Self::Scatter => [ranks, 1],
            Self::AllToAll => [ranks, ranks],
        }
    }

    /// Whether each side is one chunk, which the ranks can share out and bring together again.
    pub(crate) fn has_two_shots(self) -> bool {
        matches!(self, Self::AllReduce | Self::Broadcast | Self::Reduce)
    }

    /// Whether only the root uses its `send`, and its `recv`.
    pub(crate) fn root_only(self) -> [bool; 2] {
        [matches!(self, Self::Broadcast | Self::Scatter), matches!(self, Self::Reduce | Self::Gather)]
    }

    /// Whether peers load from `send`, and store to `recv`, in a pull.
    pub(crate) fn shared_sides(self) -> [bool; 2] {
        match self {
            Self::AllReduce => [true, true],
            Self::Reduce | Self::ReduceScatter | Self::Gather => [true, false],
            Self::Broadcast | Self::AllGather | Self::AllToAll | Self::Scatter => [false, true],
        }
    }
}
