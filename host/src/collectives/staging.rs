//! The memory through which buffers go that peers need and cannot reach. Each direction has two
//! slots, which a call's [pieces](super::pipeline) use in turn.

use std::sync::Arc;

use cudarc::driver::CudaStream;
use symfuse_kernels::SymPtr;

use super::operand::Place;
use crate::error::require;
use crate::{Backend, Communicator, Result, SymBuffer, SymView};

/// Staged blocks start at multiples of this.
const ALIGNMENT: u64 = 512;
const SLOTS: u64 = 4;
/// The memory starts with this many bytes that stay zero. The slots follow, and then the sums of an RMSNorm.
pub const ZEROS: u64 = 512 << 10;
/// Enough for a few of the longest rows.
const FEWEST_SUMS: usize = 256 << 10;

pub(super) struct Staging {
    memory: SymBuffer<u8>,
    slots_bytes: u64,
    /// Where the copies run beside the communication. Ranks that share a GPU have none: there the
    /// two need the same memory bandwidth, and more streams could block each other's queues.
    pub copy_stream: Option<Arc<CudaStream>>,
}

impl Staging {
    pub fn new(comm: &Communicator, bytes: usize) -> Result<Self> {
        let (ranks, least) = (comm.size(), (SLOTS * ALIGNMENT) as usize * comm.size() as usize);
        require!(bytes >= least, "`staging_bytes` is {bytes}; {ranks} ranks need at least {least}");
        let memory = comm.alloc(bytes.saturating_add(ZEROS as usize + (bytes / 4).max(FEWEST_SUMS)))?;
        let has_own_gpu = matches!(comm.properties().backend, Backend::Gpu { ranks_on_device: 1, .. });
        let copy_stream = comm.stream().filter(|_| has_own_gpu).map(|own| own.context().new_stream()).transpose()?;
        Ok(Self { memory, slots_bytes: bytes as u64 / ALIGNMENT * ALIGNMENT, copy_stream })
    }

    pub fn bytes(&self) -> usize {
        self.memory.len()
    }

    pub fn zeros(&self) -> u64 {
        self.memory.address()
    }

    /// Peers may still read these after the kernel that wrote them has ended, so they are no slot.
    pub fn sums(&self) -> SymPtr<u8> {
        self.memory.sym_ptr().add(ZEROS + self.slots_bytes)
    }

    pub fn sums_bytes(&self) -> u64 {
        self.bytes() as u64 - ZEROS - self.slots_bytes
    }

    /// The most bytes of each of `blocks` blocks that a slot holds.
    pub fn piece(&self, blocks: u32) -> u64 {
        self.slots_bytes / SLOTS / u64::from(blocks) / ALIGNMENT * ALIGNMENT
    }

    /// About the most launches of a call.
    pub fn launches(&self, bytes: u64, blocks: u32) -> u64 {
        5 * bytes.div_ceil(self.piece(blocks))
    }

    /// The slots for what is sent and for what is received, in this piece's turn.
    pub fn slots(&self, piece: u64) -> [Place; 2] {
        let start = Place::of(SymView::from(&self.memory));
        [0, 2].map(|first| start.at(ZEROS + (first + piece % 2) * self.piece(1)))
    }
}
