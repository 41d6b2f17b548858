//! A launch, and the map of the memory that it runs in.

use core::ops::Range;

use crate::links::Traffic;

/// The memory that one rank's kernels may touch.
#[derive(Clone, Debug)]
pub struct Machine {
    /// The rank that runs the kernels, among those that reach each other's memory.
    pub rank: u64,
    /// How many those are.
    pub ranks: u64,
    /// Rank `r`'s memory starts at `flat_base + r * stride`.
    pub flat_base: u64,
    /// In bytes.
    pub stride: u64,
    /// The live windows, as offsets into each rank's memory.
    pub windows: Vec<Range<u64>>,
    /// The addresses of other memory, which only this rank uses.
    pub private: Vec<Range<u64>>,
    /// Where kernels report to the host. The simulator only [passes it on](crate::thread::fault_sink).
    pub fault_sink: u64,
}

impl Machine {
    /// The rank whose window holds these bytes. As on the hardware, the word that holds a
    /// window's last byte is mapped whole.
    pub(crate) fn owner(&self, address: u64, bytes: u64) -> Option<u64> {
        let flat = address.checked_sub(self.flat_base)?;
        let (rank, offset) = (flat / self.stride, flat % self.stride);
        let holds = |window: &Range<u64>| window.contains(&offset) && offset + bytes <= window.end.next_multiple_of(4);
        (rank < self.ranks && self.windows.iter().any(holds)).then_some(rank)
    }
}

/// One kernel launch of one rank.
pub struct Launch<'a> {
    /// What it may touch.
    pub machine: &'a Machine,
    /// The blocks along x, y and z.
    pub grid: [u32; 3],
    /// The threads of a block along x, y and z.
    pub block: [u32; 3],
    /// Each block's [dynamic shared memory](crate::thread::dynamic_shared).
    pub shared_bytes: u32,
    /// What each thread runs.
    pub body: &'a dyn Fn(),
    /// Filled in as it runs.
    pub traffic: Traffic,
}
