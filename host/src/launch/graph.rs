//! Recording launches once and replaying them.

use std::fmt;
use std::sync::Arc;

use crate::backend::rank::{Rank, Recording};
use crate::{Communicator, Result};

/// Recorded launches: a CUDA graph, or a list on the CPU back end.
pub struct Graph {
    recording: Box<dyn Recording>,
    rank: Arc<Rank>,
}

impl Communicator {
    /// Records, without running them, the launches that `record` makes on the communicator's
    /// stream. A [set-up call](crate#set-up-calls).
    ///
    /// # Errors
    ///
    /// The error of `record`. It may not wait for the stream, copy to or from the host, or make set-up calls.
    pub fn capture(&self, record: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let recording = self.begin_set_up("capture")?.all_succeed(self.rank.device.capture(Box::new(record)))?;
        Ok(Graph { recording, rank: self.rank.clone() })
    }
}

impl Graph {
    /// Enqueues the recorded launches on the communicator's stream.
    ///
    /// # Errors
    ///
    /// If a kernel of this rank has failed.
    ///
    /// # Safety
    ///
    /// Every buffer, device communicator and executor that was used while recording is still
    /// alive, and the recorded kernels' contracts hold again.
    pub unsafe fn launch(&mut self) -> Result<()> {
        self.rank.health().check().and_then(|()| self.recording.replay())
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph").field("rank", &self.rank.properties.rank).finish_non_exhaustive()
    }
}
