//! Runs an MLP layer that is sharded over the ranks, and compares it with the whole layer.

use symfuse::{Grid, Requirements, SymBuffer, include_ptx};
use symfuse_example_kernels::mlp::{self, mlp};

const WIDTH: usize = mlp::WIDTH as usize;
const UNITS: usize = mlp::UNITS as usize;
const BLOCKS: u32 = 4;

fn values(count: usize, seed: f32) -> Vec<f32> {
    (0..count).map(|index| (seed * (index * index % 1009) as f32).sin()).collect()
}

fn multiply(matrix: &[f32], vector: &[f64]) -> impl Iterator<Item = f64> {
    matrix.chunks(vector.len()).map(move |row| row.iter().zip(vector).map(|(&a, b)| f64::from(a) * b).sum())
}

fn main() -> symfuse::Result<()> {
    let world = symfuse_examples::world()?;
    let units = world.ranks().len() * UNITS;
    let (x, bias) = (values(WIDTH, 1.0), values(WIDTH, 2.0));
    let (up, down) = (values(units * WIDTH, 3.0), values(WIDTH * units, 4.0));

    let sharded = world.each(|comm| {
        let own = comm.rank() as usize * UNITS;
        let own_down: Vec<_> = down.chunks(units).flat_map(|row| &row[own..own + UNITS]).copied().collect();
        let upload =
            |values: &[f32]| comm.alloc(values.len()).and_then(|mut buffer| buffer.write(values).map(|()| buffer));
        let inputs = [upload(&x)?, upload(&up[own * WIDTH..][..UNITS * WIDTH])?, upload(&own_down)?, upload(&bias)?];
        let (partial, y) = (comm.alloc(WIDTH)?, comm.alloc(WIDTH)?);
        let dev_comm = comm.device_communicator(Requirements::new(BLOCKS))?;
        let function = comm.load(mlp, include_ptx!("examples"))?;

        let [x, up, down, bias] = inputs.each_ref().map(SymBuffer::sym_ptr);
        let grid = Grid::new(BLOCKS, 128).shared_bytes(size_of::<[f32; UNITS]>() as u32);
        // The kernel's last barrier lets the second launch reuse `partial`.
        for _ in 0..2 {
            // SAFETY: the buffers and the grid have the kernel's shapes, and all ranks launch alike.
            unsafe { function.launch(&dev_comm, grid, (x, up, down, bias, partial.sym_ptr(), y.sym_ptr())) }?;
        }
        y.read()
    })?;

    let x: Vec<_> = x.into_iter().map(f64::from).collect();
    let hidden: Vec<_> = multiply(&up, &x).map(|sum| sum.max(0.0)).collect();
    let whole: Vec<_> = multiply(&down, &hidden).zip(bias).map(|(sum, bias)| sum + f64::from(bias)).collect();
    for y in sharded {
        assert!(y.iter().zip(&whole).all(|(&found, right)| (f64::from(found) - right).abs() < 1e-3));
    }
    println!("every rank matches the whole layer, whose output starts {:.3?}", &whole[..3]);
    Ok(())
}
