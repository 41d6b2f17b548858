//! Routes each rank's items to their owners' queues.

use symfuse::{Grid, Requirements, include_ptx};
use symfuse_example_kernels::queue::enqueue;

/// Ranks have different numbers of them, and some owners get more than others.
fn items_of(rank: u32) -> impl Iterator<Item = u32> {
    (0..500 + 100 * rank).map(move |index| index * index + rank / 3)
}

fn main() -> symfuse::Result<()> {
    let queues = symfuse_examples::world()?.each(|comm| {
        let own = Vec::from_iter(items_of(comm.rank()));
        let (mut items, queue, length) = (comm.alloc_local(own.len())?, comm.alloc(4096)?, comm.alloc(1)?);
        let dev_comm = comm.device_communicator(Requirements::new(0).grid_barrier(true))?;
        let function = comm.load(enqueue, include_ptx!("examples"))?;
        items.write(&own)?;
        // SAFETY: the kernel checks its indices, and all ranks launch it.
        unsafe { function.launch(&dev_comm, Grid::new(4, 64), (items.as_slice(), queue.sym_ptr(), length.sym_ptr())) }?;
        queue.slice(..length.read()?[0] as usize)?.read()
    })?;
    for (rank, mut queue) in (0..).zip(queues) {
        let mut right = Vec::from_iter((0..8).flat_map(items_of).filter(|item| item % 8 == rank));
        [&mut queue, &mut right].into_iter().for_each(|items| items.sort_unstable());
        assert_eq!(queue, right);
        println!("rank {rank} has its {} items", queue.len());
    }
    Ok(())
}
