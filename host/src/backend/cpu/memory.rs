//! The simulated ranks' memory: one flat range with a slot per rank, as NCCL lays it out.

use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

use memmap2::{MmapOptions, MmapRaw, UncheckedAdvice};

use crate::common::threads::lock;
use crate::{Error, Result};

/// Each rank's slot is 64 GiB of address space. Only touched pages take memory.
pub const STRIDE_4G: u8 = 16;
pub const STRIDE: u64 = (STRIDE_4G as u64) << 32;
/// A multiple of every page size. A spare one follows each window, so that an overrun is a fault.
const GRANULE: u64 = 64 << 10;

pub struct FlatRange {
    map: MmapRaw,
    pub ranks: u32,
    /// Sorted. A range stays listed until its pages are zero again.
    extents: Mutex<Vec<(Range<u64>, Weak<Extent>)>>,
}

/// One window's bytes in every rank's slot.
pub struct Extent {
    pub range: Range<u64>,
    memory: Arc<FlatRange>,
}

impl FlatRange {
    pub fn new(ranks: u32) -> Result<Self> {
        let map = MmapOptions::new().len((u64::from(ranks) * STRIDE) as usize).no_reserve_swap().map_anon();
        let map = map.map_err(|error| {
            Error::Simulator(format!("cannot reserve 64 GiB of address space per rank; lift `ulimit -v`: {error}"))
        })?;
        Ok(Self { map: map.into(), ranks, extents: Mutex::default() })
    }

    pub fn flat_base(&self) -> u64 {
        self.map.as_mut_ptr() as u64
    }

    /// Takes the first gap that fits. Its pages are zero.
    pub fn allocate(self: &Arc<Self>, bytes: u64) -> Result<Arc<Extent>> {
        let after = |end: u64| end.next_multiple_of(GRANULE) + GRANULE;
        let mut extents = lock(&self.extents);
        let (mut start, mut index) = (GRANULE, 0);
        while let Some((taken, _)) = extents.get(index).filter(|(taken, _)| after(start + bytes) > taken.start) {
            (start, index) = (after(taken.end), index + 1);
        }
        let limit = (physical_memory() / u64::from(self.ranks)).min(STRIDE.saturating_sub(start + GRANULE));
        if bytes > limit {
            return Err(Error::Simulator(format!(
                "{bytes} bytes for each of {} ranks do not fit in memory; the limit is {limit}",
                self.ranks,
            )));
        }
        let extent = Arc::new(Extent { range: start..start + bytes, memory: self.clone() });
        extents.insert(index, (extent.range.clone(), Arc::downgrade(&extent)));
        Ok(extent)
    }

    /// Every window, kept alive for as long as the list is.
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
