//! Teams: evenly spaced sets of ranks.

use bytemuck::{Pod, Zeroable};

use crate::checks;
use crate::fault::FaultKind;

/// Evenly spaced ranks, as one of them sees them. It has the layout of `ncclTeam`.
#[doc(alias = "ncclTeam")]
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Team {
    size: u32,
    rank: u32,
    stride: i32,
}

impl Team {
    /// A team of `size` members that lie `stride` ranks apart, of which this rank is member `rank`.
    #[inline(always)]
    pub const fn new(size: u32, rank: u32, stride: i32) -> Self {
        Self { size, rank, stride }
    }

    /// How many members it has.
    #[inline(always)]
    pub const fn size(self) -> u32 {
        self.size
    }

    /// Which member this rank is.
    #[inline(always)]
    pub const fn rank(self) -> u32 {
        self.rank
    }

    /// How many ranks apart two neighbouring members are.
    #[inline(always)]
    pub const fn stride(self) -> i32 {
        self.stride
    }

    /// This rank's run of `run` neighbouring members. `run` divides the size.
    ///
    /// ```
    /// # use symfuse_kernels::Team;
    /// let all = Team::new(6, 5, 1);
    /// assert_eq!(all.inner_factor(2), Team::new(2, 1, 1)); // ranks 4 and 5
    /// assert_eq!(all.outer_factor(2), Team::new(3, 2, 2)); // ranks 1, 3 and 5
    /// ```
    ///
    /// # Panics
    ///
    /// If `run` is zero. In a kernel that is a fault.
    #[doc(alias = "ncclTeamInnerFactor")]
    #[inline(always)]
    pub const fn inner_factor(self, run: u32) -> Self {
        Self::new(run, self.rank % run, self.stride)
    }

    /// The members that have this rank's place in each run of `run` neighbours.
    ///
    /// # Panics
    ///
    /// If `run` is zero. In a kernel that is a fault.
    #[doc(alias = "ncclTeamOuterFactor")]
    #[inline(always)]
    pub const fn outer_factor(self, run: u32) -> Self {
        Self::new(self.size / run, self.rank / run, self.stride * run as i32)
    }

    /// [Checks](checks) that it has this rank, and no member outside the LSA team.
    #[inline(always)]
    pub(crate) fn is_reachable(self, lsa_rank: u32, lsa_size: u32) -> bool {
        let reachable = |member: u32| {
            let rank = i64::from(lsa_rank) + (i64::from(member) - i64::from(self.rank())) * i64::from(self.stride());
            (0..i64::from(lsa_size)).contains(&rank)
        };
        let holds = self.rank() < self.size() && reachable(0) && reachable(self.size() - 1);
        checks::require(holds, FaultKind::BadTeam, [self.size(), lsa_size])
    }

    /// The rank of `member` in a numbering where this rank is `own`.
    #[inline(always)]
    pub(crate) const fn locate(self, member: u32, own: u32) -> u32 {
        own.wrapping_add(member.wrapping_sub(self.rank).wrapping_mul(self.stride as u32))
    }
}
