//! The device communicator.

use bytemuck::{Pod, Zeroable};

use crate::abi;
use crate::memory::multimem::MultimemHandle;
use crate::memory::team::Team;

/// A kernel's view of its communicator: the ranks, the barriers and the deadline.
///
/// A launch passes it as the kernel's first argument.
#[doc(alias = "ncclDevComm")]
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct DevComm(pub(crate) abi::DevComm);

impl DevComm {
    /// All ranks of the communicator.
    #[doc(alias = "ncclTeamWorld")]
    #[inline(always)]
    pub const fn world_team(&self) -> Team {
        Team::new(self.0.size, self.0.rank, 1)
    }

    /// The ranks whose memory this one can load from and store to: as a rule, those of its node.
    #[doc(alias = "ncclTeamLsa")]
    #[inline(always)]
    pub const fn lsa_team(&self) -> Team {
        Team::new(self.0.resources.lsa_size, self.0.resources.lsa_rank, 1)
    }

    /// How many [`LsaBarrier`](crate::LsaBarrier) indices there are.
    #[inline(always)]
    pub const fn barriers(&self) -> u32 {
        self.0.barriers
    }

    /// Whether the stream's next kernel may be [let start](crate::let_next_kernel_start) before this one has ended.
    /// Only a program that loads the PTX by itself has to ask for that.
    #[inline(always)]
    pub const fn allows_overlap(&self) -> bool {
        self.0.small_grid != 0
    }

    /// Whatever orders the ranks may stand between accesses through the switch and ordinary ones.
    #[inline(always)]
    pub(crate) fn order_aliases(&self) {
        #[cfg(not(symfuse_lacks = "multimem"))]
        if self.0.multicast_base != 0 {
            crate::memory::switch::alias_fence();
        }
    }

    /// The multicast group of the LSA team, if the host asked for one.
    #[doc(alias = "lsaMultimem")]
    #[inline(always)]
    pub const fn multimem(&self) -> Option<MultimemHandle> {
        match self.0.multicast_base {
            0 => None,
            base => Some(MultimemHandle::from_raw(base, self.lsa_team())),
        }
    }
}

impl From<&DevComm> for Team {
    /// The LSA team.
    #[inline(always)]
    fn from(comm: &DevComm) -> Self {
        comm.lsa_team()
    }
}
