//! The kernels of one mixture of experts. Loading waits for the GPU, so none is left to a call.

use symfuse_host::{Args, Communicator, Function, Result};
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

    /// That for rows of `row_bytes` at these addresses.
    pub fn of(&self, [from, to]: [u64; 2], row_bytes: u32) -> &Function<A> {
        if (from | to | u64::from(row_bytes)).is_multiple_of(self.fragment_bytes) { &self.whole } else { &self.any }
    }
}

pub struct Kernels {
    pub dispatch: ByAlignment<(Dispatch,)>,
    pub quantise: Function<(Dispatch,)>,
    pub await_peers: Function<(Link,)>,
    pub deliver: Function<(Deliver,)>,
    pub give_back: Function<(Return,)>,
    pub combine_f32: ByAlignment<(Combine,)>,
    /// `None` if the element is `f32`.
    pub combine_half: Option<ByAlignment<(Combine,)>>,
}

/// `LONG` and `SHORT` are the fragments in a piece, where a token has few results and where it has more.
fn combine<T: Element<Wide = f32>, const LONG: usize, const SHORT: usize>(
    comm: &Communicator,
    channel: &Channel,
    options: &MoeOptions,
) -> Result<ByAlignment<(Combine,)>> {
    let has_few = options.shape.top_k <= 2 || options.layout == Layout::ByRank && channel.ranks <= 2;
    let whole =
        if has_few { symfuse_moe_combine::<T, LONG, 2, true>() } else { symfuse_moe_combine::<T, SHORT, 5, true>() };
    ByAlignment::load::<T>(comm, channel, [whole, symfuse_moe_combine::<T, 1, 1, false>()])
}

impl Kernels {
    pub fn load(comm: &Communicator, channel: &Channel, options: &MoeOptions) -> Result<Self> {
        let (quantise, combine_half) = match options.element {
            ElementType::F16 => (symfuse_moe_quantise::<f16>(), Some(combine::<f16, 4, 2>(comm, channel, options)?)),
            ElementType::Bf16 => (symfuse_moe_quantise::<bf16>(), Some(combine::<bf16, 4, 2>(comm, channel, options)?)),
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
            combine_f32: combine::<f32, 2, 1>(comm, channel, options)?,
            combine_half,
        })
    }
}
