//! The kernels of one mixture of experts. Loading waits for the GPU, so none is left to a call.

use symfuse_host::{Args, Communicator, Function, Grid, Result};
use symfuse_kernels::{Element, ElementType, FRAGMENT_LEN, Kernel, bf16, f16};
use symfuse_moe_kernels::combine::{Combine, symfuse_moe_combine};
use symfuse_moe_kernels::deliver::{Deliver, symfuse_moe_deliver_by_expert, symfuse_moe_deliver_by_rank};
use symfuse_moe_kernels::dispatch::{Dispatch, symfuse_moe_dispatch, symfuse_moe_quantise};
use symfuse_moe_kernels::give_back::{Return, symfuse_moe_return};
use symfuse_moe_kernels::link::{Link, symfuse_moe_await};

use crate::channel::Channel;
use crate::{Layout, MoeOptions, PTX};

/// A kernel for rows of whole, aligned fragments, and a slower one for all others.
pub struct ByAlignment<A> {
    fragment_bytes: u64,
    whole: Function<A>,
    any: Function<A>,
}

impl<A: Args> ByAlignment<A> {
    fn load<T: Element>(comm: &Communicator, channel: &Channel, [whole, any]: [Kernel<A>; 2]) -> Result<Self> {
        let fragment_bytes = size_of::<[T; FRAGMENT_LEN]>() as u64;
        Ok(Self { fragment_bytes, whole: channel.load(comm, whole)?, any: channel.load(comm, any)? })
    }

    fn are_whole(&self, [from, to]: [u64; 2], row_bytes: u32) -> bool {
        (from | to | u64::from(row_bytes)).is_multiple_of(self.fragment_bytes)
    }

    /// That for rows of `row_bytes` at these addresses.
    pub fn of(&self, addresses: [u64; 2], row_bytes: u32) -> &Function<A> {
        if self.are_whole(addresses, row_bytes) { &self.whole } else { &self.any }
    }
}

pub struct Kernels {
    pub dispatch: ByAlignment<(Dispatch,)>,
    pub quantise: Function<(Dispatch,)>,
    pub await_peers: Function<(Link,)>,
    pub deliver: Function<(Deliver,)>,
    pub give_back: Function<(Return,)>,
    combine_f32: ByAlignment<(Combine,)>,
    /// `None` if the element is `f32`.
    combine_half: Option<HalfCombines>,
}

struct HalfCombines {
    usual: ByAlignment<(Combine,)>,
    short: Function<(Combine,)>,
}

/// The most that a warp of the short kernel takes at a time.
const SHORT_PIECE_BYTES: u64 = 1 << 10;

/// `N` is the fragments in 2 KiB.
fn combine<T: Element<Wide = f32>, const N: usize>(
    comm: &Communicator,
    channel: &Channel,
) -> Result<ByAlignment<(Combine,)>> {
    ByAlignment::load::<T>(
        comm,
        channel,
        [symfuse_moe_combine::<T, N, 2, true>(), symfuse_moe_combine::<T, 1, 1, false>()],
    )
}

impl HalfCombines {
    fn load<T: Element<Wide = f32>>(comm: &Communicator, channel: &Channel) -> Result<Option<Self>> {
        let short = channel.load(comm, symfuse_moe_combine::<T, 2, 5, true>())?;
        Ok(Some(Self { usual: combine::<T, 4>(comm, channel)?, short }))
    }
}

impl Kernels {
    pub fn load(comm: &Communicator, channel: &Channel, options: &MoeOptions) -> Result<Self> {
        let (quantise, combine_half) = match options.element {
            ElementType::F16 => (symfuse_moe_quantise::<f16>(), HalfCombines::load::<f16>(comm, channel)?),
            ElementType::Bf16 => (symfuse_moe_quantise::<bf16>(), HalfCombines::load::<bf16>(comm, channel)?),
            _ => (symfuse_moe_quantise::<f32>(), None),
        };
        let deliver = match options.layout {
            Layout::ByRank => symfuse_moe_deliver_by_rank,
            Layout::ByExpert => symfuse_moe_deliver_by_expert,
        };
        let copies = [symfuse_moe_dispatch::<u16, true>(), symfuse_moe_dispatch::<u8, false>()];
        Ok(Self {
            dispatch: ByAlignment::load::<u16>(comm, channel, copies)?,
            quantise: channel.load(comm, quantise)?,
            await_peers: channel.load(comm, symfuse_moe_await)?,
            deliver: comm.load(deliver, PTX)?,
            give_back: channel.load(comm, symfuse_moe_return)?,
            combine_f32: combine::<f32, 2>(comm, channel)?,
            combine_half,
        })
    }

    /// That for a sum of `element` on `grid`. They all give the same bits, so each rank chooses alone.
    pub fn combine(
        &self,
        element: ElementType,
        sum: &Combine,
        grid: Grid,
        has_many_sources: bool,
    ) -> Result<&Function<(Combine,)>> {
        let (addresses, row_bytes, (blocks, threads)) =
            ([sum.from.rows.local() as u64, sum.output], sum.from.row_bytes, grid.totals()?);
        let Some(HalfCombines { usual, short }) = self.combine_half.as_ref().filter(|_| element != ElementType::F32)
        else {
            return Ok(self.combine_f32.of(addresses, row_bytes));
        };
        let pieces = u64::from(sum.routes.tokens) * u64::from(row_bytes).div_ceil(SHORT_PIECE_BYTES);
        let is_short = has_many_sources && pieces <= u64::from(blocks) * u64::from(threads / 32);
        Ok(if is_short && usual.are_whole(addresses, row_bytes) { short } else { usual.of(addresses, row_bytes) })
    }
}
