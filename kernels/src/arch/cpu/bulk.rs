//! The bulk copy engine. Each copy happens as late as it may, so that a missing wait gives wrong bits.

use std::vec;
use std::vec::Vec;

use super::memory;
use crate::arch::pack::{PACK_BYTES, Pack};
use crate::arch::{STAGE_BYTES, STAGES};

struct Transfer {
    stage: u32,
    address: u64,
    bytes: u32,
}

pub struct Stages {
    packs: Vec<Pack>,
    loads: Vec<Transfer>,
    stores: Vec<Transfer>,
    /// How many of `stores` belong to the batch that has ended.
    ended: usize,
}

impl Transfer {
    /// Each pack's index in the stages, and its address.
    fn packs(&self) -> impl Iterator<Item = (usize, u64)> {
        let addresses = (self.address..self.address + u64::from(self.bytes)).step_by(PACK_BYTES as usize);
        ((self.stage * STAGE_BYTES) as usize / PACK_BYTES as usize..).zip(addresses)
    }
}

impl Stages {
    pub unsafe fn open() -> Self {
        let packs = vec![Pack::default(); (STAGES * STAGE_BYTES) as usize / PACK_BYTES as usize];
        Self { packs, loads: Vec::new(), stores: Vec::new(), ended: 0 }
    }

    pub unsafe fn load(&mut self, stage: u32, address: u64, bytes: u32) {
        assert!(self.stores.iter().all(|store| store.stage != stage), "a stage is loaded while it is being stored");
        self.loads.push(Transfer { stage, address, bytes });
    }

    pub unsafe fn await_load(&mut self, stage: u32, _turn: u32) {
        for load in self.loads.extract_if(.., |load| load.stage == stage) {
            // SAFETY: the caller's range is valid.
            load.packs().for_each(|(index, address)| self.packs[index] = unsafe { memory::load_pack::<true>(address) });
        }
    }

    pub unsafe fn store(&mut self, stage: u32, address: u64, bytes: u32) {
        self.stores.push(Transfer { stage, address, bytes });
    }

    pub unsafe fn end_batch(&mut self) {
        for store in self.stores.drain(..self.ended) {
            // SAFETY: the caller's range is valid.
            store
                .packs()
                .for_each(|(index, address)| unsafe { memory::store_pack::<true>(address, self.packs[index]) });
        }
        self.ended = self.stores.len();
    }

    pub unsafe fn close(mut self) {
        // SAFETY: the same contract.
        unsafe { self.end_batch() }
    }
}
