//! All of a rank's buffers, with a model of every byte in and between them.

use bytemuck::Pod;
use fastrand::Rng;
use symfuse::kernels::{ElementType, SliceMut};
use symfuse::{Communicator, Input, Output, Plain, Result, SymBuffer};

use crate::robustness::injection::read_start_after_failure;

const REGION_BYTES: usize = 8 << 20;
/// At least this much is left between two buffers. It is also their alignment, before any shift.
const GUARD_BYTES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Region {
    /// All ranks reserve the same here.
    Window,
    Plain,
}

/// A buffer in a [`Memory`].
#[derive(Clone, Copy, Debug)]
pub struct Part {
    name: &'static str,
    region: Region,
    offset: usize,
    address: u64,
    pub element: ElementType,
    pub len: usize,
}

impl Part {
    pub fn input<'a, T: Plain>(self) -> Input<'a, T> {
        // SAFETY: the tests keep a memory until its calls have run, and use it on one stream.
        unsafe { Input::from_raw(self.address, self.len) }
    }

    pub fn output<'a, T: Plain>(self) -> Output<'a, T> {
        // SAFETY: as for an input.
        unsafe { Output::from_raw(self.address, self.len) }
    }

    fn bytes(self) -> std::ops::Range<usize> {
        self.offset..self.offset + self.len * self.element.bytes()
    }
}

/// Whatever a test does not set is random, and so serves as poison and as guards.
pub struct Memory<'a> {
    pub comm: &'a Communicator,
    buffers: [SymBuffer<u8>; 2],
    /// The used start of each region.
    pub model: [Vec<u8>; 2],
    parts: Vec<Part>,
    rng: Rng,
}

impl<'a> Memory<'a> {
    pub fn new(comm: &'a Communicator) -> Result<Self> {
        let buffers = [comm.alloc(REGION_BYTES)?, comm.alloc(REGION_BYTES)?];
        // Calls take any other address for a plain one.
        comm.add_buffer(&buffers[Region::Window as usize])?;
        let rng = Rng::with_seed(comm.rank().into());
        let mut memory = Self { comm, buffers, model: Default::default(), parts: Vec::new(), rng };
        memory.clear();
        Ok(memory)
    }

    /// Forgets all parts.
    pub fn clear(&mut self) {
        self.parts.clear();
        self.model = [vec![0x5a; GUARD_BYTES], vec![0x5a; GUARD_BYTES]];
    }

    /// A part that starts `shift` elements past an aligned address.
    pub fn reserve(
        &mut self,
        name: &'static str,
        region: Region,
        element: ElementType,
        len: usize,
        shift: usize,
    ) -> Part {
        let model = &mut self.model[region as usize];
        let (start, offset) = (model.len(), model.len() + shift * element.bytes());
        let address = self.buffers[region as usize].address() + offset as u64;
        let part = Part { name, region, offset, address, element, len };
        model.resize(part.bytes().end.next_multiple_of(GUARD_BYTES) + GUARD_BYTES, 0);
        self.rng.fill(&mut model[start..]);
        self.parts.push(part);
        part
    }

    /// Changes the model of `part`, from its element `first` on.
    pub fn set<T: Pod>(&mut self, part: Part, first: usize, values: &[T]) {
        let bytes = &mut self.model[part.region as usize][part.bytes()][first * part.element.bytes()..];
        bytes[..size_of_val(values)].copy_from_slice(bytemuck::cast_slice(values));
    }

    /// The same for a part of `i32` or of `i64`.
    pub fn set_integers(&mut self, part: Part, first: usize, values: impl IntoIterator<Item = i64>) {
        let bytes = values.into_iter().flat_map(|value| value.to_le_bytes().into_iter().take(part.element.bytes()));
        self.set(part, first, &Vec::from_iter(bytes));
    }

    /// Sets every bit in the model of `part`, as a failure does.
    pub fn poison(&mut self, part: Part) {
        self.model[part.region as usize][part.bytes()].fill(0xff);
    }

    pub fn modelled(&self, part: Part) -> &[u8] {
        &self.model[part.region as usize][part.bytes()]
    }

    /// The used start of each region, for a kernel.
    pub fn words(&self) -> [SliceMut<u64>; 2] {
        [0, 1].map(|region| SliceMut::from_raw(self.buffers[region].address(), self.model[region].len() as u64 / 8))
    }

    /// Makes every rank's memory what its model says.
    pub fn upload(&mut self) -> Result<()> {
        for (buffer, model) in self.buffers.iter_mut().zip(&self.model) {
            buffer.slice_mut(..model.len())?.write(model)?;
        }
        self.comm.host_barrier()
    }

    /// Compares it with the model, once the rank has been synchronised with or without success.
    #[track_caller]
    pub fn assert_modelled(&self, what: &str) -> Result<()> {
        for region in [Region::Window, Region::Plain] {
            let model = &self.model[region as usize];
            let found = read_start_after_failure(self.comm, &self.buffers[region as usize], model.len())?;
            if found == *model {
                continue;
            }
            let at = found.iter().zip(model).position(|(found, right)| found != right).unwrap();
            let place = match self.parts.iter().rfind(|part| part.region == region && part.offset <= at) {
                Some(part) => {
                    format!(
                        "element {} of the {} in `{}`",
                        (at - part.offset) / part.element.bytes(),
                        part.len,
                        part.name
                    )
                }
                None => format!("the first guard of the {region:?} region"),
            };
            let [found, right] = [&found, model].map(|bytes| &bytes[at..bytes.len().min(at + 8)]);
            panic!(
                "rank {} of {}, {place}: {found:02x?}, not {right:02x?}, in {what}",
                self.comm.rank(),
                self.comm.size()
            );
        }
        Ok(())
    }
}

impl Drop for Memory<'_> {
    fn drop(&mut self) {
        // The world's next test may get the same address.
        let _ = self.comm.remove_window(self.buffers[Region::Window as usize].address());
    }
}
