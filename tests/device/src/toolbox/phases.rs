//! Kernels that send through a phase barrier's banks, and one that rejects. A bank has a word for each block of each rank.

use symfuse_kernels::*;

#[inline(always)]
fn bank(comm: &DevComm, banks: SymPtr<u32>, index: u32) -> SymPtr<u32> {
    banks.add((index * comm.lsa_team().size() * Block::this().count()).into())
}

/// It is longer than a rejection's room.
pub const LONG_MESSAGE: &str = "{} {} {} {} {} {} {} {} are all the values, so {} stays. The rest of this text is here to \
    pass the end of the room that the host has for it, which is 256 bytes, and it goes on with no more to say until \
    it has done so, as by now it very nearly has, and here it has";

kernel! {
    /// Each block's last thread stores `round` to its word on every rank. The block then arrives, and waits if `waits`.
    pub unsafe fn send_round(comm: DevComm, state: SymPtr<u8>, banks: SymPtr<u32>, round: u32, waits: u32) -> Result<(), Timeout> {
        let (block, team, mut barrier) = (Block::this(), comm.lsa_team(), PhaseBarrier::open(&comm, state)?);
        if block.thread_rank() + 1 == block.size() {
            let (bank, own) = (bank(&comm, banks, barrier.next_bank()), team.rank() * block.count() + block.index());
            (0..team.size()).for_each(|rank| bank.peer_slice(team, rank).write(own, round));
        }
        if waits == 1 {
            return barrier.sync();
        }
        barrier.arrive();
        Ok(())
    }

    pub unsafe fn await_round(comm: DevComm, state: SymPtr<u8>) -> Result<(), Timeout> {
        PhaseBarrier::resume(&comm, state).map(drop)
    }

    /// Each block counts in its word of `right` how many words of the last bank have `round`.
    pub unsafe fn read_round(comm: DevComm, state: SymPtr<u8>, banks: SymPtr<u32>, round: u32, right: SliceMut<u32>) -> Result<(), Timeout> {
        let (block, barrier) = (Block::this(), PhaseBarrier::open(&comm, state)?);
        if block.thread_rank() == 0 {
            let words = bank(&comm, banks, barrier.last_bank()).local_slice();
            let found = (0..comm.lsa_team().size() * block.count()).filter(|&word| words.read(word) == round).count();
            right.write(block.index(), right.read(block.index()) + found as u32);
        }
        Ok(())
    }

    /// Every thread rejects, with its index as the second value.
    pub unsafe fn reject_all(comm: DevComm, is_long: u32) -> Result<(), Timeout> {
        let own = super::own_index().into();
        Err(match is_long {
            0 => comm.reject("nothing is right", []),
            _ => comm.reject(LONG_MESSAGE, [-1, own, own, i64::MIN, i64::MAX, 1 << 32, 0, 8]),
        })
    }
}
