//! Calls that are described by addresses and counts.

use std::ffi::c_int;

use cudarc::driver::sys::CUstream;
use symfuse_kernels::{Element, bf16, f16};

use super::Foreign;
use super::memory::Pointer;
use crate::collectives::call::{Buffers, Call, Kind};
use crate::collectives::fused::Operands;
use crate::collectives::operator::Reduction;
use crate::element::ElementType;
use crate::error::require;
use crate::gpu::Stream;
use crate::{Calls, Collective, Error, NormElement, Normed, ReduceOp, Result};

pub struct RawCall {
    pub collective: Collective,
    /// `send` and `recv`.
    pub buffers: [u64; 2],
    /// The elements in a block.
    pub count: usize,
    pub element: ElementType,
    pub op: Option<ReduceOp>,
    pub root: c_int,
}

pub struct RawNorm {
    /// `input`, `residual`, `weight` and `output`.
    pub buffers: [u64; 4],
    pub output: NormOutput,
    pub tokens: usize,
    pub hidden: usize,
    pub epsilon: f32,
    pub element: ElementType,
}

pub enum NormOutput {
    Unquantised,
    Fp8 { scale: f32 },
    Fp8PerToken { scales: u64 },
}

impl Foreign {
    /// `call` is an error if its type or operator is none, which the peers must hear of like any refusal.
    ///
    /// # Safety
    ///
    /// The stream is live, and the buffers have their lengths until it has done the work.
    pub unsafe fn run(&self, call: Result<RawCall>, stream: CUstream) -> Result<()> {
        self.on(stream, |calls| {
            calls.submit(calls.telling_peers_of_a_refusal(call.and_then(|call| self.describe(call, calls)))?)
        })
    }

    fn describe(&self, call: RawCall, calls: Calls<'_, '_>) -> Result<Call<'_>> {
        let RawCall { collective, buffers, count, element, op, root } = call;
        let (own, ranks) = (self.collectives.rank.properties.rank, self.collectives.rank.properties.size);
        require!((0..ranks as c_int).contains(&root), "`root` is {root} and there are {ranks} ranks, numbered from 0");
        let [send, recv] = [0, 1].map(|side| {
            let pointer = Pointer {
                name: ["`send`", "`recv`"][side],
                address: buffers[side],
                len: count.checked_mul(collective.blocks(ranks)[side] as usize),
                item_bytes: element.bytes,
                // Here the root's block may be in place, and then the other ranks cannot tell where it is.
                may_be_shared: !matches!(collective, Collective::Gather | Collective::Scatter),
            };
            (!collective.root_only()[side] || own == root as u32)
                .then(|| self.buffer(pointer, calls.stream))
                .transpose()
        });
        Ok(Call {
            kind: Kind::Collective(collective),
            buffers: Buffers::Apart([send?, recv?]),
            element,
            reduction: op.map(|op| Reduction { op, element, scalar: None }),
            root: root as u32,
            stream: None,
        })
    }

    /// # Safety
    ///
    /// As for [`run`](Self::run).
    pub unsafe fn all_reduce_rms_norm(&self, norm: Result<RawNorm>, stream: CUstream) -> Result<()> {
        self.on(stream, |calls| {
            calls.telling_peers_of_a_refusal(norm.and_then(|norm| match norm.element.name {
                f16::NAME => self.normalise::<f16>(norm, calls),
                bf16::NAME => self.normalise::<bf16>(norm, calls),
                other => Err(Error::InvalidArgument(format!("`dataType` is {other}; an RMSNorm takes f16 or bf16"))),
            }))
        })
    }

    fn normalise<T: NormElement>(&self, norm: RawNorm, calls: Calls<'_, '_>) -> Result<()> {
        let RawNorm { buffers: [input, residual, weight, output], tokens, hidden, .. } = norm;
        let buffer = |name, address, len, item_bytes| {
            self.buffer(Pointer { name, address, len, item_bytes, may_be_shared: name == "`input`" }, calls.stream)
        };
        let rows = |name, address, item_bytes| buffer(name, address, tokens.checked_mul(hidden), item_bytes);
        let output: Normed<'_, T> = match norm.output {
            NormOutput::Unquantised => rows("`output`", output, size_of::<T>())?.output::<T>().into(),
            NormOutput::Fp8 { scale } => Normed::fp8(rows("`output`", output, 1)?.output(), scale),
            NormOutput::Fp8PerToken { scales } => Normed::fp8_per_token(
                rows("`output`", output, 1)?.output(),
                buffer("`scales`", scales, Some(tokens), size_of::<f32>())?.output(),
            ),
        };
        let operands = Operands::new(
            rows("`input`", input, size_of::<T>())?.input(),
            rows("`residual`", residual, size_of::<T>())?.output(),
            buffer("`weight`", weight, Some(hidden), size_of::<T>())?.input(),
            output,
        );
        calls.normalise(true, operands, norm.epsilon)
    }

    /// The CPU back end has only its own stream.
    fn on<'a>(&'a self, stream: CUstream, call: impl FnOnce(Calls<'a, 'a>) -> Result<()>) -> Result<()> {
        let (stream, calls) =
            (Stream::Foreign(stream as usize), Calls { collectives: &self.collectives, stream: None, group: None });
        match self.collectives.rank.as_gpu() {
            Some(gpu) => gpu.on_callers_stream(stream, || call(Calls { stream: Some(stream), ..calls })),
            None => call(calls),
        }
    }
}
