//! Moving real bytes between ranks with symfuse's kernels, and checking them.

use std::iter;

use anyhow::{Result, bail, ensure};
use fastrand::Rng;
use symfuse::{Algorithm, CollectiveOptions, Collectives, ReduceOp, World};

/// What one rank sends to one other. An odd number takes the kernels' narrow accesses as well as their wide ones.
const WORDS: usize = 1031;

/// Every rank sends to every rank, once between barriers and once through mailboxes.
pub fn between_all_pairs(world: &World) -> Result<()> {
    let (ranks, node) = (world.ranks().len(), world.ranks()[0].properties().lsa_size);
    ensure!(node as usize == ranks, "of the {ranks} ranks, only runs of {node} can reach each other's memory");
    [Algorithm::Pull, Algorithm::OneShot].into_iter().try_for_each(|by| check_pairs(&exchange(world, by)?))
}

/// The switch adds all ranks' words, and gives each the sums.
pub fn through_the_switch(world: &World) -> Result<()> {
    let sums = world.each(|comm| {
        let collectives = Collectives::new(comm, &CollectiveOptions::new().algorithm(Algorithm::Multimem))?;
        let mut data = comm.alloc(WORDS)?;
        data.write(&message(comm.rank() as usize, 0))?;
        collectives.all_reduce_in_place(&mut data, ReduceOp::Sum)?;
        comm.host_barrier()?;
        data.read()
    })?;
    check_sums(&sums)
}

fn message(from: usize, to: usize) -> Vec<u32> {
    let mut rng = Rng::with_seed((from as u64) << 32 | to as u64);
    // A new buffer is zeroed, so no word can be right by staying there.
    iter::repeat_with(|| rng.u32(1..)).take(WORDS).collect()
}

/// What each rank has received.
fn exchange(world: &World, algorithm: Algorithm) -> symfuse::Result<Vec<Vec<u32>>> {
    world.each(|comm| {
        let (rank, ranks) = (comm.rank() as usize, comm.size() as usize);
        let collectives = Collectives::new(comm, &CollectiveOptions::new().algorithm(algorithm))?;
        let (mut send, mut recv) = (comm.alloc(ranks * WORDS)?, comm.alloc(ranks * WORDS)?);
        send.write(&(0..ranks).flat_map(|to| message(rank, to)).collect::<Vec<_>>())?;
        collectives.all_to_all(&send, &mut recv)?;
        comm.host_barrier()?;
        recv.read()
    })
}

fn check_pairs(received: &[Vec<u32>]) -> Result<()> {
    for (to, blocks) in received.iter().enumerate() {
        for (from, block) in blocks.chunks(WORDS).enumerate() {
            ensure!(
                block == message(from, to),
                "bytes from rank {from} were wrong when they reached rank {to}; check the link between their GPUs, \
                 and that PCIe ACS and the IOMMU are off"
            );
        }
    }
    Ok(())
}

fn check_sums(sums: &[Vec<u32>]) -> Result<()> {
    let add = |sum, from| iter::zip(sum, message(from, 0)).map(|(sum, word)| u32::wrapping_add(sum, word)).collect();
    let right: Vec<u32> = (0..sums.len()).fold(vec![0; WORDS], add);
    let Some(rank) = sums.iter().position(|sum| *sum != right) else { return Ok(()) };
    bail!("the switch gave rank {rank} wrong sums; check that the fabric manager is running")
}

#[cfg(test)]
mod tests {
    use symfuse::Options;

    use super::*;

    #[test]
    fn bytes_cross_every_link_and_a_damaged_one_names_its_pair() {
        let world = World::cpu(3, &Options::new()).unwrap();
        between_all_pairs(&world).unwrap();
        for comm in world.ranks() {
            let traffic = comm.remote_traffic().unwrap();
            assert!(traffic.loaded + traffic.stored >= (2 * 2 * WORDS * size_of::<u32>()) as u64, "{traffic:?}");
        }
        let mut received = exchange(&world, Algorithm::Pull).unwrap();
        received[1][3 * WORDS - 1] ^= 1;
        let refusal = check_pairs(&received).unwrap_err().to_string();
        assert!(refusal.contains("from rank 2 were wrong when they reached rank 1"), "{refusal}");
    }

    #[test]
    fn ranks_that_cannot_reach_each_other_get_no_yes() {
        let world = World::cpu(4, &Options::new().ranks_per_node(2)).unwrap();
        assert!(between_all_pairs(&world).unwrap_err().to_string().contains("only runs of 2"));
    }

    #[test]
    fn a_sum_that_lacks_a_rank_is_found() {
        through_the_switch(&World::cpu(3, &Options::new()).unwrap()).unwrap();
        assert!(
            check_sums(&[message(0, 0), message(1, 0)]).unwrap_err().to_string().contains("gave rank 0 wrong sums")
        );
    }
}
