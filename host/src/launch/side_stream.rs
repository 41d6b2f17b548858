//! A rank's further streams.

use std::fmt;
use std::sync::Arc;

use cudarc::driver::CudaStream;

use crate::backend::rank::{OwnedStream, Rank};
use crate::{Args, Communicator, DeviceCommunicator, Function, Grid, Result, Stream, require};

/// A stream whose kernels run beside those of the communicator's, on both back ends.
///
/// Work goes there between a [`fork`](Self::fork) and a [`join`](Self::join), which a [capture](Communicator::capture)
/// records too. Dropping it joins it.
pub struct SideStream {
    stream: Box<dyn OwnedStream>,
    rank: Arc<Rank>,
}

impl Communicator {
    /// Creates a side stream. A [set-up call](crate#set-up-calls).
    ///
    /// # Errors
    ///
    /// If a rank can have no more streams.
    pub fn side_stream(&self) -> Result<SideStream> {
        let stream = self.begin_set_up("side_stream")?.all_succeed(self.rank.device.new_stream())?;
        Ok(SideStream { stream, rank: self.rank.clone() })
    }
}

impl SideStream {
    /// Puts its later work after all that is queued on the communicator's stream.
    ///
    /// # Errors
    ///
    /// CUDA's.
    pub fn fork(&self) -> Result<()> {
        let (device, _context) = (&self.rank.device, self.rank.device.enter()?);
        device.settle().and_then(|()| device.join_streams([Some(self.stream.stream()), None]))
    }

    /// Puts the later work of the communicator's stream, and so the host's next copy, after all that is queued here.
    ///
    /// # Errors
    ///
    /// CUDA's.
    pub fn join(&self) -> Result<()> {
        let _context = self.rank.device.enter()?;
        self.rank.device.join_streams([None, Some(self.stream.stream())])
    }

    /// For another library's kernels. The CPU back end has none.
    pub fn cuda_stream(&self) -> Option<&CudaStream> {
        if let Stream::Cudarc(stream) = self.stream.stream() { Some(stream) } else { None }
    }
}

impl<A: Args> Function<A> {
    /// Enqueues the kernel on `side`.
    ///
    /// # Errors
    ///
    /// As for [`launch`](Self::launch), and if `side` is another rank's.
    ///
    /// # Safety
    ///
    /// As for [`launch`](Self::launch). Kernels that use the same barriers do not run at the same time, and those that
    /// wait for each other fit on the GPU together. `side` is joined before this rank's next set-up call.
    pub unsafe fn launch_beside(
        &self,
        side: &SideStream,
        dev_comm: &DeviceCommunicator,
        grid: Grid,
        args: A,
    ) -> Result<()> {
        require!(
            Arc::ptr_eq(&side.rank, &dev_comm.rank),
            "the side stream belongs to another rank; pass this rank's own"
        );
        self.check(dev_comm, grid)?;
        // SAFETY: the same contract, and the rest is checked.
        unsafe { self.enqueue(Some(side.stream.stream()), dev_comm, Default::default(), grid, args) }
    }
}

impl Drop for SideStream {
    fn drop(&mut self) {
        let _ = self.join();
    }
}

impl fmt::Debug for SideStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SideStream").field("rank", &self.rank.properties.rank).finish_non_exhaustive()
    }
}
