//! The kernels that the benchmarks launch. Their contract: the arguments are in range, and nothing
//! else uses the buffers.

#![no_std]
#![allow(missing_docs, clippy::missing_safety_doc)]
#![allow(unsafe_op_in_unsafe_fn, reason = "one contract, above, covers every kernel")]

pub mod pattern;

use symfuse_kernels::*;

/// The sources, their team, the destinations, their team, and the elements for each block.
pub type CallArgs = (SymPtr<u8>, Team, SymPtr<u8>, Team, u64);

#[inline(always)]
fn own_share<T>(bytes: SymPtr<u8>, share: u64) -> SymPtr<T> {
    bytes.cast().add(u64::from(Block::this().index()) * share)
}

macro_rules! sum_copies {
    ($group:expr; $($name:ident = $type:ty),*) => {kernel! {$(
        /// One call, with no launch bounds.
        pub unsafe fn $name(
            _comm: DevComm, send: SymPtr<u8>, sources: Team, recv: SymPtr<u8>, destinations: Team, share: u64,
        ) {
            let [send, recv] = [send, recv].map(|bytes| own_share::<$type>(bytes, share));
            lsa_reduce_sum_copy($group, send.over(sources), recv.over(destinations), share);
        }
    )*}};
}

sum_copies!(Block::this(); sum_copy_f32 = f32, sum_copy_bf16 = bf16, sum_copy_e4m3 = F8E4M3, sum_copy_i8 = i8);
sum_copies!(Block::this().unroll::<8>(); lean_f32 = f32, lean_bf16 = bf16, lean_e4m3 = F8E4M3, lean_i8 = i8);

kernel! {
    /// One warp of each block copies bytes, from this rank.
    pub unsafe fn bulk_copy(
        _comm: DevComm, send: SymPtr<u8>, _sources: Team, recv: SymPtr<u8>, destinations: Team, share: u64,
    ) {
        let [send, recv] = [send, recv].map(|bytes| own_share::<u8>(bytes, share));
        if Warp::this().index() == 0 {
            lsa_bulk_copy(Warp::this(), send.local(), recv.over(destinations), share);
        }
    }

    /// Two ranks raise each other's signal in turn: by adding and taking, or by setting and waiting.
    pub unsafe fn ping_pong(comm: DevComm, signal: SymPtr<Signal>, rounds: u32, sets: u32) -> Result<(), Timeout> {
        let (signals, rank) = (Signals::open(Thread::this(), &comm, signal), comm.lsa_team().rank());
        let first = signals.taken(0) + 1;
        for count in first..first + rounds {
            let send = || if sets == 1 { signals.set(1 - rank, 0, count) } else { signals.add(1 - rank, 0, 1) };
            (rank == 0).then(send);
            if sets == 1 { signals.wait_for(0, count) } else { signals.take(0, 1) }?;
            (rank == 1).then(send);
        }
        signals.take(0, sets * rounds)
    }

    /// What a launch costs by itself.
    pub unsafe fn empty(_comm: DevComm) {}
}
