//! The time from a ready communicator to the end of its first collective, with nothing compiled yet.

use std::time::Instant;

use symfuse::{CollectiveOptions, Collectives, F8E5M2, Result, Sum, World};

pub const RANKS: u32 = 8;

/// The sum of this type is the largest kernel, and a pull loads the copy too.
pub fn seconds(world: &World) -> Result<f64> {
    let start = Instant::now();
    let ends = world.each(|comm| {
        let (collectives, mut data) =
            (Collectives::new(comm, &CollectiveOptions::new())?, comm.alloc::<F8E5M2>(4 << 20)?);
        collectives.all_reduce_in_place(&mut data, Sum)?;
        comm.synchronize().map(|()| start.elapsed())
    })?;
    Ok(ends.into_iter().max().unwrap_or_default().as_secs_f64())
}
