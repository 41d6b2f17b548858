//! Each operation out of place, in a graph, with the same buffers for every call.

use anyhow::{Result, ensure};
use symfuse::cudarc::driver::{CudaSlice, DevicePtr, result};
use symfuse::{
    Algorithm, CollectiveOptions, Collectives, Communicator, Grid, ReduceOp, Requirements, SymBuffer, World, bf16,
};
use symfuse_benchmark_kernels::empty;

use crate::PTX;
use crate::operation::{Combine, Kind, Operation};
use crate::pattern::{Element, Patterns, Sums};
use crate::reference::Scalar;
use crate::results::{Ceiling, CollectiveCall, Contender, Message, Results};
use crate::rivals::{self, CppKernel, HEADERS, Nccl, arguments};
use crate::setting::Setting;
use crate::shapes::{Op, ROOT};
use crate::timing::{self, Samples};

pub const RANKS: [u32; 3] = [2, 4, 8];
pub const SMALLEST: usize = 1 << 10;
pub const LARGEST: usize = 256 << 20;

/// The most blocks that any contender gives a rank.
pub fn block_budget(ranks: u32) -> u32 {
    128 / ranks
}

/// One rank's part of a measurement.
struct Timed {
    message: Message,
    contender: Contender,
    setting: String,
    samples: Samples,
    right: bool,
}

/// One rank's buffers of one element type, and what it has measured.
struct Rank<'a> {
    comm: &'a Communicator,
    patterns: &'a Patterns,
    element: Element,
    calls: Vec<Timed>,
    enqueues: Vec<Timed>,
}

/// Every setting times NCCL on windows. The default one times all the rest too.
pub fn measure(world: &World, setting: &Setting, results: &mut Results) -> Result<()> {
    let (nccl, patterns) = (Nccl::find()?, world.each(Patterns::new)?);
    measure_element::<f32>(world, &patterns, &nccl, setting, &setting.ops, Element::F32, results)?;
    if setting.ops.contains(&Op::AllReduce) {
        measure_element::<bf16>(world, &patterns, &nccl, setting, &[Op::AllReduce], Element::Bf16, results)?;
    }
    if setting.is_default() {
        results.ceilings.push(ceiling(world, &patterns)?);
    }
    Ok(())
}

fn measure_element<T: Scalar>(
    world: &World,
    patterns: &[Patterns],
    nccl: &Nccl,
    setting: &Setting,
    ops: &[Op],
    element: Element,
    results: &mut Results,
) -> Result<()> {
    let load_cpp = || rivals::load_kernels(&world.ranks()[0])?.kernel(&format!("all_reduce_{}", element.name()));
    let cpp = setting.is_default().then(load_cpp).transpose()?;

    let ranks = world.each_with(patterns, |comm, patterns| {
        let mut rank = Rank { comm, patterns, element, calls: Vec::new(), enqueues: Vec::new() };
        let mut windows = [comm.alloc::<T>(LARGEST / size_of::<T>())?, comm.alloc(LARGEST / size_of::<T>())?];
        let addresses = windows.each_ref().map(SymBuffer::address);
        ops.iter().try_for_each(|&op| rank.nccl(nccl, op, addresses, Some(setting)))?;
        if let Some(cpp) = &cpp {
            let (on, plain) = (Collectives::new(comm, &CollectiveOptions::new())?, plain_buffers(comm)?);
            for &op in ops {
                rank.symfuse((Contender::Symfuse, &on), op, LARGEST, &mut windows)?;
                rank.symfuse((Contender::SymfuseStaged, &on), op, LARGEST, &mut windows)?;
                rank.nccl(nccl, op, plain.each_ref().map(|buffer| address_of(comm, buffer)), None)?;
            }
            for algorithm in [Algorithm::OneShot, Algorithm::TwoShot, Algorithm::Pull] {
                let on = Collectives::new(comm, &CollectiveOptions::new().algorithm(algorithm))?;
                rank.symfuse((Contender::SymfuseForced, &on), Op::AllReduce, 4 << 20, &mut windows)?;
            }
            rank.nccl_blocks(cpp, &windows, addresses)?;
        }
        comm.host_barrier()?;
        Ok([rank.calls, rank.enqueues])
    })?;
    for (kind, list) in [&mut results.collectives, &mut results.enqueues].into_iter().enumerate() {
        for (index, Timed { message, contender, setting, .. }) in ranks[0][kind].iter().enumerate() {
            let parts = || ranks.iter().map(|rank| &rank[kind][index]);
            ensure!(parts().all(|part| part.right), "{contender:?} with {setting} gave a wrong result for {message:?}");
            let micros = timing::summarise(&parts().map(|part| part.samples.clone()).collect::<Vec<_>>());
            list.push(CollectiveCall { message: *message, contender: *contender, setting: setting.clone(), micros });
        }
    }
    Ok(())
}

fn address_of<T>(comm: &Communicator, buffer: &impl DevicePtr<T>) -> u64 {
    buffer.device_ptr(&comm.stream().expect("a GPU rank")).0
}

fn plain_buffers(comm: &Communicator) -> symfuse::Result<[CudaSlice<u8>; 2]> {
    let stream = comm.stream().expect("a GPU rank");
    comm.host_barrier()?;
    let buffers = [stream.alloc_zeros(LARGEST)?, stream.alloc_zeros(LARGEST)?];
    comm.host_barrier().map(|()| buffers)
}

impl Rank<'_> {
    fn messages(&self, op: Op, largest: usize) -> impl Iterator<Item = Message> + use<> {
        let (ranks, element) = (self.comm.size(), self.element);
        let sizes = std::iter::successors(Some(SMALLEST), |bytes| Some(4 * bytes));
        sizes.take_while(move |&bytes| bytes <= largest).map(move |bytes| Message { op, ranks, element, bytes })
    }

    /// With no setting, the addresses are plain buffers.
    fn nccl(&mut self, nccl: &Nccl, op: Op, addresses: [u64; 2], setting: Option<&Setting>) -> symfuse::Result<()> {
        let contender = if setting.is_some() { Contender::Nccl } else { Contender::NcclPlain };
        for message in self.messages(op, setting.map_or(LARGEST, Setting::largest)) {
            // SAFETY: the buffers hold the largest message, and all ranks go through the same sizes.
            let call = unsafe { nccl.call(self.comm, message, addresses) };
            let name = setting.map_or_else(|| "plain buffers".to_owned(), Setting::to_string);
            match self.time(contender, name, message, addresses, call) {
                Err(symfuse::Error::Unsupported(why)) if setting.is_some_and(Setting::can_be_refused) => {
                    (self.comm.rank() == 0).then(|| eprintln!("This setting ends here: {why}"));
                    break;
                }
                timed => timed?,
            }
        }
        Ok(())
    }

    fn symfuse<T: Scalar>(
        &mut self,
        (contender, on): (Contender, &Collectives),
        op: Op,
        largest: usize,
        [send, recv]: &mut [SymBuffer<T>; 2],
    ) -> symfuse::Result<()> {
        let operation = Operation { kind: op.kind(), combine: Combine::Op(ReduceOp::Sum), root: ROOT };
        let place = [self.comm.rank(), self.comm.size()];
        for message in self.messages(op, largest) {
            let plan = match op.kind() {
                Kind::Collective(collective) => on.plan(collective, message.count() * size_of::<T>()),
                Kind::SendRecv => None,
            };
            let setting = plan.map(|plan| {
                format!("{:?} on {} blocks of {} threads", plan.algorithm, plan.blocks, plan.block_threads)
            });
            let [sent, received] = message.lengths();
            self.time(contender, setting.unwrap_or_default(), message, [send.address(), recv.address()], || {
                let (send, recv) = (send.slice(..sent)?, recv.slice_mut(..received)?);
                let (send, recv) =
                    if contender == Contender::SymfuseStaged { (send.staged(), recv.staged()) } else { (send, recv) };
                operation.call(on, place, Some(send.into()), recv.into())
            })?;
        }
        Ok(())
    }

    /// Few blocks start sooner and many move more, so it gets the best of several grids, with each of
    /// symfuse's block sizes, started early and not.
    fn nccl_blocks<T: symfuse::Element>(
        &mut self,
        cpp: &CppKernel,
        windows: &[SymBuffer<T>; 2],
        addresses: [u64; 2],
    ) -> symfuse::Result<()> {
        let (comm, budget) = (self.comm, block_budget(self.comm.size()));
        let dev_comm = comm.device_communicator(Requirements::new(budget).nccl_headers(HEADERS))?;
        let nccl_comm = dev_comm.nccl_bytes().expect("a GPU rank");
        let [send, recv] = windows.each_ref().map(|window| rivals::sym_ptr(window, 0));
        for message in self.messages(Op::AllReduce, LARGEST) {
            let per_rank = message.bytes / comm.size() as usize;
            let mut grids =
                [32 << 10, 8 << 10, 2 << 10].map(|per_block| (per_rank / per_block).clamp(1, budget as usize)).to_vec();
            grids.dedup();
            let launches = [160, 256, 512].into_iter().flat_map(|threads| [(threads, false), (threads, true)]);
            for (blocks, (threads, starts_early)) in
                grids.into_iter().flat_map(|blocks| launches.clone().map(move |launch| (blocks, launch)))
            {
                let cpp = cpp.starting_early(starts_early);
                let share = per_rank / blocks / size_of::<T>();
                // SAFETY: the shares cover the message, and all ranks launch alike.
                let call =
                    || unsafe { cpp.launch(comm, blocks as u32, threads, arguments!(nccl_comm[0], send, recv, share)) };
                self.time(
                    Contender::NcclBlocks,
                    format!("{blocks} blocks of {threads} threads, early start {starts_early}"),
                    message,
                    addresses,
                    call,
                )?;
            }
        }
        Ok(())
    }

    /// Times and checks one size.
    fn time(
        &mut self,
        contender: Contender,
        setting: String,
        message: Message,
        [send, recv]: [u64; 2],
        mut call: impl FnMut() -> symfuse::Result<()>,
    ) -> symfuse::Result<()> {
        let Self { comm, patterns, element, .. } = *self;
        let (bytes, outputs) = (message.bytes, message.outputs(comm.rank(), recv));
        // SAFETY: the buffers are this rank's and outlive the graph. The host barriers keep the
        // patterns' kernels, which fill the GPU, apart from the collectives.
        let (samples, right) = unsafe {
            patterns.write(element, &message.input(comm.rank(), send))?;
            comm.host_barrier()?;
            // NCCL connects its ranks in a first call, which it cannot do during a capture.
            call()?;
            comm.host_barrier()?;
            outputs.iter().try_for_each(|output| patterns.poison(element, output))?;
            let samples = timing::in_graph(comm, (LARGEST / bytes).clamp(4, 100) as u32, &mut call)?;
            (samples, outputs.iter().try_fold(true, |_, output| patterns.are_right(element, output))?)
        };
        let is_a_library_call = matches!(contender, Contender::Symfuse | Contender::Nccl | Contender::NcclPlain);
        if (message.op, bytes) == (Op::AllReduce, SMALLEST) && is_a_library_call {
            let samples = timing::on_host(comm, call)?;
            self.enqueues.push(Timed { message, contender, setting: setting.clone(), samples, right });
        }
        self.calls.push(Timed { message, contender, setting, samples, right });
        Ok(())
    }
}

fn ceiling(world: &World, patterns: &[Patterns]) -> Result<Ceiling> {
    let samples = world.each_with(patterns, |comm, patterns| {
        let (function, buffers) = (comm.load(empty, PTX)?, plain_buffers(comm)?);
        let ([from, to], stream) =
            (buffers.each_ref().map(|buffer| address_of(comm, buffer)), comm.stream().expect("a GPU rank"));
        // SAFETY: the buffers are this rank's, and they and the function outlive the graphs.
        unsafe {
            patterns.write(Element::F32, &Sums { address: from, first: 0, count: LARGEST / 4, of: 0..1 })?;
            let copy = || {
                if comm.rank() == 0 { result::memcpy_dtod_async(to, from, LARGEST, stream.cu_stream()) } else { Ok(()) }
            };
            let copies = timing::in_graph(comm, 8, || Ok(copy()?))?;
            Ok((copies, timing::in_graph(comm, 200, || function.launch(&patterns.dev_comm, Grid::new(1, 32), ()))?))
        }
    })?;
    let (copies, launches): (Vec<_>, Vec<_>) = samples.into_iter().unzip();
    Ok(Ceiling {
        ranks: world.ranks().len() as u32,
        copy: timing::summarise(&copies[..1]),
        launch: timing::summarise(&launches),
    })
}
