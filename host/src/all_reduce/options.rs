//! What a caller can choose about an all-reduce.

/// How an all-reduce combines the ranks' values. `symfuse_kernels` says what each does with NaN.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReduceOp {
    /// The sum. Integers wrap.
    #[default]
    Sum,
    /// The product. Integers wrap.
    Product,
    /// The smallest value.
    Min,
    /// The largest value.
    Max,
}

/// Which kernel does an all-reduce.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Algorithm {
    /// [`OneShot`](Self::OneShot), [`TwoShot`](Self::TwoShot) or [`Pull`](Self::Pull), by each
    /// call's size. All three fold the ranks in order, so they give the same bits.
    #[default]
    Lsa,
    /// Each rank pushes all its data to all ranks, with no barrier. It suits the smallest messages.
    OneShot,
    /// Each rank is pushed a share, reduces it and pushes the result back, with no barrier.
    TwoShot,
    /// Between two barriers, each rank loads a share from all ranks and stores the result to them.
    /// It moves the fewest bytes.
    Pull,
    /// The NVLink switch adds and copies. It only sums, in no stated order.
    Multimem,
    /// `ncclAllReduce` on the same buffers, with NCCL's rounding, grid and lack of a timeout. It
    /// may wait on the host, so each rank needs a thread of its own.
    Nccl,
}

/// The settings of an [`AllReduce`](crate::AllReduce).
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct AllReduceOptions {
    pub(super) op: ReduceOp,
    pub(super) algorithm: Algorithm,
    pub(super) blocks: Option<u32>,
    pub(super) threads: Option<u32>,
}

impl AllReduceOptions {
    /// An LSA sum, with the algorithm and the grid that suit each call's size.
    pub fn new() -> Self {
        Self { op: ReduceOp::Sum, algorithm: Algorithm::Lsa, blocks: None, threads: None }
    }

    /// The operator.
    pub fn op(self, op: ReduceOp) -> Self {
        Self { op, ..self }
    }

    /// The kernel.
    pub fn algorithm(self, algorithm: Algorithm) -> Self {
        Self { algorithm, ..self }
    }

    /// Launches this many blocks on each rank, whatever the size.
    pub fn blocks(self, blocks: u32) -> Self {
        Self { blocks: Some(blocks), ..self }
    }

    /// The threads per block, from 1 to 1024, whatever the size. Above 512 there are too few registers for full speed.
    pub fn block_threads(self, threads: u32) -> Self {
        Self { threads: Some(threads), ..self }
    }
}

impl Default for AllReduceOptions {
    fn default() -> Self {
        Self::new()
    }
}
