//! The time from a ready communicator to the end of its first collective, with nothing compiled yet.

use std::time::Instant;

use anyhow::{Result, ensure};
use symfuse::{CollectiveOptions, Collectives, F8E5M2, Sum, World};

pub const RANKS: u32 = 8;
const LEN: usize = 1 << 20;

/// The sum of this type is the largest kernel, and a pull loads the copy too.
pub fn seconds(world: &World) -> Result<f64> {
    let start = Instant::now();
    let sums = world.each(|comm| {
        let (collectives, mut data) = (Collectives::new(comm, &CollectiveOptions::new())?, comm.alloc(LEN)?);
        data.write(&vec![F8E5M2::from_f32(1.0); LEN])?;
        collectives.all_reduce_in_place(&mut data, Sum)?;
        data.read()
    })?;
    let seconds = start.elapsed().as_secs_f64();
    ensure!(sums.concat().iter().all(|sum| sum.to_f32() == RANKS as f32), "the first call gave a wrong result");
    Ok(seconds)
}
