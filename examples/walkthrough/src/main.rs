use bias_relu_kernels::bias_relu;
use symfuse::{Grid, Options, Requirements, Result, World, bf16, include_ptx};

const BLOCKS: u32 = 2;
const SHARE: u32 = 1000;

fn check(world: &World) -> Result<()> {
    let outputs = world.each(|comm| {
        let len = (BLOCKS * comm.size() * SHARE) as usize;
        let (mut parts, mut bias, output) = (comm.alloc(len)?, comm.alloc(len)?, comm.alloc(len)?);
        let dev_comm = comm.device_communicator(Requirements::new(BLOCKS))?;
        let function = comm.load(bias_relu, include_ptx!("kernels"))?;
        parts.write(&vec![comm.rank() as f32; len])?;
        bias.write(&Vec::from_iter((0..len).map(|index| -((index % 50) as f32))))?;

        let arguments = (parts.sym_ptr(), bias.sym_ptr(), output.sym_ptr(), SHARE.into());
        // SAFETY: the buffers have a share for each block of each rank, and all ranks launch alike.
        unsafe { function.launch(&dev_comm, Grid::new(BLOCKS, 256), arguments) }?;
        output.read()
    })?;
    let sum: usize = (0..outputs.len()).sum();
    for (index, &found) in outputs.iter().flat_map(|output| output.iter().enumerate()) {
        assert_eq!(found, bf16::from_f32(sum.saturating_sub(index % 50) as f32));
    }
    println!("all {} ranks are right", outputs.len());
    Ok(())
}

fn main() -> Result<()> {
    // SAFETY: no other thread has started.
    unsafe { symfuse::prepare_shared_gpu(8) }?;
    check(&World::gpu(&[0; 8], &Options::new())?)
}

#[test]
fn on_simulated_ranks() -> Result<()> {
    check(&World::cpu(8, &Options::new())?)
}
