//! Kernels that use mailboxes directly.

use symfuse_kernels::*;

/// A warp's slots for [`many_rounds`]: the words of a full two-shot round of up to 8 ranks, and an error count.
pub const SLOTS: u32 = 2 * 8 * 32 + 2;

kernel! {
    /// Rank `i` gets the `count` elements that start `i * stride` after `send`. A stride of 0 gathers.
    #[max_threads(512)]
    pub unsafe fn exchange(
        comm: DevComm, send: SymPtr<u16>, stride: u64, recv: SymPtr<u16>, count: u64, pointers: u32,
    ) -> Result<(), Timeout> {
        let (sources, destinations) = (strided(send.local(), stride, pointers), strided(recv.local(), count, pointers));
        Mailbox::open(Block::this(), &comm, 0).exchange(sources, destinations, count)
    }

    /// Rank `i` gets the sum of the `count` elements that start `i * stride` after `send`.
    #[max_threads(512)]
    pub unsafe fn scattered_sums(comm: DevComm, send: SymPtr<u16>, stride: u64, recv: SymPtr<u16>, count: u64) -> Result<(), Timeout> {
        Mailbox::open(Block::this().unroll::<8>(), &comm, 0).reduce_scatter(send.local(), stride, recv.local(), Sum, count)
    }

    /// Its closure depends on the order, and panics on a zero that is in no source.
    #[max_threads(512)]
    pub unsafe fn pushed_remainders(comm: DevComm, data: SymPtr<u8>, count: u32, shots: u32) -> Result<(), Timeout> {
        let shots = if shots == 1 { Shots::One } else { Shots::Two };
        let op = |a: u8, b: u8| a.wrapping_mul(31) % b;
        Mailbox::open(Block::this().unroll::<8>(), &comm, 0).all_reduce(shots, data.local(), data.local(), op, count)
    }

    /// Each warp has a mailbox, and sums new values in every round. Only two rounds of each cycle of
    /// stamps are full, from `phase` on, so those find their own stamp unless it was wiped. One rank dawdles.
    #[max_threads(64)]
    pub unsafe fn many_rounds(
        comm: DevComm, slots: SymPtr<u32>, first: u32, rounds: u32, phase: u32,
    ) -> Result<(), Timeout> {
        let (warp, team) = (Warp::this(), comm.lsa_team());
        let (data, ranks) = (slots.add((warp.index() * SLOTS).into()).local(), team.size());
        let mut mailbox = Mailbox::open(warp, &comm, warp.index());
        for round in first..first + rounds {
            let is_full = round.wrapping_sub(phase) % abi::MAILBOX_STAMPS < 2;
            let count = if is_full { 2 * ranks * warp.size() } else { 1 + round % 3 };
            let own = || (warp.thread_rank()..count).step_by(warp.size() as usize);
            own().for_each(|index| data.add(index as usize).write(round * 1000 + index + team.rank()));
            if is_full && round % ranks == team.rank() {
                (0..200).for_each(|_| _ = data.add(SLOTS as usize - 2).read_volatile());
            }
            warp.sync();
            let shots = if is_full || round % 5 < 2 { Shots::Two } else { Shots::One };
            mailbox.all_reduce(shots, data, data, Sum, count)?;
            let sum = |index: u32| (round * 1000 + index).wrapping_mul(ranks).wrapping_add(ranks * (ranks - 1) / 2);
            if own().any(|index| data.add(index as usize).read() != sum(index)) {
                data.add(SLOTS as usize - 1).write(round + 1);
            }
        }
        Ok(())
    }
}
