//! Recording launches once and replaying them.

use std::fmt;
use std::sync::Arc;

use crate::rank::{Device, Rank};
use crate::{Communicator, Result, cpu, gpu};

enum Recording {
    Gpu(gpu::Graph),
    Cpu(cpu::Recording),
}

/// Recorded launches: a CUDA graph, or a list on the CPU back end.
pub struct Graph {
    recording: Recording,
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
        self.rank.begin_set_up("capture", "", Ok(0))?;
        let recording = match &self.rank.device {
            Device::Gpu(gpu) => gpu.capture(record).map(Recording::Gpu),
            Device::Cpu(cpu) => cpu.capture(record).map(Recording::Cpu),
        };
        Ok(Graph { recording: self.rank.all_succeed("capture", recording)?, rank: self.rank.clone() })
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
    /// Every buffer, device communicator and collective that was used while recording is still
    /// alive, and the recorded kernels' contracts hold again.
    pub unsafe fn launch(&mut self) -> Result<()> {
        self.rank.check_health()?;
        match &self.recording {
            Recording::Gpu(graph) => self.rank.gpu("a CUDA graph")?.launch_graph(graph),
            Recording::Cpu(recording) => recording.replay(),
        }
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph").field("rank", &self.rank.properties.rank).finish_non_exhaustive()
    }
}
