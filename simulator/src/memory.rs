//! The map of the ranks' memory, and each block's shared memory.

use core::ops::Range;
use std::io;

use memmap2::{MmapMut, MmapOptions};

use crate::check::Shadow;
use crate::machine::{Buffer, Launch, Machine};

/// The size of each block's [static shared memory](crate::thread::static_shared).
pub const STATIC_SHARED_BYTES: u64 = 256 + (8 << 10);
/// More than any GPU has, so that a raw access past a block's own harms nothing.
const SHARED_ROOM: usize = 256 << 10;
/// How far past its end a raw store is noticed without the sanitizer.
const CANARY_BYTES: usize = 4 << 10;
/// New shared memory holds NaNs, so that a kernel which counts on zeros fails.
const UNSET: u8 = 0xff;

struct Mapped {
    buffer: Buffer,
    /// That of each rank.
    shadows: Vec<Shadow>,
}

/// One byte of a buffer.
#[derive(Clone, Copy)]
pub struct Place {
    buffer: usize,
    pub rank: u32,
    pub offset: u64,
}

pub struct Memory {
    flat_base: u64,
    stride_bits: u32,
    ranks: u32,
    node_size: u32,
    /// Sorted.
    buffers: Vec<Mapped>,
}

impl Memory {
    pub fn new(machine: &Machine) -> Self {
        let &Machine { flat_base, stride_bits, node_size, .. } = machine;
        Self { flat_base, stride_bits, ranks: machine.ranks.len() as u32, node_size, buffers: Vec::new() }
    }

    pub fn map(&mut self, buffer: Buffer) {
        let index = self.buffers.partition_point(|other| other.buffer.offsets.start < buffer.offsets.start);
        self.buffers.insert(index, Mapped { buffer, shadows: (0..self.ranks).map(|_| Shadow::default()).collect() });
    }

    pub fn unmap(&mut self, start: u64) {
        self.buffers.retain(|mapped| mapped.buffer.offsets.start != start);
    }

    /// The rank whose memory has `address`, and the offset there.
    pub fn split(&self, address: u64) -> Option<(u32, u64)> {
        let flat = address.wrapping_sub(self.flat_base);
        let rank = flat >> self.stride_bits;
        (rank < self.ranks.into()).then_some((rank as u32, flat - (rank << self.stride_bits)))
    }

    /// The place of `address` after the start of the last buffer that starts before it.
    pub fn place(&self, address: u64) -> Option<Place> {
        let (rank, offset) = self.split(address)?;
        let buffer = self.buffers.partition_point(|mapped| mapped.buffer.offsets.start <= offset).checked_sub(1)?;
        Some(Place { buffer, rank, offset: offset - self.buffers[buffer].buffer.offsets.start })
    }

    /// The place of bytes that `rank` may use. As on the hardware, it can load the whole word of a buffer's last byte.
    #[inline]
    pub fn find(&self, rank: u32, address: u64, bytes: u64, is_write: bool) -> Option<Place> {
        let place = self.place(address).filter(|&place| self.reaches(rank, place))?;
        let length = self.length(place);
        let limit = if is_write || bytes != 4 { length } else { length.next_multiple_of(4) };
        (place.offset < length && bytes <= limit - place.offset).then_some(place)
    }

    pub fn reaches(&self, rank: u32, place: Place) -> bool {
        match self.buffers[place.buffer].buffer.owner {
            Some(owner) => [rank, place.rank] == [owner; 2],
            None => self.node_size == self.ranks || rank / self.node_size == place.rank / self.node_size,
        }
    }

    pub fn length(&self, place: Place) -> u64 {
        let Range { start, end } = self.buffers[place.buffer].buffer.offsets;
        end - start
    }

    pub fn shadow(&mut self, place: Place) -> &mut Shadow {
        &mut self.buffers[place.buffer].shadows[place.rank as usize]
    }

    /// The start of the buffer that `address` is nearest to.
    pub fn nearest(&self, address: u64) -> Option<u64> {
        let offset = self.split(address)?.1;
        let distance =
            |&&Range { start, end }: &&Range<u64>| start.saturating_sub(offset).max(offset.saturating_sub(end));
        let nearest = self.buffers.iter().map(|mapped| &mapped.buffer.offsets).min_by_key(distance)?;
        Some(address - offset + nearest.start)
    }

    /// Tells of the byte that is `offset` after the start of the buffer of `place`, as the kernel of `launch` knows it.
    pub fn describe(&self, place: Place, offset: i64, launch: Option<&Launch>) -> String {
        let Buffer { element, element_bytes, origin, role, .. } = self.buffers[place.buffer].buffer;
        let points_here = |word: &[u8; 8]| {
            let found = self.place(u64::from_le_bytes(*word));
            found.is_some_and(|found| found.buffer == place.buffer && found.offset <= self.length(place))
        };
        let parameters = launch.into_iter().flat_map(|launch| &launch.parameters);
        let names = parameters.filter(|(_, bytes)| bytes.as_chunks().0.iter().any(points_here));
        let names = Vec::from_iter(names.map(|(name, _)| format!("`{name}`")));
        let (index, len, rank) =
            (offset.div_euclid(element_bytes as i64), self.length(place) / element_bytes, place.rank);
        let Some(origin) = origin else { return format!("byte {offset} of {role} on rank {rank}") };
        format!(
            "element {index} (byte {offset}) of {} on rank {rank}, {role} of {len} `{element}` from {}:{}",
            if names.is_empty() { "a buffer".to_owned() } else { names.join(" and ") },
            origin.file(),
            origin.line(),
        )
    }
}

/// A block's: the static part, and then what the launch asked for.
pub struct SharedMemory {
    room: MmapMut,
    end: usize,
    pub shadow: Shadow,
}

impl SharedMemory {
    pub fn new() -> io::Result<Self> {
        let room = MmapOptions::new().len(SHARED_ROOM).no_reserve_swap().map_anon()?;
        Ok(Self { room, end: 0, shadow: Shadow::default() })
    }

    pub fn reset(&mut self, dynamic_bytes: u32) {
        (self.end, self.shadow) = (STATIC_SHARED_BYTES as usize + dynamic_bytes as usize, Shadow::default());
        self.room[STATIC_SHARED_BYTES as usize..self.end].fill(UNSET);
    }

    pub fn start(&self) -> u64 {
        self.room.as_ptr() as u64
    }

    /// The offset of an address in it or not far past it.
    pub fn offset_of(&self, address: u64) -> Option<u64> {
        Some(address.wrapping_sub(self.start())).filter(|&offset| offset < SHARED_ROOM as u64)
    }

    pub fn dynamic_bytes(&self) -> u64 {
        self.end as u64 - STATIC_SHARED_BYTES
    }

    pub fn holds(&self, offset: u64, bytes: u64) -> bool {
        offset + bytes <= self.end as u64
    }

    pub fn set_canary(&mut self) {
        self.room[self.end..][..CANARY_BYTES].fill(UNSET);
    }

    /// The offset of a store past the end since [`set_canary`](Self::set_canary).
    pub fn overrun(&self) -> Option<u64> {
        let canary = &self.room[self.end..][..CANARY_BYTES];
        let is_whole = canary == [UNSET; CANARY_BYTES];
        (!is_whole).then(|| (self.end + canary.iter().take_while(|&&byte| byte == UNSET).count()) as u64)
    }

    pub fn describe(&self, offset: u64) -> String {
        let length = self.dynamic_bytes();
        match offset.checked_sub(STATIC_SHARED_BYTES) {
            Some(offset) => format!("byte {offset} of the block's shared memory, which has {length} bytes"),
            None => "the shared memory through which a group's threads pass values".to_owned(),
        }
    }
}
