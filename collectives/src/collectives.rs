//! One rank's collectives.

use std::fmt;

use symfuse_collective_kernels::dense;
use symfuse_host::{Executor, Properties};
use symfuse_kernels::{ElementType, ReduceOp};

use crate::lsa::Lsa;
use crate::{Algorithm, BufferKind, Collective, Plan, tuning};

/// The collectives of one rank.
///
/// All ranks make the same calls in the same order, with the same types, lengths, operators and
/// roots. Where one passes a symmetric buffer, all pass the same part of the same buffer; the one
/// buffer of an in-place call counts, on every rank. Ranks that disagree fail with
/// [`RanksDisagree`](symfuse_host::Error::RanksDisagree). A buffer of `n` chunks is
/// cut into `n` equal parts, one for each rank.
///
/// Calls only enqueue, and the first one of each kind and type loads its kernels. They can be
/// [captured](symfuse_host::Communicator::capture).
///
/// # Checks
///
/// A call is refused, and writes nothing, if the lengths do not fit, the root is no rank, a buffer or
/// the stream is another rank's or GPU's, two buffers overlap, or an earlier kernel has failed. If all
/// ranks' calls are refused they can go on. Otherwise those that made theirs fail, and name a rank that did not.
/// After a refused `send` or `recv`, the rank's later ones are refused until a [`host_barrier`](symfuse_host::Communicator::host_barrier).
///
/// Host memory, another element type than the input's, and the input itself as the output do not compile:
///
/// ```compile_fail,E0277
/// # use {symfuse_collectives::*, symfuse_host::*};
/// # fn refused(collectives: &Collectives, floats: &SymBuffer<f32>) -> Result<()> {
/// collectives.all_gather(floats, &mut vec![0f32; 8])
/// # }
/// ```
///
/// ```compile_fail,E0277
/// # use {symfuse_collectives::*, symfuse_host::*};
/// # fn refused(collectives: &Collectives, floats: &SymBuffer<f32>, integers: &mut SymBuffer<i32>) -> Result<()> {
/// collectives.all_gather(floats, integers)
/// # }
/// ```
///
/// ```compile_fail,E0502
/// # use {symfuse_collectives::*, symfuse_host::*};
/// # fn refused(collectives: &Collectives, data: &mut SymBuffer<f32>) -> Result<()> {
/// collectives.all_to_all(&*data, &mut *data)
/// # }
/// ```
pub struct Collectives {
    pub(crate) executor: Executor,
    /// `None` if no call can use symfuse's kernels.
    pub(crate) lsa: Option<Lsa>,
    pub(crate) properties: Properties,
    pub(crate) algorithm: Algorithm,
}

impl Collectives {
    /// The algorithm that was asked for, or [`Algorithm::Nccl`] if [`or_nccl`](crate::CollectiveOptions::or_nccl) took effect
    /// or each node has one rank.
    pub fn algorithm(&self) -> Algorithm {
        self.algorithm
    }

    /// What a call on symmetric buffers with chunks of `bytes` launches. `None` if NCCL does all of it.
    /// A reduction is taken to be a sum of `f32`.
    pub fn plan(&self, collective: Collective, bytes: usize) -> Option<Plan> {
        self.plan_for(collective, BufferKind::Symmetric, bytes, ReduceOp::Sum, ElementType::F32)
    }

    /// The same for any kind of buffer, operator and type. A `PreMulSum` is a sum of plain buffers.
    pub fn plan_for(
        &self,
        collective: Collective,
        kind: BufferKind,
        bytes: usize,
        op: ReduceOp,
        element: ElementType,
    ) -> Option<Plan> {
        self.lsa_for(collective).map(|lsa| lsa.plan(collective, kind, bytes as u64, dense(op, element).is_some()))
    }

    /// Whether a call with chunks of `bytes` is expected to be quicker than NCCL's own on the same buffers: by the times in
    /// the [tuning file](crate::CollectiveOptions::tuning_file), or else by the built-in table. All ranks get the same answer.
    pub fn beats_nccl(&self, collective: Collective, kind: BufferKind, bytes: usize) -> bool {
        self.lsa_for(collective).filter(|lsa| lsa.nodes == 1).is_some_and(|lsa| {
            let measured =
                lsa.measured.as_ref().and_then(|measured| measured.beats_nccl(collective, kind, bytes as u64));
            measured.unwrap_or_else(|| tuning::beats_nccl(lsa.limits, collective, kind, bytes as u64))
        })
    }

    /// `None` if NCCL does all of it.
    pub(crate) fn lsa_for(&self, collective: Collective) -> Option<&Lsa> {
        let has_hierarchy =
            matches!(collective, Collective::AllReduce | Collective::ReduceScatter | Collective::AllGather);
        self.lsa.as_ref().filter(|lsa| self.algorithm != Algorithm::Nccl && (lsa.nodes == 1 || has_hierarchy))
    }

    /// The GPU memory that it holds on this rank. By default that is less than 64 MiB.
    pub fn scratch_bytes(&self) -> usize {
        self.executor.scratch_bytes() + self.lsa.as_ref().map_or(0, |lsa| lsa.scratch.bytes())
    }

    /// Whether NCCL has a part in every call.
    pub(crate) fn uses_nccl(&self) -> bool {
        self.lsa.as_ref().is_none_or(|lsa| lsa.nodes > 1)
    }
}

impl fmt::Debug for Collectives {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Collectives")
            .field("rank", &self.properties.rank)
            .field("algorithm", &self.algorithm)
            .finish_non_exhaustive()
    }
}
