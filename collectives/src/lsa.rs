//! The state behind symfuse's own kernels.

use std::sync::Arc;

use symfuse_collective_kernels::SUPPORT_KERNELS;
use symfuse_host::{
    Backend, Communicator, Copier, Error, Executor, ExecutorOptions, Function, Requirements, Result, SetUp, require,
};
use symfuse_kernels::{DenseMailbox, Parts};

use crate::scratch::{Needs, Scratch};
use crate::tuning::measured::Measured;
use crate::tuning::{self, FULL_BLOCK, Limits, WARP};
use crate::{Algorithm, BufferKind, Collective, CollectiveOptions, PTX, Plan};

/// Between GPUs the links limit the rate, and this many blocks fill them.
const BLOCKS_FOR_LINKS: u32 = 32;
/// Where all ranks are on one GPU, this many in all reach its memory's rate.
const BLOCKS_FOR_ONE_GPU: u32 = 128;
/// With the staging memory and NCCL's rounding up, this keeps a rank's scratch memory under 64 MiB.
const MAILBOX_BUDGET: u64 = 18 << 20;
/// An RMSNorm's spread rows have a slot of the board for each segment.
pub const BOARD_SLOTS: u32 = 1024;
/// Beyond this the dense mailboxes are left out.
const DENSE_BUDGET: u64 = 6 << 20;
/// The rings of all ranks on a GPU, and of any one, take no more than these. More would not stay in the L2 cache.
const RING_BUDGETS: [u64; 2] = [32 << 20, 8 << 20];
const LEAST_STAGING_PER_RANK: usize = 2 << 10;

pub struct Lsa {
    pub options: CollectiveOptions,
    pub limits: Limits,
    pub nodes: u32,
    pub measured: Option<Measured>,
    pub copy: Arc<Function<(Parts, u64)>>,
    pub scratch: Scratch,
}

impl Lsa {
    pub fn new(
        comm: &Communicator,
        set_up: SetUp<'_>,
        options: &CollectiveOptions,
        executor: impl FnOnce(ExecutorOptions) -> Result<Executor>,
    ) -> Result<(Executor, Self)> {
        let (properties, algorithm) = (comm.properties(), options.algorithm);
        let (ranks, nodes) = (properties.size, properties.size / properties.lsa_size);
        if !properties.device_api {
            return Err(Error::NoDeviceApi);
        }
        if nodes > 1 && !matches!(algorithm, Algorithm::Lsa | Algorithm::Pull) {
            return Err(Error::Unsupported(format!("{algorithm:?} works within one node only; use the LSA algorithm")));
        }
        let algorithm = if nodes > 1 { Algorithm::Pull } else { algorithm };

        let (staging_bytes, least) = (options.staging_bytes, LEAST_STAGING_PER_RANK * ranks as usize);
        set_up.agree("`staging_bytes`", Ok(staging_bytes as u64))?;
        require!(staging_bytes >= least, "`staging_bytes` is {staging_bytes}; {ranks} ranks need at least {least}");

        let ranks_on_device = match properties.backend {
            Backend::Gpu { ranks_on_device, .. } => ranks_on_device,
            _ => 0,
        };
        let on_one_gpu = ranks_on_device == ranks;
        let useful = if on_one_gpu { BLOCKS_FOR_ONE_GPU / ranks } else { BLOCKS_FOR_LINKS };
        // Every kernel has room for one block on each multiprocessor.
        let (multiprocessors, push_blocks) = (properties.multiprocessors, properties.small_grid);
        let blocks = options.blocks.unwrap_or(useful.min(multiprocessors).min(options.max_blocks.unwrap_or(u32::MAX)));
        let (ranks_in_node, can_be_dense) = (properties.lsa_size, false);
        let has_rings = nodes == 1 && algorithm != Algorithm::Multimem;
        let own =
            Limits { ranks: ranks_in_node, on_one_gpu, blocks, push_blocks, multiprocessors, has_rings, can_be_dense };
        let mut limits @ Limits { blocks, .. } = shared_limits(set_up, own)?;

        let pushes = algorithm == Algorithm::Lsa || algorithm.shots().is_some();
        let warps = blocks.saturating_mul(options.threads.unwrap_or(0).max(FULL_BLOCK).div_ceil(WARP));
        limits.can_be_dense = (algorithm == Algorithm::Lsa || algorithm.is_dense())
            && ranks <= DenseMailbox::MAX_RANKS
            && u64::from(warps) * u64::from(DenseMailbox::bytes(ranks)) <= DENSE_BUDGET;
        let measured = Measured::agreed(comm, set_up, options, limits)?;

        let mailboxes = if pushes { mailbox_threads(blocks, options.threads.unwrap_or(FULL_BLOCK), ranks)? } else { 0 };
        let requirements = Requirements::new(blocks)
            .multimem(algorithm == Algorithm::Multimem)
            .mailbox_threads(mailboxes)
            .board_slots(if pushes { BOARD_SLOTS } else { 0 });
        let wanted = ExecutorOptions::new(requirements).checks_in_kernels(true).through_nccl(nodes > 1);
        let executor = executor(wanted.staging_bytes(staging_bytes / 2))?;
        let most_on_a_gpu = set_up.gather(Ok(ranks_on_device.into()))?.into_iter().max().unwrap_or(0).max(1);
        let needs = Needs {
            ranks,
            sums_bytes: staging_bytes as u64 / 4,
            dense_mailboxes: if limits.can_be_dense { warps } else { 0 },
            rings: if has_rings { blocks } else { 0 },
            ring_bytes: (staging_bytes as u64 / 4).min(RING_BUDGETS[0] / most_on_a_gpu).min(RING_BUDGETS[1]),
        };
        let scratch = Scratch::new(comm, &needs)?;
        let copy = executor.load(SUPPORT_KERNELS.copy, PTX, options.threads)?;
        Ok((executor, Self { options: options.algorithm(algorithm), limits, nodes, measured, copy, scratch }))
    }

    /// `has_dense_kernel` tells whether there is one for the call's operator and type.
    pub fn plan(&self, collective: Collective, kind: BufferKind, bytes: u64, has_dense_kernel: bool) -> Plan {
        let limits = self.limits_for(has_dense_kernel);
        let measured =
            self.measured.as_ref().and_then(|measured| measured.plan(collective, kind, bytes, limits.can_be_dense));
        measured.unwrap_or_else(|| tuning::plan(&self.options, limits, collective, kind, bytes))
    }

    /// The plan if it had to be by `algorithm`. That of a pull suits a copy of the same shape too.
    pub fn plan_by(&self, algorithm: Algorithm, collective: Collective, bytes: u64) -> Plan {
        tuning::plan(&self.options.algorithm(algorithm), self.limits, collective, BufferKind::Symmetric, bytes)
    }

    /// One with the kernels of a call for which `algorithm` is chosen.
    pub fn plan_like(
        &self,
        algorithm: Algorithm,
        collective: Collective,
        kind: BufferKind,
        has_dense_kernel: bool,
    ) -> Plan {
        let limits = self.limits_for(has_dense_kernel);
        tuning::plan(&self.options.algorithm(algorithm), limits, collective, kind, 0)
    }

    fn limits_for(&self, has_dense_kernel: bool) -> Limits {
        Limits { can_be_dense: self.limits.can_be_dense && has_dense_kernel, ..self.limits }
    }

    /// What copies a call's pieces, on the grid of its `plan`.
    pub fn copier(&self, plan: Plan) -> Copier<'_> {
        Copier { function: &self.copy, grid: plan.grid(), scalar: 0, item_bytes: 1 }
    }
}

/// GPUs may differ, and all ranks need the same grid.
fn shared_limits(set_up: SetUp<'_>, own: Limits) -> Result<Limits> {
    let least = |own: u32| Ok::<_, Error>(set_up.gather(Ok(own.into()))?.into_iter().min().unwrap_or(1).max(1) as u32);
    let (blocks, push_blocks) = (least(own.blocks)?, least(own.push_blocks.min(own.blocks))?);
    Ok(Limits { blocks, push_blocks, multiprocessors: least(own.multiprocessors)?, ..own })
}

/// As many of a block's threads as the budget has room for.
fn mailbox_threads(blocks: u32, threads: u32, ranks: u32) -> Result<u32> {
    let fits = |&lanes: &u32| Requirements::new(blocks).mailbox_threads(lanes).mailbox_bytes(ranks) <= MAILBOX_BUDGET;
    let lanes = (1..=threads.div_ceil(WARP)).map(|warps| warps * WARP).rfind(fits).unwrap_or(0);
    require!(
        lanes > 0,
        "the mailboxes of {blocks} blocks and {ranks} ranks need too much memory; use fewer blocks, or pull"
    );
    Ok(lanes)
}

#[cfg(test)]
mod tests {
    use symfuse_host::{Options, World};

    use super::*;

    #[test]
    fn ranks_with_different_gpus_pick_the_same_grid() {
        let plans = World::cpu(3, &Options::new()).unwrap().each(|comm| {
            let multiprocessors = [132, 20, 78][comm.rank() as usize];
            let (blocks, push_blocks) = (multiprocessors.min(BLOCKS_FOR_LINKS), multiprocessors / 2);
            let (has_rings, can_be_dense) = (false, false);
            let own =
                Limits { ranks: 3, on_one_gpu: false, blocks, push_blocks, multiprocessors, has_rings, can_be_dense };
            let (limits, options) = (shared_limits(comm.begin_set_up("limits")?, own)?, CollectiveOptions::new());
            let blocks =
                |bytes| tuning::plan(&options, limits, Collective::AllReduce, BufferKind::Symmetric, bytes).blocks;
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
