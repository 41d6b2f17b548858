//! The simulated ranks' memory: one flat range with a slot per rank, as NCCL lays it out.

use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

use memmap2::{MmapOptions, MmapRaw, UncheckedAdvice};
use symfuse_simulator::{Buffer, GAP, Machine, Simulator};

use crate::backend::rank::Label;
use crate::common::threads::lock;
use crate::{Error, Result};

/// Each rank's slot is 64 GiB of address space. Only touched pages take memory.
pub const STRIDE_4G: u8 = 16;
pub const STRIDE: u64 = (STRIDE_4G as u64) << 32;
/// A multiple of every page size.
const GRANULE: u64 = 64 << 10;

pub struct FlatRange {
    map: MmapRaw,
    pub ranks: u32,
    pub simulator: Simulator,
    /// Sorted. A range stays listed until its pages are zero again.
    extents: Mutex<Vec<(Range<u64>, Weak<Extent>)>>,
}

/// One buffer's bytes in every rank's slot.
pub struct Extent {
    pub range: Range<u64>,
    pub is_window: bool,
    memory: Arc<FlatRange>,
}

impl FlatRange {
    /// Gives `machine` its memory, and starts it.
    pub fn new(machine: Machine) -> Result<Self> {
        let ranks = machine.ranks.len() as u32;
        let map = MmapOptions::new().len((u64::from(ranks) * STRIDE) as usize).no_reserve_swap().map_anon();
        let map = map.map_err(|error| {
            Error::Simulator(format!("cannot reserve 64 GiB of address space per rank; lift `ulimit -v`: {error}"))
        })?;
        let simulator =
            Simulator::start(Machine { flat_base: map.as_ptr() as u64, stride_bits: STRIDE.ilog2(), ..machine });
        let simulator = simulator.map_err(|error| Error::Unsupported(format!("cannot start a thread: {error}")))?;
        Ok(Self { map: map.into(), ranks, simulator, extents: Mutex::default() })
    }

    pub fn flat_base(&self) -> u64 {
        self.map.as_mut_ptr() as u64
    }

    /// Takes the first gap that fits. Its pages are zero. With no `owner` it is a window.
    pub fn allocate(self: &Arc<Self>, bytes: u64, owner: Option<u32>, label: Label) -> Result<Arc<Extent>> {
        let after = |end: u64| end.next_multiple_of(GRANULE) + GAP;
        let mut extents = lock(&self.extents);
        let (mut start, mut index) = (GAP, 0);
        while let Some((taken, _)) = extents.get(index).filter(|(taken, _)| after(start + bytes) > taken.start) {
            (start, index) = (after(taken.end), index + 1);
        }
        let limit = (physical_memory() / u64::from(self.ranks)).min(STRIDE.saturating_sub(start + GAP));
        if bytes > limit {
            return Err(Error::Simulator(format!(
                "{bytes} bytes for each of {} ranks do not fit in memory; the limit is {limit}",
                self.ranks,
            )));
        }
        let extent = Arc::new(Extent { range: start..start + bytes, is_window: owner.is_none(), memory: self.clone() });
        let Label { role, element, element_bytes, origin } = label;
        // SAFETY: the extent unmaps it, and every launch holds the extents that it may use.
        unsafe {
            self.simulator.map(Buffer { offsets: extent.range.clone(), owner, role, element, element_bytes, origin })
        };
        extents.insert(index, (extent.range.clone(), Arc::downgrade(&extent)));
        Ok(extent)
    }

    /// Every buffer, kept alive for as long as the list is.
    pub fn live(&self) -> Vec<Arc<Extent>> {
        lock(&self.extents).iter().filter_map(|(_, extent)| extent.upgrade()).collect()
    }
}

fn physical_memory() -> u64 {
    // SAFETY: `sysconf` only reads.
    unsafe { libc::sysconf(libc::_SC_PHYS_PAGES).saturating_mul(libc::sysconf(libc::_SC_PAGESIZE)).unsigned_abs() }
}

impl Drop for Extent {
    fn drop(&mut self) {
        self.memory.simulator.unmap(self.range.start);
        let bytes = (self.range.end - self.range.start).next_multiple_of(GRANULE) as usize;
        let zeroed = (0..u64::from(self.memory.ranks)).all(|rank| {
            let start = (rank * STRIDE + self.range.start) as usize;
            // SAFETY: no buffer or launch holds the extent any more, so nothing sees its pages vanish.
            unsafe { self.memory.map.unchecked_advise_range(UncheckedAdvice::DontNeed, start, bytes) }.is_ok()
        });
        if zeroed {
            lock(&self.memory.extents).retain(|(range, _)| range.start != self.range.start);
        }
    }
}
