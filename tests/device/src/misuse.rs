//! Calls that break the contract, for the checks to catch.

use symfuse_kernels::*;

use crate::with_switch;

/// The elements of the buffer that [`misuse`] gets.
pub const LEN: u64 = 256;

/// What [`misuse`] does for each variant, and the fault that it must cause.
pub const MISUSES: [(&str, FaultKind); 14] = [
    ("source_past_the_window", FaultKind::OutOfWindow),
    ("multicast_past_the_window", FaultKind::OutOfWindow),
    ("odd_byte_offset", FaultKind::Misaligned),
    ("destination_overlaps_source", FaultKind::Overlap),
    ("destinations_overlap", FaultKind::Overlap),
    ("multicast_overlaps_source", FaultKind::Overlap),
    ("no_sources", FaultKind::EmptyOperand),
    ("negative_count", FaultKind::BadCount),
    ("team_too_wide", FaultKind::BadTeam),
    ("barrier_index", FaultKind::BarrierIndex),
    ("barrier_without_multicast", FaultKind::NoMultimem),
    ("foreign_span", FaultKind::NotInSpan),
    ("span_id", FaultKind::SpanId),
    ("raw_multicast_edge", FaultKind::MulticastEdge),
];

kernel! {
    pub unsafe fn misuse(comm: DevComm, data: SymPtr<u16>, variant: u32) {
        let (block, team) = (Block::this().unroll::<1>(), comm.lsa_team());
        let group = with_switch(comm).multimem().unwrap_or(MultimemHandle::from_raw(0, team));
        let (low, high) = (data.local(), data.add(LEN / 2));
        let sum = |source: SymPtr<u16>, team: Team, count: i32| lsa_reduce_sum(block, source.over(team), high.local(), count);
        let multicast = |destination: MulticastPtr<u16>| multimem_copy(block, low, destination, 8);
        match variant {
            0 => sum(data.add(LEN - 7), team, 8),
            1 => multicast(data.add(LEN - 7).multimem(group)),
            2 => sum(data.window().at_byte(1), team, 8),
            3 => sum(high.add(7), team, 8),
            4 => local_copy(block, low, strided(high.local(), 7, 2), 8),
            5 => multicast(data.add(2).multimem(group)),
            6 => local_reduce_sum(block, from_fn(0, |_| low), high.local(), 8),
            7 => sum(data, team, -1),
            8 => sum(data, Team::new(team.size() + 1, team.rank(), 1), 8),
            9 => _ = LsaBarrier::open(block, &comm, comm.barriers()).sync(),
            10 => {
                let bare = abi::DevComm { multicast_base: 0, ..bytemuck::must_cast(comm) };
                _ = LsaBarrier::open_multimem(block, &bytemuck::must_cast(bare), 0).sync();
            }
            11 => WarpSpan::new(1, 1, 0).sync(),
            12 => WarpSpan::new(0, 1, 15).sync(),
            _ => multicast(MulticastPtr::from_raw(high.add(1).multimem(group).address())),
        }
    }

    /// Copies through a raw pointer, whose window no check can know.
    pub unsafe fn copy_raw(_comm: DevComm, data: SymPtr<u16>, skip: u64) {
        local_copy(Block::this(), data.local(), data.add(skip).local(), 8);
    }

    pub unsafe fn divide(_comm: DevComm, data: SymPtr<u16>, divisor: u16) {
        *data.local() /= divisor;
    }

    /// Between two barriers, rank 0's last warp panics, or its multicast is refused.
    pub unsafe fn fail_between_barriers(comm: DevComm, data: SymPtr<u16>, panics: u32) -> Result<(), Timeout> {
        let (block, comm) = (Block::this(), with_switch(comm));
        let mut barrier = LsaBarrier::open(block, &comm, 0);
        barrier.sync()?;
        if comm.lsa_team().rank() == 0 {
            assert!(panics == 0 || block.thread_rank() < block.size() - 32);
            let edge = MulticastPtr::from_raw(data.add(LEN / 2).multimem(comm.multimem().unwrap()).address());
            multimem_copy(block.unroll::<1>(), data.local(), edge, 3 - 3 * panics);
        }
        barrier.sync()
    }

    /// The second warp panics while the first waits for it.
    pub unsafe fn panic_in_a_span(_comm: DevComm) {
        assert!(Warp::this().index() != 1);
        if Warp::this().index() < 2 {
            WarpSpan::new(0, 2, 0).sync();
        }
    }

    pub unsafe fn sync_alone(_comm: DevComm) {
        if Block::this().thread_rank() == 0 {
            Block::this().sync();
        }
    }
}
