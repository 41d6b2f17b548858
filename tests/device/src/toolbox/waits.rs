use symfuse_kernels::*;

use super::own_index;

kernel! {
    /// Each block of each rank passes its part of `data` to the next rank, and adds its rank to what it gets.
    /// It has two signals: one that is set when the next rank's inbox is free, and one for its own being full.
    pub unsafe fn pass_on(comm: DevComm, data: SliceMut<u32>, inbox: SymPtr<u32>, signals: SymPtr<Signal>) -> Result<(), Timeout> {
        const FREE: u32 = 0;
        const FULL: u32 = 1;
        let (block, own, ranks) = (Block::this(), comm.lsa_team().rank(), comm.lsa_team().size());
        let signals = Signals::open(block, &comm, signals.add(2 * u64::from(block.index())));
        let (start, round) = (block.index() * block.size(), signals.taken(FULL).wrapping_add(1));
        signals.set((own + ranks - 1) % ranks, FREE, round);
        signals.wait_for(FREE, round)?;
        signals.copy_and_add((own + 1) % ranks, FULL, data.part(start, block.size()), inbox.add(start.into()), block.size());
        signals.take(FULL, 1)?;
        data.write(own_index(), inbox.local_slice().read(own_index()) + own);
        Ok(())
    }

    /// Waits for `amount` on the first signal, and copies `from`.
    pub unsafe fn consume(
        comm: DevComm, from: SymPtr<u32>, to: SliceMut<u32>, signals: SymPtr<Signal>, amount: u32,
    ) -> Result<(), Timeout> {
        Signals::open(Block::this(), &comm, signals).take(0, amount)?;
        local_copy(Block::this().unroll::<1>(), from.local(), to, to.len());
        Ok(())
    }

    /// Each thread stores its index to `to` on `rank`, and each block then signals there.
    pub unsafe fn produce(comm: DevComm, to: SymPtr<u32>, signals: SymPtr<Signal>, rank: u32) {
        to.peer_slice(&comm, rank).write(own_index(), own_index());
        Signals::open(Block::this(), &comm, signals).add(rank, 0, 1);
    }

    /// In each round every thread takes the word of its opposite in the grid, on the next rank if `across`, and adds 1.
    #[max_threads(1024)]
    pub unsafe fn mirror(comm: DevComm, data: SymPtr<u32>, rounds: u32, across: u32) -> Result<(), Timeout> {
        let (team, grid) = (comm.lsa_team(), GridBarrier::open(&comm));
        let sync = || if across == 1 { grid.sync_ranks() } else { grid.sync() };
        let opposite = Block::this().count() * Block::this().size() - 1 - own_index();
        for _ in 0..rounds {
            sync()?;
            let word = data.peer_slice(team, (team.rank() + across) % team.size()).read(opposite);
            sync()?;
            data.local_slice().write(own_index(), word + 1);
        }
        Ok(())
    }
}
