use symfuse_kernels::*;

use super::own_index;

/// An operator that is associative and does not commute: a pair stands for `x -> a * x + b`.
#[inline(always)]
pub fn compose([a, b]: [u32; 2], [c, d]: [u32; 2]) -> [u32; 2] {
    [a.wrapping_mul(c), b.wrapping_mul(c).wrapping_add(d)]
}

#[inline(always)]
pub fn value_of(thread: u32) -> [u32; 2] {
    [2 * thread + 3, thread.wrapping_mul(0x9e37_79b9)]
}

#[inline(always)]
pub fn votes(thread: u32) -> bool {
    value_of(thread)[1] >> 29 < 3
}

#[inline(always)]
unsafe fn exchange(group: impl Coop, results: SliceMut<[[u32; 2]; 7]>) {
    let (own, value) = (own_index(), value_of(own_index()));
    let sum = group.reduce(value, compose);
    let shuffled = group.shuffle(value, 7 * group.thread_rank() + 5);
    let broadcast = group.broadcast(value, 37);
    let Ballot { count, before, lanes, .. } = group.ballot(votes(own));
    let scans = (group.inclusive_scan(value, compose), group.exclusive_scan(value, [0, 9], compose));
    results.write(own, [sum, shuffled, broadcast, [count, before], [lanes, 0], scans.0, scans.1]);
}

kernel! {
    /// In one block, each group of `width` threads passes values: a thread, a tile, a warp, a span or the block.
    #[max_threads(1024)]
    pub unsafe fn pass_values(_comm: DevComm, results: SliceMut<[[u32; 2]; 7]>, width: u32) {
        let index = Block::this().thread_rank() / width;
        match width {
            1 => exchange(Thread::this(), results),
            8 => exchange(Tile::<8>::this().unroll::<2>(), results),
            32 => exchange(Warp::this(), results),
            1024 => exchange(Block::this(), results),
            _ => exchange(WarpSpan::new(index * width / 32, width / 32, index), results),
        }
    }

    /// Rank 0 fills a range on all ranks, with its first `width` threads.
    #[instances(u8, bf16, f64)]
    pub unsafe fn fill_range<T>(comm: DevComm, data: SymPtr<T>, value: T, count: u32, width: u32) where T: Element, T: Copy {
        match width {
            1 if Thread::this().index() == 0 => fill(Thread::this(), data.over(&comm), value, count),
            8 if Tile::<8>::this().index() == 0 => fill(Tile::<8>::this(), data.over(&comm), value, count),
            64 => fill(Block::this(), data.over(&comm), value, count),
            _ => {}
        }
    }

    /// Goes past the end of `data` in one of seven ways.
    pub unsafe fn overrun(comm: DevComm, data: SliceMut<u32>, window: SymPtr<u32>, way: u32) {
        match way {
            0 => data.write(0, data.read(data.len())),
            1 => data.write(-1, 7),
            2 => data.part(1, data.len()).write(0, 7),
            3 => data.atomic(data.len()).store(7),
            4 => window.peer_slice(&comm, comm.lsa_team().size()).write(0, 7),
            5 => fill(Block::this(), data, 7, data.len() + 1),
            _ => Block::this().shared_memory().take::<u32>(1).write(0, 7),
        }
    }

    /// Its array is more than CUDA's default stack.
    pub unsafe fn look_up(_comm: DevComm, data: SliceMut<u32>) {
        let mut table = [0; 700];
        (0..).zip(&mut table).for_each(|(index, entry)| *entry = data.read(index));
        data.write(0, table[table[0] as usize % 700]);
    }

    pub unsafe fn meet(comm: DevComm) -> Result<(), Timeout> {
        LsaBarrier::open(Block::this(), &comm, 0).sync()
    }

    pub unsafe fn greet(comm: DevComm, scale: f32) {
        let own = Block::this().thread_rank();
        kernel_println!("thread {own} of rank {} has {scale:.2} and {:?}", comm.world_team().rank(), [own; 2]);
        if own == 0 {
            kernel_println!("{:é<200}|", "");
            kernel_println!("{:#?}", Some(own));
        }
    }
}
