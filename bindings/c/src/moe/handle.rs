//! The life of one rank's mixture of experts.

use std::ffi::c_int;

use symfuse_host::{Communicator, Error, Result};
use symfuse_moe::{self as moe, Layout, Shape};

use crate::codes::{DataType, element};
use crate::comm::Comm;
use crate::fields::{check_reserved, given, read_sized};
use crate::handles::{self, Handle};
use crate::part::Part;
use crate::status::{Status, check_pointer, report};

/// How a rank receives its rows.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum MoeLayoutCode {
    /// A row for each token of each rank, with its routes. The experts apply the weights, and add a row's results up.
    MoeByRank = 0,
    /// A row for each route, grouped by expert as for a grouped GEMM. The combine applies the weights.
    MoeByExpert = 1,
}

/// Start from SYMFUSE_MOE_OPTIONS_INITIALIZER, and set the four sizes. All ranks pass the same.
pub type MoeOptions = MoeOptionsFields;

// Later versions may only add fields, and must accept each earlier size.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct MoeOptionsFields {
    pub size: usize,
    /// The most tokens that one rank has in a call.
    pub max_tokens: usize,
    /// The elements in a token.
    pub hidden: usize,
    /// Those of all ranks together, up to 1,024.
    pub experts: usize,
    /// How many of them a token picks, up to 16.
    pub top_k: usize,
    /// By expert, every expert's rows start at a multiple of this many. Zero means 1.
    pub alignment: usize,
    /// Of the tokens and the experts' results: symfuseBfloat16 at first, or symfuseFloat16 or symfuseFloat32.
    pub data_type: DataType,
    /// A symfuseMoeLayoutCode.
    pub layout: u32,
    /// On each rank. With zero they are chosen by size.
    pub blocks: u32,
    /// A limit to that choice, which leaves multiprocessors to other work. Zero is none.
    pub max_blocks: u32,
    /// Whole warps, up to 512. Zero means the default.
    pub block_threads: u32,
    pub reserved: u32,
}

impl MoeOptions {
    /// # Safety
    ///
    /// `options` is null, or points to as many bytes as its first field says.
    unsafe fn read(options: *const Self) -> Result<moe::MoeOptions> {
        // SAFETY: the same contract, and any bits are options.
        let fields @ Self { max_tokens, hidden, experts, top_k, layout, .. } =
            unsafe { read_sized("options", options, "MOE_OPTIONS") }?;
        check_reserved(fields.reserved)?;
        let layouts = [(MoeLayoutCode::MoeByRank, Layout::ByRank), (MoeLayoutCode::MoeByExpert, Layout::ByExpert)];
        let Some((_, layout)) = layouts.into_iter().find(|&(code, _)| code as u32 == layout) else {
            let why = format!("`options->layout` is {layout}; pass symfuseMoeByRank or symfuseMoeByExpert");
            return Err(Error::InvalidArgument(why));
        };
        let mut options = moe::MoeOptions::new(Shape { max_tokens, hidden, experts, top_k }, layout);
        options = given(fields.alignment).fold(options, moe::MoeOptions::alignment);
        options = given(fields.blocks).fold(options, moe::MoeOptions::blocks);
        options = given(fields.max_blocks).fold(options, moe::MoeOptions::max_blocks);
        options = given(fields.block_threads).fold(options, moe::MoeOptions::block_threads);
        Ok(options.element(element(fields.data_type)?))
    }
}

pub struct MoeHandle(Part<moe::Moe>);

/// One rank's dispatch and combine, for any number of layers of one shape, within one node.
pub type Moe = *mut MoeHandle;

impl Handle for MoeHandle {
    const NAME: &str = "moe";
    type Options = moe::MoeOptions;
    type Value = moe::Moe;

    fn set_up(comm: &Communicator, options: &moe::MoeOptions) -> Result<moe::Moe> {
        moe::Moe::new(comm, options)
    }

    fn new(part: Part<moe::Moe>) -> Self {
        Self(part)
    }

    fn part(&self) -> &Part<moe::Moe> {
        &self.0
    }
}

/// Allocates the inbox and loads the kernels. Every rank calls it, from its own thread or process and with no kernel
/// waiting for a peer. If one is refused, all are.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symfuseMoeCreate(moe: *mut Moe, comm: Comm, options: *const MoeOptions) -> Status {
    // SAFETY: the header's contract.
    report("symfuseMoeCreate", || unsafe { handles::create(moe, &[comm], MoeOptions::read(options)) })
}

/// The same from one thread, for all `ranks` ranks in order. `moe` has room for a handle for each.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symfuseMoeCreateAll(
    moe: *mut Moe,
    comms: *const Comm,
    ranks: c_int,
    options: *const MoeOptions,
) -> Status {
    // SAFETY: the header's contract.
    report("symfuseMoeCreateAll", || unsafe {
        handles::create(moe, handles::all_ranks(comms, ranks)?, MoeOptions::read(options))
    })
}

/// Null does nothing. Destroy its graphs first. It may wait for the GPU; but ranks of symfuseCommCreateAll wait for
/// nothing, and keep the memory until they next create a handle or are destroyed.
/// It may also follow symfuseCommDestroy, after which the handle refuses every other call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symfuseMoeDestroy(moe: Moe) -> Status {
    // SAFETY: the header's contract.
    report("symfuseMoeDestroy", || unsafe { handles::destroy(moe) })
}

/// This rank has `count` experts from `first` on. Rank r of n has those from ceil(r * experts / n) on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symfuseMoeGetLocalExperts(moe: Moe, first: *mut usize, count: *mut usize) -> Status {
    // SAFETY: the header's contract.
    report("symfuseMoeGetLocalExperts", || unsafe {
        check_pointer("count", count)?;
        handles::query(moe, "first", first, |moe| moe.local_experts().start)?;
        handles::query(moe, "count", count, |moe| moe.local_experts().len())
    })
}

/// How many rows hold any dispatch in which no rank has more than `tokens`, and no token picks an expert twice.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symfuseMoeGetRows(moe: Moe, tokens: usize, rows: *mut usize) -> Status {
    // SAFETY: the header's contract.
    report("symfuseMoeGetRows", || unsafe { handles::query(moe, "rows", rows, |moe| moe.rows_for(tokens)) })
}

/// The GPU memory that it holds on this rank, besides NCCL's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symfuseMoeGetScratchBytes(moe: Moe, bytes: *mut usize) -> Status {
    // SAFETY: the header's contract.
    report("symfuseMoeGetScratchBytes", || unsafe { handles::query(moe, "bytes", bytes, moe::Moe::scratch_bytes) })
}
