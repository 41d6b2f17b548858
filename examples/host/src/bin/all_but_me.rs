//! Gives each rank the sum of the others' values.

use symfuse::{Grid, Requirements, include_ptx};
use symfuse_example_kernels::all_but_me::all_but_me;

const COUNT: usize = 1000;

fn main() -> symfuse::Result<()> {
    let sums = symfuse_examples::world()?.each(|comm| {
        let (mut input, output) = (comm.alloc(COUNT)?, comm.alloc(COUNT)?);
        let dev_comm = comm.device_communicator(Requirements::new(1))?;
        let function = comm.load(all_but_me, include_ptx!("examples"))?;
        input.write(&[1 << comm.rank(); COUNT])?;
        // SAFETY: both buffers have the count, and all ranks launch alike.
        unsafe { function.launch(&dev_comm, Grid::new(1, 256), (input.sym_ptr(), output.sym_ptr(), COUNT as u32)) }?;
        // The kernel's last barrier has waited for the peers' reads, so the input is free.
        input.write(&[0; COUNT])?;
        output.read()
    })?;
    for (rank, sums) in sums.iter().enumerate() {
        assert_eq!(*sums, [0xff ^ 1 << rank; COUNT]);
        println!("rank {rank} has {:08b}", sums[0]);
    }
    Ok(())
}
