//! A queue on each rank, whose slots an atomic counter hands out to all ranks' threads.

use symfuse_kernels::*;

kernel! {
    /// Sends each of `items` to the `queue` of rank `item % ranks`, in any order. A rank's `length` then tells how
    /// many it has. A queue that is too short fails the sender.
    pub unsafe fn enqueue(comm: DevComm, items: Slice<u32>, queue: SymPtr<u32>, length: SymPtr<u32>) -> Result<(), Timeout> {
        let (block, team) = (Block::this(), comm.lsa_team());
        let own = block.index() * block.size() + block.thread_rank();
        // SAFETY: a slot has one writer, and the barriers fence the queues off from their owners' other work.
        unsafe {
            let grid = GridBarrier::open(&comm);
            if own == 0 {
                length.local_slice().write(0, 0);
            }
            grid.sync_ranks()?;
            for index in (own.into()..items.len()).step_by((block.count() * block.size()) as usize) {
                let item = items.read(index);
                // The barrier publishes the items, so the counter need not.
                let slot = length.peer_slice(team, item % team.size()).atomic(0).order(Order::Relaxed).fetch_add(1);
                queue.peer_slice(team, item % team.size()).write(slot, item);
            }
            grid.sync_ranks()
        }
    }
}
