//! Kernels that show whether a barrier orders.

use core::ops::Range;

use symfuse_kernels::*;

/// Each round writes its number to `slot`, and counts in the next word the peers that show another.
/// The group's last thread writes and its first one reads, and one rank dawdles before it writes.
#[inline(always)]
pub unsafe fn rounds<C: Coop>(
    coop: C,
    mut barrier: LsaBarrier<C>,
    team: Team,
    slot: SymPtr<u32>,
    rounds: Range<u32>,
) -> Result<(), Timeout> {
    for round in rounds {
        if coop.thread_rank() == coop.size() - 1 {
            let random = round.wrapping_mul(0x9e37_79b9);
            if (random >> 8) % team.size() == team.rank() {
                (0..random >> 28).for_each(|_| _ = slot.local().read_volatile());
            }
            slot.local().write(round);
        }
        barrier.sync()?;
        if coop.thread_rank() == 0 {
            let stale = (0..team.size()).filter(|&member| slot.peer(team, member).read() != round).count();
            *slot.add(1).local() += stale as u32;
        }
        barrier.arrive();
        barrier.wait_relaxed()?;
        fence(Order::Acquire, Scope::System);
        coop.sync();
    }
    Ok(())
}

#[inline(always)]
pub unsafe fn in_group(
    coop: impl Coop,
    index: u32,
    comm: &DevComm,
    team: Team,
    slots: SymPtr<u32>,
    range: Range<u32>,
) -> Result<(), Timeout> {
    rounds(coop, LsaBarrier::open_for(coop, comm, team, index), team, slots.add(2 * u64::from(index)), range)
}

#[cfg(any(not(target_arch = "nvptx64"), feature = "lsa"))]
kernel! {
    pub unsafe fn take_turns(comm: DevComm, slots: SymPtr<u32>, first: u32, rounds: u32) -> Result<(), Timeout> {
        let block = Block::this();
        in_group(block, block.index(), &comm, comm.lsa_team(), slots, first..first + rounds)
    }

    /// In one block, each group of `width` threads has a barrier: a thread, a tile, a warp or a span.
    pub unsafe fn take_turns_in_groups(comm: DevComm, slots: SymPtr<u32>, width: u32, rounds: u32) -> Result<(), Timeout> {
        let (index, team, range) = (Block::this().thread_rank() / width, comm.lsa_team(), 1..1 + rounds);
        match width {
            1 => in_group(Thread::this(), index, &comm, team, slots, range),
            8 => in_group(Tile::<8>::this(), index, &comm, team, slots, range),
            32 => in_group(Warp::this(), index, &comm, team, slots, range),
            _ => in_group(WarpSpan::new(index * width / 32, width / 32, index), index, &comm, team, slots, range),
        }
    }

    /// Block 0 meets all ranks. Block 1 meets every second rank, and odd ranks for fewer rounds.
    pub unsafe fn take_turns_in_teams(comm: DevComm, slots: SymPtr<u32>, rounds: u32) -> Result<(), Timeout> {
        let (block, all) = (Block::this(), comm.lsa_team());
        let (team, rounds) = if block.index() == 0 { (all, rounds) } else { (all.outer_factor(2), rounds >> (all.rank() % 2)) };
        in_group(block, block.index(), &comm, team, slots, 1..1 + rounds)
    }

    /// Sets every word of this rank's barrier state, as if `epoch` rounds had passed.
    pub unsafe fn preset_epochs(comm: DevComm, epoch: u32) {
        let fields: abi::DevComm = bytemuck::must_cast(comm);
        let state = (fields.resources.base_of(fields.resources.lsa_rank) + fields.barrier_offset) as *mut u32;
        for word in 0..abi::barrier_words(fields.barriers, fields.resources.lsa_size) {
            state.add(word as usize).write(epoch);
        }
    }
}
