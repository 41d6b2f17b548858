//! Launches a minimal all-reduce.

use symfuse::{Grid, Requirements, include_ptx};

fn main() -> symfuse::Result<()> {
    let (blocks, share) = (2, 1000);
    let sums = symfuse_examples::world()?.each(|comm| {
        let mut data = comm.alloc((blocks * comm.size() * share) as usize)?;
        let dev_comm = comm.device_communicator(Requirements::new(blocks))?;
        let function = comm.load(symfuse_example_kernels::all_reduce::all_reduce, include_ptx!("examples"))?;
        data.write(&vec![comm.rank() as f32; data.len()])?;
        // SAFETY: the buffer has a share for each block of each rank, and all ranks launch alike.
        unsafe { function.launch(&dev_comm, Grid::new(blocks, 256), (data.sym_ptr(), share.into())) }?;
        data.read()
    })?;
    assert!(sums.iter().flatten().all(|&sum| sum == 28.0));
    println!("every rank has the sum 28");
    Ok(())
}
