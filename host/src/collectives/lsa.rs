//! The state behind symfuse's own collectives, and what each call needs of it.

use std::sync::Arc;

use symfuse_kernels::abi;

use super::call::{Collective, Transfer};
use super::fused::BOARD_SLOTS;
use super::hierarchy::{Levels, has_hierarchy};
use super::kernels::Kernels;
use super::moves::reduction_of;
use super::staging::Staging;
use super::tuning::{self, FULL_BLOCK, Limits, Plan};
use super::{Algorithm, CALL, CollectiveOptions};
use crate::error::require;
use crate::rank::Rank;
use crate::{Backend, Communicator, DeviceCommunicator, Error, Requirements, Result, SymBuffer};

/// Between GPUs the links limit the rate, and this many blocks fill them.
const BLOCKS_FOR_LINKS: u32 = 32;
/// Where all ranks are on one GPU, this many in all reach its memory's rate.
const BLOCKS_FOR_ONE_GPU: u32 = 128;
/// More blocks only slow the CPU back end down.
const BLOCKS_FOR_CPU: u32 = 2;
/// With the staging memory and NCCL's rounding up, this keeps a rank's scratch memory under 64 MiB.
const MAILBOX_BUDGET: u64 = 18 << 20;

pub(super) struct Lsa {
    pub rank: Arc<Rank>,
    pub kernels: Kernels,
    pub dev_comm: DeviceCommunicator,
    pub staging: Staging,
    pub options: CollectiveOptions,
    pub limits: Limits,
}

impl Lsa {
    pub fn new(comm: &Communicator, options: &CollectiveOptions) -> Result<Self> {
        let (rank, properties, algorithm) = (&comm.rank, comm.properties(), options.algorithm);
        let (ranks, threads) = (properties.size, options.threads.unwrap_or(FULL_BLOCK));
        rank.require_device_api()?;
        let spans_nodes = properties.lsa_size < ranks;
        if spans_nodes && !matches!(algorithm, Algorithm::Lsa | Algorithm::Pull) {
            return Err(Error::Unsupported(format!("{algorithm:?} works within one node only; use the LSA algorithm")));
        }
        let algorithm = if spans_nodes { Algorithm::Pull } else { algorithm };

        let on_one_gpu = matches!(properties.backend, Backend::Gpu { ranks_on_device, .. } if ranks_on_device == ranks);
        // Every kernel has room for one block on each multiprocessor.
        let (fit, small_grid) = rank.as_gpu().map_or((BLOCKS_FOR_CPU, u32::MAX), |gpu| {
            let useful = if on_one_gpu { BLOCKS_FOR_ONE_GPU / ranks } else { BLOCKS_FOR_LINKS };
            (useful.min(gpu.multiprocessors_per_rank()), gpu.overlap().small_grid)
        });
        let multiprocessors = rank.as_gpu().map_or(BLOCKS_FOR_CPU, |gpu| gpu.multiprocessors_per_rank());
        let blocks = options.blocks.unwrap_or(fit);
        let own = Limits { ranks: properties.lsa_size, on_one_gpu, blocks, push_blocks: small_grid, multiprocessors };
        let limits @ Limits { blocks, .. } = shared_limits(rank, own)?;

        let pushes = matches!(algorithm, Algorithm::Lsa | Algorithm::OneShot | Algorithm::TwoShot);
        let mailboxes = if pushes { mailbox_threads(blocks, threads, ranks)? } else { 0 };
        let requirements = Requirements { has_desk: true, ..Requirements::new(blocks) }
            .multimem(algorithm == Algorithm::Multimem)
            .mailbox_threads(mailboxes)
            .board_slots(if pushes { BOARD_SLOTS } else { 0 });
        let kernels = Kernels::new(rank.clone(), options.threads);
        if matches!(properties.backend, Backend::Gpu { ranks_on_device: 2.., .. }) {
            // It tells the peers when another kernel cannot be loaded.
            rank.all_succeed(CALL, kernels.copy())?;
        }
        Ok(Self {
            rank: rank.clone(),
            kernels,
            staging: Staging::new(comm, options.staging_bytes)?,
            dev_comm: comm.device_communicator(requirements)?,
            options: options.algorithm(algorithm),
            limits,
        })
    }

    pub fn nodes(&self) -> u32 {
        self.rank.properties.size / self.limits.ranks
    }

    /// Whether NCCL is needed for no more than the steps between nodes.
    pub fn runs(&self, collective: Collective) -> bool {
        self.nodes() == 1 || has_hierarchy(collective)
    }

    pub fn plan(&self, collective: Collective, bytes: u64) -> Plan {
        tuning::plan(&self.options, self.limits, collective, bytes)
    }

    pub fn scratch_bytes(&self) -> usize {
        self.staging.bytes() + self.dev_comm.mailboxes.as_ref().map_or(0, SymBuffer::len)
    }

    /// Loads every kernel that the call may need on any rank, and checks its grid.
    pub fn prepare(&self, collective: Collective, transfer: &Transfer) -> Result<()> {
        let plan = self.plan(collective, transfer.bytes);
        let reduction = reduction_of(collective, plan, transfer);
        let (multimem, grid) = (plan.algorithm == Algorithm::Multimem, plan.grid());
        if multimem && collective != Collective::AllReduce {
            return Err(Error::Unsupported(format!("the switch does no {collective:?}; use the LSA algorithm")));
        }
        if let Some(by) = reduction.filter(|by| by.scalar.is_some()) {
            self.kernels.scale(by.element.name)?.check(&self.dev_comm, grid)?;
        }
        if plan.pushes() {
            self.kernels.push(reduction)?.check(&self.dev_comm, grid)?;
            if transfer.bytes > 0 {
                return Ok(());
            }
        } else if let Some(by) = reduction {
            let levels = (self.nodes() > 1).then(|| Levels::of(by, self));
            let (by, divides) = levels.map_or((by, false), |levels| (levels.within, levels.divides));
            if divides {
                self.kernels.divide(by.element.name)?.check(&self.dev_comm, grid)?;
            }
            self.kernels.pull(by, multimem)?.check(&self.dev_comm, grid)?;
        }
        self.kernels.copy()?.check(&self.dev_comm, grid)
    }
}

/// GPUs may differ, and all ranks need the same grid.
fn shared_limits(rank: &Rank, own: Limits) -> Result<Limits> {
    let least =
        |own: u32| Ok::<_, Error>(rank.gather(CALL, Ok(own.into()))?.into_iter().min().unwrap_or(1).max(1) as u32);
    let (blocks, push_blocks) = (least(own.blocks)?, least(own.push_blocks.min(own.blocks))?);
    Ok(Limits { blocks, push_blocks, multiprocessors: least(own.multiprocessors)?, ..own })
}

/// As many of a block's threads as the budget has room for.
fn mailbox_threads(blocks: u32, threads: u32, ranks: u32) -> Result<u32> {
    let fits = |lanes: &u32| u64::from(blocks) * u64::from(abi::mailbox_bytes(*lanes, ranks)) <= MAILBOX_BUDGET;
    let rows = 1..=threads.div_ceil(abi::MAILBOX_ROW_LANES);
    let lanes = rows.map(|rows| rows * abi::MAILBOX_ROW_LANES).rfind(fits).unwrap_or(0);
    require!(
        lanes > 0,
        "the mailboxes of {blocks} blocks and {ranks} ranks need too much memory; use fewer blocks, or pull"
    );
    Ok(lanes)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Options, World};

    #[test]
    fn ranks_with_different_gpus_pick_the_same_grid() {
        let plans = World::cpu(3, &Options::new()).unwrap().each(|comm| {
            let multiprocessors = [132, 20, 78][comm.rank() as usize];
            let (blocks, push_blocks) = (multiprocessors.min(BLOCKS_FOR_LINKS), multiprocessors / 2);
            let own = Limits { ranks: 3, on_one_gpu: false, blocks, push_blocks, multiprocessors };
            let (limits, options) = (shared_limits(&comm.rank, own)?, CollectiveOptions::new());
            let blocks = |bytes| tuning::plan(&options, limits, Collective::AllReduce, bytes).blocks;
            Ok([blocks(64 << 10), blocks(1 << 30), limits.multiprocessors])
        });
        assert_eq!(plans.unwrap(), [[10, 20, 20]; 3]);
    }

    #[test]
    fn mailboxes_shrink_to_stay_within_their_budget() {
        assert_eq!(mailbox_threads(32, 512, 8).unwrap(), 512);
        for (blocks, ranks) in [(32, 72), (32, 128), (2112, 2), (64, 128)] {
            let lanes = mailbox_threads(blocks, 1024, ranks).unwrap();
            assert!(lanes < 1024 && blocks * 64 * lanes * ranks < 19 << 20, "{blocks} blocks, {ranks} ranks");
        }
        assert!(mailbox_threads(4096, 32, 128).unwrap_err().to_string().contains("4096 blocks and 128 ranks"));
    }
}
