use clipped_mean::ClippedMean;
use symfuse::{Communicator, Options, Result, World, bf16};

const RANKS: usize = 4;
const LEN: usize = 10_001;

fn gradients(comm: &Communicator, step: usize) -> Vec<f32> {
    (0..LEN).map(|index| ((index + step) % 21) as f32 - 13.0 + 2.0 * comm.rank() as f32).collect()
}

fn assert_right(found: &[bf16], step: usize) {
    let right = (0..LEN).map(|index| bf16::from_f32((((index + step) % 21) as f32 - 10.0).clamp(-6.5, 6.5)));
    assert!(found.iter().copied().eq(right), "step {step}");
}

fn on_windows_and_plain_buffers(comm: &Communicator) -> Result<()> {
    let (mean, mut send, mut recv) = (ClippedMean::new(comm)?, comm.alloc(LEN)?, comm.alloc(LEN)?);
    send.write(&gradients(comm, 0))?;
    mean.run(&send, &mut recv, 6.5)?;
    assert_right(&recv.read()?, 0);

    // `staged` makes a plain buffer of a window, which is the only kind that a simulated rank has.
    send.write(&gradients(comm, 1))?;
    mean.run(send.slice(..)?.staged(), recv.slice_mut(..)?.staged(), 6.5)?;
    assert_right(&recv.read()?, 1);

    if let Some(stream) = comm.stream() {
        let send = stream.clone_htod(&gradients(comm, 2))?;
        comm.host_barrier()?;
        mean.run(&send, &mut recv, 6.5)?;
        assert_right(&recv.read()?, 2);
        comm.host_barrier()?;
    }
    comm.host_barrier()
}

fn in_a_graph(comm: &Communicator) -> Result<()> {
    let (mean, mut send, mut recv) = (ClippedMean::new(comm)?, comm.alloc(LEN)?, comm.alloc(LEN)?);
    let mut graph = comm.capture(|| mean.run(send.slice(..)?.staged(), recv.slice_mut(..)?.staged(), 6.5))?;
    for step in 0..3 {
        send.write(&gradients(comm, step))?;
        // SAFETY: the buffers and the collective are alive, and all ranks replay.
        unsafe { graph.launch() }?;
        assert_right(&recv.read()?, step);
    }
    comm.host_barrier()
}

fn with_another_count_on_rank_2(comm: &Communicator) -> Result<()> {
    let (mean, send, mut recv) = (ClippedMean::new(comm)?, comm.alloc(LEN)?, comm.alloc(LEN)?);
    let count = if comm.rank() == 2 { 1000 } else { LEN };
    let outcome = mean.run(send.slice(..count)?, recv.slice_mut(..count)?, 6.5).and_then(|()| comm.synchronize());
    let message = outcome.expect_err("the ranks disagree").to_string();
    assert!(message.contains("rank 2 called Clip { count: 1000, limit: 6.5 }"), "{message}");
    println!("{message}");
    Ok(())
}

fn check(world: &World) -> Result<()> {
    world.each(on_windows_and_plain_buffers)?;
    world.each(in_a_graph)?;
    world.each(with_another_count_on_rank_2).map(drop)
}

fn main() -> Result<()> {
    // SAFETY: no other thread has started.
    unsafe { symfuse::prepare_shared_gpu(RANKS as u32) }?;
    check(&World::gpu(&[0; RANKS], &Options::new())?)
}

#[test]
fn on_simulated_ranks() -> Result<()> {
    check(&World::cpu(RANKS, &Options::new())?)
}
