//! A user's crate, which the Python tests build and load.

#![no_std]
#![allow(clippy::too_many_arguments, reason = "one kernel has a parameter of each kind")]

use symfuse_kernels::*;

kernel! {
    /// Gives every rank `scale` times the sum of `send`. It takes one block.
    ///
    /// # Safety
    ///
    /// Both have `count` elements, and it `waits`.
    #[max_threads(256)]
    pub unsafe fn scaled_sum(
        comm: DevComm, send: SymPtr<f32>, recv: SymPtr<bf16>, count: u64, scale: f32, waits: u8,
    ) -> Result<(), Timeout> {
        let (block, team) = (Block::this(), comm.lsa_team());
        let share = count.div_ceil(team.size().into());
        let start = count.min(u64::from(team.rank()) * share);
        let (scaled, len) = (hooks(Sum).after(|sum: f32, _| scale * sum), share.min(count - start));
        // SAFETY: the shares are disjoint, and the barriers fence them off.
        unsafe {
            let mut barrier = LsaBarrier::open(block, &comm, 0);
            barrier.sync()?;
            lsa_reduce_map_copy(block, send.add(start).over(team), recv.add(start).over(team), scaled, len);
            if waits == 0 {
                lsa_reduce_map_copy(block, recv.over(team), send.over(team), hooks(Sum), count);
            }
            barrier.sync()
        }
    }
}

kernel! {
    /// Writes what it was passed, on one thread.
    ///
    /// # Safety
    ///
    /// Nothing else uses `seen`.
    pub unsafe fn echo(
        _comm: DevComm, tiny: i8, half: bf16, rows: Slice<[u32; 3]>, huge: u64, pair: [u16; 2], exact: f64,
        seen: SliceMut<f64>,
    ) {
        // SAFETY: the same contract.
        let last = unsafe { rows.read(rows.len() - 1)[2] };
        let values = [tiny.into(), half.to_wide().into(), last.into(), (huge >> 32) as f64, pair[1].into(), exact];
        for (index, value) in (0..).zip(values) {
            // SAFETY: the same contract.
            unsafe { seen.write(index, value) };
        }
    }
}

kernel! {
    /// Adds `amount` to one element for each thread of the grid.
    ///
    /// # Safety
    ///
    /// Nothing else uses `data`.
    pub unsafe fn add(_comm: DevComm, data: SliceMut<i32>, amount: i32) {
        let block = Block::this();
        let index = u64::from(block.index() * block.size() + block.thread_rank());
        assert!(amount != 13, "an unlucky amount");
        // SAFETY: the element is this thread's.
        unsafe { data.write(index, data.read(index) + amount) };
    }
}
