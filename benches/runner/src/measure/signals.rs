//! Two ranks signal each other in turn, with one thread each.

use anyhow::{Result, ensure};
use symfuse::kernels::Signal;
use symfuse::{Grid, Requirements, World};
use symfuse_benchmark_kernels::ping_pong;
use symfuse_harness::timing::{self, Micros};
use symfuse_support::cpp::{CppModule, arguments};

use super::nccl::RIVALS;
use super::pattern::PTX;
use crate::results::SignalTrip;

const ROUNDS: u32 = 2000;

/// The one-way times of a signal that is added to, and of one that is set.
pub fn measure(world: &World) -> Result<Vec<SignalTrip>> {
    let rival = CppModule::load(&world.ranks()[0], RIVALS)?.kernel("ping_pong")?;
    let mut ranks = world.each(|comm| {
        Ok((comm.alloc::<Signal>(1)?, comm.device_communicator(Requirements::new(1))?, comm.load(ping_pong, PTX)?))
    })?;
    let mut time = |sets: u32, is_ours: bool| -> Result<Micros> {
        let samples = world.each_with(&mut ranks, |comm, (signal, dev_comm, function)| {
            signal.write(&[Signal::default()])?;
            let (place, rank) = (signal.sym_ptr(), comm.rank());
            let [own, peer] = [rank, 1 - rank].map(|rank| place.peer(&dev_comm.handle(), rank));
            // SAFETY: each rank has its signal, and both launch alike.
            let samples = unsafe {
                timing::in_graph(comm, 1, &mut || match is_ours {
                    true => function.launch(dev_comm, Grid::new(1, 1), (place, ROUNDS, sets)),
                    false => rival.launch(comm, 1, 1, arguments![own, peer, rank, ROUNDS, sets]),
                })
            }?;
            Ok((Vec::from_iter(samples.iter().map(|micros| micros / f64::from(2 * ROUNDS))), signal.read()?[0].value))
        })?;
        let (samples, counts): (Vec<_>, Vec<_>) = samples.into_iter().unzip();
        ensure!(counts == [(samples[0].len() as u32 + 1) * ROUNDS; 2], "the signals ended at {counts:?}");
        Ok(timing::summarise(&samples))
    };
    [0, 1]
        .into_iter()
        .map(|sets| Ok(SignalTrip { is_set: sets == 1, symfuse: time(sets, true)?, atomic_ref: time(sets, false)? }))
        .collect()
}
