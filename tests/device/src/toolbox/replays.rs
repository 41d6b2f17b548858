//! Kernels with which a graph checks itself. Each replay loads the next image of a table, and compares what the graph's
//! other kernels have made of it with the same image of another. `tally` counts the replays, and the wrong words.

use symfuse_kernels::*;

/// Each rank is late for one in this many replays.
const LATE_PERIOD: u32 = 37;
const LATE_READS: u32 = 1000;

/// This replay's image, and this thread's words of it.
#[inline(always)]
unsafe fn image(len: u64, table: Slice<u64>, tally: SliceMut<u32>) -> (Slice<u64>, impl Iterator<Item = u64>) {
    let (block, images) = (Block::this(), (table.len() / len.max(1)).max(1));
    let words = (u64::from(block.thread_rank())..len).step_by(block.size().max(1) as usize);
    (table.part(u64::from(tally.read(0u32)) % images * len, len), words)
}

kernel! {
    /// It has one block.
    #[max_threads(512)]
    pub unsafe fn load_image(comm: DevComm, live: SliceMut<u64>, table: Slice<u64>, tally: SliceMut<u32>) {
        let (image, words) = image(live.len(), table, tally);
        words.for_each(|word| live.write(word, image.read(word)));
        if tally.read(0u32) % LATE_PERIOD == 3 * comm.lsa_team().rank() && Block::this().thread_rank() == 0 {
            (0..LATE_READS).for_each(|_| _ = tally.as_ptr().read_volatile());
        }
    }

    /// So has this.
    #[max_threads(512)]
    pub unsafe fn compare_image(_comm: DevComm, live: SliceMut<u64>, table: Slice<u64>, tally: SliceMut<u32>) {
        let (image, words) = image(live.len(), table, tally);
        let wrong = words.filter(|&word| live.read(word) != image.read(word)).count() as u32;
        if wrong > 0 {
            tally.atomic(1u32).fetch_add(wrong);
        }
        Block::this().sync();
        if Block::this().thread_rank() == 0 {
            tally.write(0u32, tally.read(0u32) + 1);
        }
    }
}
