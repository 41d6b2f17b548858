//! A user's kernel, behind the checked launch.

use std::array;

use bytemuck::{Pod, Zeroable, bytes_of};
use pyo3::FromPyObject;
use symfuse_collective_kernels::SUPPORT_KERNELS;
use symfuse_collectives::PTX;
use symfuse_host::{
    Buffer, Error, Executor, ExecutorOptions, Function, Grid, KernelLibrary, NamedKernel, PackedArgs, Parameter,
    Requirements, Result, Signature, require,
};
use symfuse_kernels::{ElementType, F8E4M3, F8E5M2, ParameterKind, bf16, f16};

use crate::calls::spans::{Span, Use};
use crate::state::State;

/// As many as `kernel!` allows.
const MAX_PARAMETERS: usize = 12;

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct LoadOptions {
    barriers: u32,
    mailbox_threads: u32,
    board_slots: u32,
    grid_barrier: bool,
    multimem: bool,
    staging_bytes: usize,
    /// For each parameter: whether the kernel writes to what it points to.
    are_written: Vec<bool>,
    /// Whether ranks must pass the same value.
    are_compared: Vec<bool>,
}

/// The tensors, the integers and the floats, each in order. A value that is no number has an integer for each byte.
pub type Arguments = (Vec<Span>, Vec<i64>, Vec<f64>);
/// The blocks, the threads and the shared bytes.
pub type Shape = ([u32; 3], [u32; 3], u32);

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
struct Checksums {
    code: u32,
    values: u32,
}

impl Signature for Checksums {
    const NAME: &'static str = "a kernel from Python";

    fn describe(&self, details: &str) -> String {
        format!("a kernel of checksum {:08x} on values of checksum {:08x}{details}", self.code, self.values)
    }

    fn difference(&self, other: &Self) -> &'static str {
        if self.code == other.code { "values that are not `per_rank`" } else { "kernel or its build" }
    }
}

pub struct Kernel {
    /// That of its name and its library.
    checksum: u32,
    kernel: &'static NamedKernel,
    function: Function<PackedArgs>,
    pub executor: Executor,
    options: LoadOptions,
}

impl Kernel {
    /// A set-up call.
    pub fn load(state: &State, library: &'static KernelLibrary, index: usize, options: LoadOptions) -> Result<Self> {
        let (comm, kernel) = (state.comm(), &library.kernels()[index]);
        let LoadOptions { barriers, mailbox_threads, board_slots, grid_barrier, multimem, staging_bytes, .. } = options;
        require!(comm.properties().lsa_size == comm.size(), "a kernel reaches only its node; use a group within one");
        let wanted = Requirements::new(barriers).mailbox_threads(mailbox_threads).board_slots(board_slots);
        let wanted =
            ExecutorOptions::new(wanted.grid_barrier(grid_barrier).multimem(multimem)).staging_bytes(staging_bytes);
        let (function, executor) =
            (comm.load(kernel.kernel(), library.ptx())?, Executor::new(comm, SUPPORT_KERNELS, PTX, &wanted)?);
        let checksum = library.checksum() ^ crc32fast::hash(kernel.kernel().name().as_bytes());
        Ok(Self { checksum, kernel, function, executor, options })
    }

    /// # Safety
    ///
    /// The crate's contract and the kernel's hold, and the options tell what it writes.
    pub unsafe fn launch(
        &self,
        state: &State,
        (tensors, integers, floats): Arguments,
        (blocks, threads, shared_bytes): Shape,
        stream: usize,
    ) -> Result<()> {
        let (parameters, LoadOptions { are_written, are_compared, .. }) = (self.kernel.parameters(), &self.options);
        let (mut tensors, mut integers, mut floats) = (tensors.into_iter(), integers.into_iter(), floats.into_iter());
        let mut spans = [Span::default(); MAX_PARAMETERS];
        let mut values = vec![Vec::new(); parameters.len()];
        for (index, parameter) in parameters.iter().enumerate() {
            match parameter.kind {
                ParameterKind::Value => values[index] = encode(parameter, &mut integers, &mut floats),
                _ => spans[index] = tensors.next().unwrap_or_default(),
            }
        }
        let compared = values.iter().zip(are_compared).filter(|pair| *pair.1).flat_map(|pair| pair.0);
        let signature = Checksums { code: self.checksum, values: crc32fast::hash(&Vec::from_iter(compared.copied())) };
        let are_written = array::from_fn(|index| are_written.get(index) == Some(&true));
        let grid = Grid::xyz(blocks, threads).shared_bytes(shared_bytes);

        // SAFETY: the same contract. The arguments point into the call's buffers.
        unsafe {
            let stream = state.stream(stream);
            let refuse = |cause: Error| {
                self.executor.refuse(stream);
                cause
            };
            state.on_spans(spans, are_written.map(Use::written_if), refuse, |spans| {
                let buffer =
                    |index: usize| parameters.get(index).map(|it| declare(it, spans[index], are_written[index]));
                let buffers: [_; MAX_PARAMETERS] = array::from_fn(|index| buffer(index).unwrap_or_default());
                self.executor.call(signature, buffers).on(stream).run(|launches, sides| {
                    launches.check(&self.function, grid)?;
                    launches.in_one_piece(sides, |launches, places| {
                        let mut arguments = Vec::new();
                        for (((parameter, place), span), value) in parameters.iter().zip(places).zip(spans).zip(&values)
                        {
                            let len = span.1 / parameter.item_bytes.max(1);
                            match parameter.kind {
                                ParameterKind::Value => arguments.extend(value),
                                ParameterKind::SymPtr => arguments.extend(bytes_of(&place.sym_ptr::<u8>())),
                                _ => arguments.extend(bytes_of(&place.slice::<u8>(len as u64))),
                            }
                        }
                        launches.launch(&self.function, grid, self.kernel.pack(&arguments)?)
                    })
                })
            })
        }
    }
}

/// # Safety
///
/// See the crate's contract.
unsafe fn declare<'a>(&Parameter { name, kind, .. }: &Parameter, span: Span, is_written: bool) -> Buffer<'a> {
    // SAFETY: the same contract.
    let buffer = unsafe { if is_written { span.output::<u8>().named(name) } else { span.input::<u8>().named(name) } };
    match (kind, is_written) {
        (ParameterKind::SymPtr, true) => buffer.loaded_by_peers().stored_by_peers(),
        (ParameterKind::SymPtr, false) => buffer.loaded_by_peers(),
        _ => buffer,
    }
}

fn encode(
    parameter: &Parameter,
    integers: &mut impl Iterator<Item = i64>,
    floats: &mut impl Iterator<Item = f64>,
) -> Vec<u8> {
    let mut float = |encode: fn(f64) -> Vec<u8>| floats.next().map(encode).unwrap_or_default();
    match parameter.element {
        Some(ElementType::F64) => float(|value| bytes_of(&value).into()),
        Some(ElementType::F32) => float(|value| bytes_of(&(value as f32)).into()),
        Some(ElementType::F16) => float(|value| bytes_of(&f16::from_f64(value)).into()),
        Some(ElementType::Bf16) => float(|value| bytes_of(&bf16::from_f64(value)).into()),
        Some(ElementType::E4m3) => float(|value| bytes_of(&F8E4M3::from_f64(value)).into()),
        Some(ElementType::E5m2) => float(|value| bytes_of(&F8E5M2::from_f64(value)).into()),
        Some(_) => integers.next().into_iter().flat_map(i64::to_le_bytes).take(parameter.item_bytes).collect(),
        None => integers.take(parameter.item_bytes).map(|byte| byte as u8).collect(),
    }
}
