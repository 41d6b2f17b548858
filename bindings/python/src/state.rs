//! What an open rank owns.

use std::sync::Arc;

use symfuse_collectives::{CollectiveOptions, Collectives};
use symfuse_host::{Backend, Communicator, Properties, Result, Stream, World, require};

use crate::memory::windows::Windows;

pub struct State {
    pub collectives: Collectives,
    pub windows: Windows,
    world: Arc<World>,
    index: usize,
}

impl State {
    pub fn new(world: Arc<World>, index: usize, options: &CollectiveOptions) -> Result<Self> {
        require!(index < world.ranks().len(), "this process has no rank {index}");
        let comm = &world.ranks()[index];
        let options =
            blocks_that_leave_room(comm.properties()).into_iter().fold(*options, CollectiveOptions::max_blocks);
        let collectives = Collectives::new(comm, &options)?;
        Ok(Self { collectives, windows: Windows::default(), world, index })
    }

    pub fn comm(&self) -> &Communicator {
        &self.world.ranks()[self.index]
    }

    pub fn is_simulated(&self) -> bool {
        self.comm().properties().backend == Backend::Cpu
    }

    /// The caller's limit on a kernel's blocks, or a lower one where ranks share a GPU.
    pub fn max_blocks(&self, wanted: Option<u32>) -> Option<u32> {
        wanted.into_iter().chain(blocks_that_leave_room(self.comm().properties())).min()
    }

    /// # Safety
    ///
    /// `handle` is a live CUDA stream, unless the rank is simulated.
    pub unsafe fn stream(&self, handle: usize) -> Option<Stream<'_>> {
        // SAFETY: the same contract.
        (!self.is_simulated()).then(|| unsafe { Stream::from_raw(handle as _) })
    }
}

/// A late rank's matrix products may need eight free multiprocessors in one cluster. So the ranks that share its GPU, and
/// wait for it, take no more than half between them.
fn blocks_that_leave_room(properties: &Properties) -> Option<u32> {
    let Backend::Gpu { ranks_on_device: ranks @ 2.., .. } = properties.backend else { return None };
    Some(properties.multiprocessors * ranks / 2 / (ranks - 1))
}
