//! Loading kernels ahead of the calls that need them.

use std::slice;

use symfuse_collective_kernels::dense;
use symfuse_host::{Reduction, Result};
use symfuse_kernels::{ElementType, ReduceOp};

use crate::plain::schedule::Schedule;
use crate::{Algorithm, BufferKind, Collective, Collectives};

impl Collectives {
    /// The reductions that [`load_usual`](Self::load_usual) covers: sums and averages of `f32`, `f16` and `bf16`.
    pub const USUAL: [Reduction; 6] = {
        use {ElementType::*, ReduceOp::*};
        let by = Reduction::new;
        [by(Sum, F32), by(Sum, F16), by(Sum, Bf16), by(Average, F32), by(Average, F16), by(Average, Bf16)]
    };

    /// Loads the kernels of the plain collectives that reduce `by`, or with `None` of those that copy, for every size and
    /// kind of buffer. Otherwise the first call that needs a kernel loads it, which waits for all work on the GPU.
    ///
    /// Ranks that share a GPU have made the same calls so far.
    ///
    /// # Errors
    ///
    /// If such calls would be refused.
    pub fn load(&self, by: Option<Reduction>) -> Result<()> {
        let collectives =
            if by.is_some() { &[Collective::AllReduce][..] } else { &[Collective::AllGather, Collective::Broadcast] };
        let has_dense_kernel = by.is_some_and(|by| dense(by.op, by.element).is_some());
        for (&collective, lsa) in collectives.iter().filter_map(|each| Some((each, self.lsa_for(*each)?))) {
            let (chosen, schedule) = (&lsa.options.algorithm, Schedule::empty(collective, by));
            for &algorithm in if *chosen == Algorithm::Lsa { Algorithm::CHOICES } else { slice::from_ref(chosen) } {
                for kind in [BufferKind::Symmetric, BufferKind::Plain] {
                    schedule.kernels(self, lsa, lsa.plan_like(algorithm, collective, kind, has_dense_kernel))?;
                }
            }
        }
        Ok(())
    }

    /// [Loads](Self::load) the copies and the [`USUAL`](Self::USUAL) reductions. That takes some seconds unless the
    /// driver has them in its cache.
    ///
    /// # Errors
    ///
    /// As there.
    pub fn load_usual(&self) -> Result<()> {
        Self::USUAL.map(Some).into_iter().chain([None]).try_for_each(|by| self.load(by))
    }
}
