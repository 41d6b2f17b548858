//! Random inputs, poisoned outputs and the check of every result, on the GPU: the host would take minutes over them.

use std::ops::Range;

use symfuse::kernels::SymPtr;
use symfuse::{Backend, Communicator, DeviceCommunicator, F8E4M3, Function, Grid, Ptx, Requirements, Result};
use symfuse::{SymBuffer, bf16, include_ptx};
use symfuse_benchmark_kernels::pattern::{Pattern, ZERO, check_pattern, write_pattern};

use crate::cases::{ELEMENTS, Element, Message};

pub static PTX: Ptx = include_ptx!("benchmarks");

/// The bits of a level or of a sum of levels. The odd factors fill the low bits, and keep sums exact.
fn bits(element: Element, level: i32) -> u32 {
    match element {
        Element::F32 => ((level * 0x3_5a6d) as f32).to_bits(),
        Element::Bf16 => bf16::from_f32((level * 3) as f32).to_bits().into(),
        Element::E4m3 => F8E4M3::from_f32(level as f32).to_bits().into(),
        Element::I8 => ((level * 37) as u8).into(),
    }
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
    const FLAG: usize = ELEMENTS.len() * 2 * ZERO;

    pub fn new(comm: &Communicator) -> Result<Self> {
        let table = |element| (-(ZERO as i32)..ZERO as i32).map(move |level| bits(element, level));
        let mut state = comm.alloc(Self::FLAG + 1)?;
        state.write(&ELEMENTS.into_iter().flat_map(table).chain([0]).collect::<Vec<_>>())?;
        Ok(Self {
            dev_comm: comm.device_communicator(Requirements::new(0))?,
            write: comm.load(write_pattern, PTX)?,
            check: comm.load(check_pattern, PTX)?,
            state,
            grid: if comm.properties().backend == Backend::Cpu { Grid::new(2, 8) } else { Grid::new(1024, 512) },
        })
    }

    /// The `bytes` at `address`, as the sums of the inputs of `ranks` from their start.
    pub fn sums(&self, element: Element, address: u64, bytes: usize, ranks: Range<u32>) -> Pattern {
        let (element_bytes, first_rank, ranks) = (element.data_type().bytes as u32, ranks.start, ranks.len() as u32);
        let table = self.state.sym_ptr().add((element as usize * 2 * ZERO) as u64);
        let count = bytes as u64 / u64::from(element_bytes);
        Pattern { address, first: 0, count, table, element_bytes, first_rank, ranks, poison: 0 }
    }

    /// What `rank` sends, and each chunk that it receives.
    pub fn of_message(&self, message: Message, rank: u32, [send, recv]: [u64; 2]) -> (Pattern, Vec<Pattern>) {
        let (case, mut outputs) = (message.case(), Vec::new());
        for (chunk, source) in case.operation.sources(rank as usize, case.ranks as usize).into_iter().enumerate() {
            let ranks = source.ranks.start as u32..source.ranks.end as u32;
            let sums = self.sums(message.element, recv + (chunk * case.chunk_bytes) as u64, case.chunk_bytes, ranks);
            outputs.push(Pattern { first: source.chunk as u64 * sums.count, ..sums });
        }
        (self.sums(message.element, send, case.lengths()[0], rank..rank + 1), outputs)
    }

    /// # Safety
    ///
    /// The elements are this rank's, and no other rank is using them. This holds for all three calls.
    pub unsafe fn write(&self, sums: Pattern) -> Result<()> {
        // SAFETY: the same contract.
        unsafe { self.write.launch(&self.dev_comm, self.grid, (sums,)) }
    }

    /// Makes every element differ from its sum.
    pub unsafe fn poison(&self, sums: Pattern) -> Result<()> {
        // SAFETY: the same contract.
        unsafe { self.write(Pattern { poison: 0x1515_1515, ..sums }) }
    }

    /// Whether this check, and every earlier one, found each element right.
    pub unsafe fn are_right(&self, sums: Pattern) -> Result<bool> {
        let flag = self.state.slice(Self::FLAG..)?;
        // SAFETY: the same contract.
        unsafe { self.check.launch(&self.dev_comm, self.grid, (sums, flag.sym_ptr())) }?;
        Ok(flag.read()? == [0])
    }
}

#[cfg(test)]
mod tests {
    use symfuse::{CollectiveOptions, Collectives, Options, World};
    use symfuse_support::operation::Kind;

    use super::*;

    #[test]
    fn each_operations_outputs_pass_and_one_poisoned_element_fails() {
        for element in ELEMENTS {
            let outcomes = World::cpu(8, &Options::new()).unwrap().each(|comm| {
                let (patterns, mut buffers) = (Patterns::new(comm)?, (element.data_type().alloc)(comm, 1024)?);
                let (on, mut chunks) = (Collectives::new(comm, &CollectiveOptions::new())?, Vec::new());
                // SAFETY: the buffers are this rank's, and the stream orders their uses.
                unsafe {
                    for message in Kind::all().map(|op| Message { op, ranks: 8, element, bytes: 1024 }) {
                        let (input, outputs) = patterns.of_message(message, comm.rank(), buffers.addresses());
                        patterns.write(input)?;
                        buffers.call(&on, comm.rank(), message.case(), 0)?;
                        for output in outputs {
                            assert!(patterns.are_right(output)?, "{message:?}");
                            chunks.push(output);
                        }
                    }
                    let last = chunks[chunks.len() - 1];
                    patterns.poison(Pattern { count: 1, ..last })?;
                    Ok((chunks.len(), patterns.are_right(last)?))
                }
            });
            assert_eq!(outcomes.unwrap(), [30, 21, 21, 21, 21, 21, 21, 21].map(|chunks| (chunks, false)));
        }
    }
}
