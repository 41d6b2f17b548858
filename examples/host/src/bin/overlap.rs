//! Runs a producer and a reduce-scatter in turn, and then side by side on two streams.

use std::time::Instant;

use symfuse::{Backend, Grid, Requirements, include_ptx};
use symfuse_example_kernels::overlap::{TILE, produce, reduce_scatter};

fn main() -> symfuse::Result<()> {
    let times = symfuse_examples::world()?.each(|comm| {
        let (own_tiles, steps, replays) =
            if comm.properties().backend == Backend::Cpu { (1, 32, 1) } else { (128, 64, 20) };
        let tiles = own_tiles * comm.size();
        let (partial, ready) = (comm.alloc((tiles * TILE) as usize)?, comm.alloc(own_tiles as usize)?);
        let (mut sums, side) = (comm.alloc_local((own_tiles * TILE) as usize)?, comm.side_stream()?);
        let dev_comm = comm.device_communicator(Requirements::new(16))?;
        let (producer, consumer) =
            (comm.load(produce, include_ptx!("examples"))?, comm.load(reduce_scatter, include_ptx!("examples"))?);
        let (producing, consuming) = (Grid::new(tiles.min(128), 256).barriers(0), Grid::new(own_tiles.min(16), 128));
        let (partial, ready) = (partial.sym_ptr(), ready.sym_ptr());

        let time = |overlaps: bool| {
            sums.write(&vec![0.0; sums.len()])?;
            // SAFETY: the buffers have the tiles, all ranks launch alike, and the consumers leave the producers room.
            let mut graph = comm.capture(|| unsafe {
                side.fork()?;
                producer.launch_beside(&side, &dev_comm, producing, (partial, ready, tiles, steps))?;
                if !overlaps {
                    side.join()?;
                }
                consumer.launch(&dev_comm, consuming, (partial, ready, sums.as_slice_mut()))?;
                side.join()
            })?;
            let start = Instant::now();
            // SAFETY: as above.
            (0..replays).try_for_each(|_| unsafe { graph.launch() }).and_then(|()| comm.host_barrier())?;
            let time = start.elapsed() / replays;
            for (own, sum) in (0..).zip(sums.read()?) {
                let index = (own / TILE * comm.size() + comm.rank()) * TILE + own % TILE;
                assert_eq!(sum, (28 + 8 * (index % 7)) as f32);
            }
            Ok(time)
        };
        // The first pair warms the GPU up.
        [false, true, false, true].into_iter().map(time).collect::<symfuse::Result<Vec<_>>>()
    })?;
    println!("every tile has its sum; in turn that takes {:.2?}, and overlapped {:.2?}", times[0][2], times[0][3]);
    Ok(())
}
