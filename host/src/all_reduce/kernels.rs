//! The ready-made kernels of one all-reduce, and the state that they share.

use bytemuck::must_cast;
use symfuse_kernels::entries::{PullArgs, PushArgs, find_pull, find_push};
use symfuse_kernels::{Element, Kernel, abi};

use super::tuning::{self, FULL_BLOCK, Limits, Plan};
use super::{Algorithm, AllReduceOptions, CALL, ReduceOp};
use crate::error::require;
use crate::{
    Args, Backend, Communicator, DeviceCommunicator, Error, Function, Grid, READY_MADE_PTX, Requirements, Result,
    SymBuffer, SymView,
};

/// Between GPUs the links limit the rate, and this many blocks fill them.
const BLOCKS_FOR_LINKS: u32 = 32;
/// Where all ranks are on one GPU, this many in all reach its memory's rate.
const BLOCKS_FOR_ONE_GPU: u32 = 128;
/// More blocks only slow the CPU back end down.
const BLOCKS_FOR_CPU: u32 = 2;
/// With NCCL's rounding up and the barriers, this keeps a rank's scratch memory under 64 MiB.
const MAILBOX_BUDGET: u64 = 48 << 20;

pub struct Kernels {
    /// Each is there if the algorithm can need it.
    pull: Option<Function<PullArgs>>,
    push: Option<Function<PushArgs>>,
    dev_comm: DeviceCommunicator,
    options: AllReduceOptions,
    limits: Limits,
}

impl Kernels {
    pub fn new(comm: &Communicator, element: &str, options: &AllReduceOptions) -> Result<Self> {
        let (properties, algorithm) = (comm.properties(), options.algorithm);
        let (threads, multimem) = (options.threads.unwrap_or(FULL_BLOCK), algorithm == Algorithm::Multimem);

        comm.rank.require_device_api()?;
        if multimem && !properties.multimem {
            return Err(Error::NoMultimem);
        }
        if properties.lsa_size != properties.size {
            return Err(Error::Unsupported(format!(
                "only {} of the {} ranks can reach each other's memory; use `Algorithm::Nccl`",
                properties.lsa_size, properties.size,
            )));
        }

        let name = |family: &str| entry_name(family, options.op, element);
        let pulls = matches!(algorithm, Algorithm::Lsa | Algorithm::Pull | Algorithm::Multimem);
        let pushes = matches!(algorithm, Algorithm::Lsa | Algorithm::OneShot | Algorithm::TwoShot);
        let pull =
            pulls.then(|| load(comm, find_pull(&name(if multimem { "multimem" } else { "pull" })), element, options));
        let pull = pull.transpose()?;
        let push = pushes.then(|| load(comm, find_push(&name("push")), element, options)).transpose()?;

        let on_one_gpu =
            matches!(properties.backend, Backend::Gpu { ranks_on_device, .. } if ranks_on_device == properties.size);
        let useful = match properties.backend {
            Backend::Cpu => BLOCKS_FOR_CPU,
            Backend::Gpu { .. } if on_one_gpu => BLOCKS_FOR_ONE_GPU / properties.size,
            Backend::Gpu { .. } => BLOCKS_FOR_LINKS,
        };
        let fits = [
            pull.as_ref().map(|pull| pull.resident_blocks(threads)),
            push.as_ref().map(|push| push.resident_blocks(threads)),
        ];
        let fit = fits.into_iter().flatten().try_fold(useful, |least, fit| Ok(least.min(fit?)));
        // GPUs may differ, and all ranks need the same grid.
        let least = |own: Result<u32>| {
            Ok::<_, Error>(comm.rank.gather(CALL, own.map(u64::from))?.into_iter().min().unwrap_or(1).max(1) as u32)
        };
        let max_blocks = options.blocks.unwrap_or(least(fit)?);
        let small_grid = least(Ok(comm.rank.as_gpu().map_or(u32::MAX, |gpu| gpu.overlap().small_grid)))?;
        let limits =
            Limits { ranks: properties.size, on_one_gpu, blocks: max_blocks, push_blocks: max_blocks.min(small_grid) };

        let mailboxes = if pushes { mailbox_threads(max_blocks, threads, properties.size)? } else { 0 };
        let dev_comm =
            comm.device_communicator(Requirements::new(max_blocks).multimem(multimem).mailboxes(mailboxes))?;
        pull.iter().try_for_each(|pull| pull.check(&dev_comm, Grid::new(max_blocks, threads)))?;
        push.iter().try_for_each(|push| push.check(&dev_comm, Grid::new(max_blocks, threads)))?;
        Ok(Self { pull, push, dev_comm, options: *options, limits })
    }

    pub fn plan(&self, bytes: usize) -> Plan {
        tuning::plan(&self.options, self.limits, bytes)
    }

    pub fn scratch_bytes(&self) -> usize {
        self.dev_comm.mailboxes.as_ref().map_or(0, SymBuffer::len)
    }

    /// # Safety
    ///
    /// The views are this rank's, have one length, and are the same or disjoint.
    pub unsafe fn launch<T: Element>(&self, send: SymView<'_, T>, recv: SymView<'_, T>) -> Result<()> {
        let Plan { algorithm, blocks, threads } = self.plan(send.len() * size_of::<T>());
        let (dev_comm, grid, count) = (&self.dev_comm, Grid::new(blocks, threads), send.len() as u64);
        let pushed = |shots: u32| (send.address(), recv.address(), count, shots);
        // SAFETY: the same contract, and the plan is the same on all ranks.
        unsafe {
            match (algorithm, &self.push, &self.pull) {
                (Algorithm::OneShot, Some(push), _) => push.launch(dev_comm, grid, pushed(1)),
                (Algorithm::TwoShot, Some(push), _) => push.launch(dev_comm, grid, pushed(2)),
                (_, _, Some(pull)) => {
                    pull.launch(dev_comm, grid, (must_cast(send.sym_ptr()), must_cast(recv.sym_ptr()), count))
                }
                _ => Err(Error::Unsupported(format!("no kernel is loaded for {algorithm:?}"))),
            }
        }
    }
}

/// Wrapping sums and products have the same bits whatever the sign, so they share kernels.
fn entry_name(family: &str, op: ReduceOp, element: &str) -> String {
    let (op, element) = match op {
        ReduceOp::Sum => ("sum", element.replace('i', "u")),
        ReduceOp::Product => ("product", element.replace('i', "u")),
        ReduceOp::Min => ("min", element.to_owned()),
        ReduceOp::Max => ("max", element.to_owned()),
    };
    format!("symfuse_all_reduce_{family}_{op}_{element}")
}

fn load<A: Args>(
    comm: &Communicator,
    kernel: Option<Kernel<A>>,
    element: &str,
    options: &AllReduceOptions,
) -> Result<Function<A>> {
    // Only the switch lacks any.
    let kernel = kernel.ok_or_else(|| {
        Error::Unsupported(match options.op {
            ReduceOp::Sum => format!("the switch cannot add {element}; use the LSA algorithm"),
            _ => "the switch only sums; use the LSA algorithm".to_owned(),
        })
    })?;
    comm.load_for(kernel, READY_MADE_PTX, options.threads.filter(|&threads| Some(threads) > kernel.max_threads()))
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

    #[test]
    fn mailboxes_shrink_to_stay_within_64_mib() {
        assert_eq!(mailbox_threads(32, 512, 8).unwrap(), 512);
        for (blocks, ranks) in [(32, 72), (32, 128), (2112, 2), (132, 128)] {
            let lanes = mailbox_threads(blocks, 1024, ranks).unwrap();
            assert!(lanes < 1024 && blocks * 64 * lanes * ranks < 60 << 20, "{blocks} blocks, {ranks} ranks");
        }
        assert!(mailbox_threads(4096, 32, 128).unwrap_err().to_string().contains("4096 blocks and 128 ranks"));
    }
}
