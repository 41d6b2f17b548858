//! Writes inputs and checks outputs on the GPU, one byte at a time and with none of the primitives.
//!
//! Each element of each rank is a random level from -8 to 7. The host gives the bits of each level
//! and of each sum of them, chosen so that sums are exact in any order.

use bytemuck::{Pod, Zeroable};
use symfuse_kernels::{Block, Coop, DevComm, SymPtr, kernel};

/// Level 0 is this entry of the table, which has twice as many.
pub const ZERO: usize = 64;

/// The sums of the levels of `ranks` ranks from `first_rank` on.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Pattern {
    pub address: u64,
    /// Where in the inputs the first element comes from.
    pub first: u64,
    pub count: u64,
    pub table: SymPtr<u32>,
    pub element_bytes: u32,
    pub first_rank: u32,
    pub ranks: u32,
    /// Flipped in every element.
    pub poison: u32,
}

impl Pattern {
    #[inline(always)]
    unsafe fn for_own_bytes(&self, mut visit: impl FnMut(*mut u8, u8)) {
        let block = Block::this();
        let mut index = u64::from(block.index() * block.size() + block.thread_rank());
        while index < self.count {
            // Eight ranks take four bits each of one hash.
            let hash = (self.first + index + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            let levels =
                ((hash ^ hash >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 32) as u32 >> (4 * self.first_rank);
            let entry = (0..self.ranks).fold(ZERO as u32, |sum, rank| sum + (levels >> (4 * rank) & 15) - 8);
            let bits = self.table.local().add(entry as usize).read() ^ self.poison;
            let element = (self.address + index * u64::from(self.element_bytes)) as *mut u8;
            (0..self.element_bytes).for_each(|byte| visit(element.add(byte as usize), (bits >> (8 * byte)) as u8));
            index += u64::from(block.count() * block.size());
        }
    }
}

kernel! {
    pub unsafe fn write_pattern(_comm: DevComm, pattern: Pattern) {
        pattern.for_own_bytes(|byte, right| byte.write(right));
    }

    /// Sets `wrong` if any element differs.
    pub unsafe fn check_pattern(_comm: DevComm, pattern: Pattern, wrong: SymPtr<u32>) {
        pattern.for_own_bytes(|byte, right| {
            if byte.read() != right {
                wrong.local().write(1);
            }
        });
    }
}
