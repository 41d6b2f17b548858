//! Random inputs, poisoned outputs and the check of every result.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use symfuse::kernels::SymPtr;
use symfuse::{
    Backend, Communicator, DeviceCommunicator, F8E4M3, Function, Grid, Requirements, Result, SymBuffer, bf16,
};
use symfuse_benchmark_kernels::pattern::{Pattern, ZERO, check_pattern, write_pattern};

use crate::PTX;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Element {
    F32,
    Bf16,
    E4m3,
    I8,
}

impl Element {
    pub const ALL: [Self; 4] = [Self::F32, Self::Bf16, Self::E4m3, Self::I8];

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::Bf16 => 2,
            Self::E4m3 | Self::I8 => 1,
        }
    }

    /// The bits of a level or of a sum of levels. The odd factors fill the low bits, and keep sums exact.
    fn bits(self, level: i32) -> u32 {
        match self {
            Self::F32 => ((level * 0x3_5a6d) as f32).to_bits(),
            Self::Bf16 => bf16::from_f32((level * 3) as f32).to_bits().into(),
            Self::E4m3 => F8E4M3::from_f32(level as f32).to_bits().into(),
            Self::I8 => ((level * 37) as u8).into(),
        }
    }
}

/// Elements in this rank's memory, and the ranks whose inputs they are the sum of.
#[derive(Clone)]
pub struct Sums {
    pub address: u64,
    /// Where in the inputs they start.
    pub first: usize,
    pub count: usize,
    pub of: Range<u32>,
}

/// One rank's means to write and check patterns.
pub struct Patterns {
    pub dev_comm: DeviceCommunicator,
    write: Function<(Pattern,)>,
    check: Function<(Pattern, SymPtr<u32>)>,
    /// Each element's table, and then the flag that a check sets.
    state: SymBuffer<u32>,
    grid: Grid,
}

impl Patterns {
    const FLAG: usize = Element::ALL.len() * 2 * ZERO;

    pub fn new(comm: &Communicator) -> Result<Self> {
        let levels = -(ZERO as i32)..ZERO as i32;
        let tables = Element::ALL.into_iter().flat_map(|element| levels.clone().map(move |level| element.bits(level)));
        let mut state = comm.alloc(Self::FLAG + 1)?;
        state.write(&tables.chain([0]).collect::<Vec<_>>())?;
        Ok(Self {
            dev_comm: comm.device_communicator(Requirements::new(0))?,
            write: comm.load(write_pattern, PTX)?,
            check: comm.load(check_pattern, PTX)?,
            state,
            grid: if comm.properties().backend == Backend::Cpu { Grid::new(2, 8) } else { Grid::new(1024, 512) },
        })
    }

    /// # Safety
    ///
    /// The elements are this rank's, and no other rank is using them. This holds for all three calls.
    pub unsafe fn write(&self, element: Element, sums: &Sums) -> Result<()> {
        // SAFETY: the same contract.
        unsafe { self.write.launch(&self.dev_comm, self.grid, (self.pattern(element, sums, 0),)) }
    }

    /// Makes every element differ from its sum.
    pub unsafe fn poison(&self, element: Element, sums: &Sums) -> Result<()> {
        // SAFETY: the same contract.
        unsafe { self.write.launch(&self.dev_comm, self.grid, (self.pattern(element, sums, 0x1515_1515),)) }
    }

    /// Whether this check, and every earlier one, found each element right.
    pub unsafe fn are_right(&self, element: Element, sums: &Sums) -> Result<bool> {
        let flag = self.state.slice(Self::FLAG..)?;
        // SAFETY: the same contract.
        unsafe { self.check.launch(&self.dev_comm, self.grid, (self.pattern(element, sums, 0), flag.sym_ptr())) }?;
        Ok(flag.read()? == [0])
    }

    fn pattern(&self, element: Element, sums: &Sums, poison: u32) -> Pattern {
        Pattern {
            address: sums.address,
            first: sums.first as u64,
            count: sums.count as u64,
            table: self.state.sym_ptr().add((element as usize * 2 * ZERO) as u64),
            element_bytes: element.bytes() as u32,
            first_rank: sums.of.start,
            ranks: sums.of.len() as u32,
            poison,
        }
    }
}

#[cfg(test)]
mod tests {
    use symfuse::{CollectiveOptions, Collectives, Options, World};

    use super::*;

    fn check_an_all_reduce<T: symfuse::Element>(element: Element) {
        let outcomes = World::cpu(8, &Options::new()).unwrap().each(|comm| {
            let (patterns, send, mut recv) = (Patterns::new(comm)?, comm.alloc::<T>(999)?, comm.alloc::<T>(999)?);
            let sums =
                |buffer: &SymBuffer<T>, of| Sums { address: buffer.sym_ptr().local() as u64, first: 0, count: 999, of };
            let (input, output) = (sums(&send, comm.rank()..comm.rank() + 1), sums(&recv, 0..8));
            let all_reduce = Collectives::new(comm, &CollectiveOptions::new())?;
            // SAFETY: the buffers are this rank's, and the stream orders their uses.
            unsafe {
                patterns.write(element, &input)?;
                all_reduce.all_reduce(&send, &mut recv, symfuse::ReduceOp::Sum)?;
                let after_the_call = patterns.are_right(element, &output)?;
                patterns.poison(element, &Sums { count: 1, ..output.clone() })?;
                Ok([after_the_call, patterns.are_right(element, &output)?])
            }
        });
        assert_eq!(outcomes.unwrap(), [[true, false]; 8], "{element:?}");
    }

    #[test]
    fn a_right_sum_passes_and_one_poisoned_element_fails() {
        check_an_all_reduce::<f32>(Element::F32);
        check_an_all_reduce::<bf16>(Element::Bf16);
        check_an_all_reduce::<F8E4M3>(Element::E4m3);
        check_an_all_reduce::<i8>(Element::I8);
    }
}
