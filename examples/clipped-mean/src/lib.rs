//! A fused collective that is safe to call: it averages gradients over the ranks, clips them and casts them to bf16.

use bytemuck::{Pod, Zeroable};
use clipped_mean_kernels::{SUPPORT_KERNELS, clipped_mean};
use symfuse::kernels::SymPtr;
use symfuse::{
    Communicator, Executor, ExecutorOptions, Function, Grid, Input, Output, Pieces, Ptx, Requirements, Result,
    Signature, bf16, include_ptx, require,
};

static PTX: Ptx = include_ptx!("kernels");
const BLOCKS: u32 = 4;

/// What the ranks compare in each call, and what an error shows of it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
struct Clip {
    count: u64,
    limit: f64,
}

impl Signature for Clip {
    const NAME: &'static str = "clipped_mean";
}

pub struct ClippedMean {
    executor: Executor,
    function: Function<(SymPtr<f32>, SymPtr<bf16>, u64, f32)>,
}

impl ClippedMean {
    /// All ranks make this call together.
    pub fn new(comm: &Communicator) -> Result<Self> {
        require!(comm.properties().lsa_size == comm.size(), "`clipped_mean` needs all its ranks in one node");
        let executor = Executor::new(comm, SUPPORT_KERNELS, PTX, &ExecutorOptions::new(Requirements::new(BLOCKS)))?;
        Ok(Self { executor, function: comm.load(clipped_mean, PTX)? })
    }

    /// Every rank's `recv` gets the mean of all ranks' `send`, within `-limit..=limit`.
    pub fn run<'a>(
        &'a self,
        send: impl Into<Input<'a, f32>>,
        recv: impl Into<Output<'a, bf16>>,
        limit: f32,
    ) -> Result<()> {
        let buffers = [send.into().named("send").loaded_by_peers(), recv.into().named("recv").stored_by_peers()];
        let signature = Clip { count: buffers[0].len() as u64, limit: limit.into() };
        self.executor.call(signature, buffers).run(|launches, sides| {
            require!(limit > 0.0, "`limit` is {limit}; it must be positive");
            // SAFETY: the kernel keeps to its piece of the two buffers, and ends with a barrier.
            unsafe {
                launches.in_pieces(sides, Pieces::default(), |launches, piece| {
                    let [send, recv] = piece.places;
                    let arguments = (send.sym_ptr(), recv.sym_ptr(), piece.len, limit);
                    launches.launch(&self.function, Grid::new(BLOCKS, 256), arguments)
                })
            }
        })
    }
}
