//! NCCL's structs whose layout depends on its version.
//!
//! All are passed in zeroed buffers larger than any version's struct, because some versions read or
//! write their whole struct whatever size is declared.

use std::ffi::c_void;

use bytemuck::Pod;

use crate::Version;

pub(super) const MAGIC: u32 = 0xcafe_beef;
/// From this version on, structs start with their size, the magic and the caller's version.
pub(super) const FIRST_WITH_HEADER: Version = Version::new(2, 29, 2);
/// The newest version whose layouts are known. A newer library is asked for these.
pub const NEWEST_KNOWN: Version = Version::new(2, 32, 7);

/// From this version on, a window has its flags in device memory.
pub const FIRST_WITH_WINDOW_FLAGS: Version = Version::new(2, 32, 0);
pub const WINDOW_FLAGS_OFFSET: u64 = 36;
pub const WINDOW_GIN_ONLY: u32 = 4;

#[repr(C, align(16))]
pub struct Buffer<const BYTES: usize>([u8; BYTES]);

impl<const BYTES: usize> Buffer<BYTES> {
    pub fn zeroed() -> Self {
        Self([0; BYTES])
    }

    fn with_header(size: u64, declared: Version) -> Self {
        let mut buffer = Self::zeroed();
        buffer.set(0, size);
        buffer.set(8, MAGIC);
        buffer.set(12, declared.code());
        buffer
    }

    fn get<T: Pod>(&self, offset: usize) -> T {
        bytemuck::pod_read_unaligned(&self.0[offset..][..size_of::<T>()])
    }

    fn set<T: Pod>(&mut self, offset: usize, value: T) {
        self.0[offset..][..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
    }

    pub fn as_ptr(&self) -> *const c_void {
        self.0.as_ptr().cast()
    }

    pub fn as_mut_ptr(&mut self) -> *mut c_void {
        self.0.as_mut_ptr().cast()
    }
}

/// An `ncclDevCommRequirements`. The size is that of 2.29.2, which has all the fields used here:
/// a size above the library's own would overrun its heap.
pub fn requirements(library: Version, declared: Version, barriers: u32, multimem: bool) -> Buffer<256> {
    let (mut buffer, fields) =
        if library < FIRST_WITH_HEADER { (Buffer::zeroed(), 0) } else { (Buffer::with_header(72, declared), 16) };
    buffer.set(fields + 16, u8::from(multimem));
    buffer.set(fields + 24, barriers);
    // NCCL's default `ginContextCount`. It is unused without GIN.
    buffer.set(fields + 44, 4u32);
    buffer
}

/// An `ncclCommProperties` to be filled in.
pub fn blank_properties(declared: Version) -> Buffer<256> {
    Buffer::with_header(256, declared)
}

/// Device API support and multimem support, from filled-in properties.
pub fn support(properties: &Buffer<256>) -> (bool, bool) {
    (properties.get::<u8>(32) != 0, properties.get::<u8>(33) != 0)
}

/// An `ncclDevComm` as the library wrote it.
pub type RawDevComm = Buffer<1024>;

/// The fields of `ncclDevComm` that kernels need.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DevCommFields {
    pub rank: u32,
    pub size: u32,
    pub lsa_rank: u32,
    pub lsa_size: u32,
    /// Null if no resources were asked for.
    pub resource_window: u64,
    pub resource_flat_base: u64,
    pub multicast_base: u64,
    pub barrier_offset: u64,
    pub barriers: u32,
}

/// Where the ranks, the resource window's base and the multimem handle are.
type Layout = (usize, usize, usize);

fn layout_of(version: Version) -> Option<Layout> {
    match version.code() / 100 {
        228 | 229 => Some((0, 48, 112)),
        230 => Some((8, 56, 120)),
        231 | 232 => Some((8, 48, 72)),
        _ => None,
    }
}

impl RawDevComm {
    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// Goes by what came back, not by what was asked: `NCCL_DEV_API_JIT` overrides the request.
    fn layout(&self) -> Option<Layout> {
        // Before 2.30 there is no magic and no version.
        layout_of(if self.get::<u32>(0) == MAGIC { Version(self.get(4)) } else { FIRST_WITH_HEADER })
    }

    pub fn has_layout_of(&self, headers: Version) -> bool {
        self.layout() == layout_of(headers)
    }

    pub fn decode(&self) -> Option<DevCommFields> {
        let (ranks, flat_base, multimem) = self.layout()?;
        Some(DevCommFields {
            rank: self.get(ranks),
            size: self.get(ranks + 4),
            lsa_rank: self.get(ranks + 12),
            lsa_size: self.get(ranks + 16),
            resource_window: self.get(ranks + 32),
            resource_flat_base: self.get(flat_base),
            multicast_base: self.get(multimem),
            // A buffer handle counts 128-byte units.
            barrier_offset: u64::from(self.get::<u32>(multimem + 8)) * 128,
            barriers: self.get(multimem + 12),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIELDS: DevCommFields = DevCommFields {
        rank: 5,
        size: 16,
        lsa_rank: 1,
        lsa_size: 4,
        resource_window: 0x1111,
        resource_flat_base: 0x2222,
        multicast_base: 0x3333,
        barrier_offset: 3 * 128,
        barriers: 9,
    };

    /// The offsets, in the order of the fields above, are those of NCCL's headers.
    fn dev_comm(version: Option<u32>, offsets: [usize; 9]) -> RawDevComm {
        let mut raw = RawDevComm::zeroed();
        version.into_iter().for_each(|version| raw.set(0, [MAGIC, version]));
        for (offset, value) in offsets.into_iter().zip([5u32, 16, 1, 4, 0x1111, 0x2222, 0x3333, 3, 9]) {
            raw.set(offset, value);
        }
        raw
    }

    #[test]
    fn all_three_layouts_decode() {
        assert_eq!(dev_comm(None, [0, 4, 12, 16, 32, 48, 112, 120, 124]).decode(), Some(FIELDS));
        assert_eq!(dev_comm(Some(23007), [8, 12, 20, 24, 40, 56, 120, 128, 132]).decode(), Some(FIELDS));
        assert_eq!(dev_comm(Some(23207), [8, 12, 20, 24, 40, 48, 72, 80, 84]).decode(), Some(FIELDS));
    }

    #[test]
    fn an_unknown_layout_is_refused() {
        assert_eq!(dev_comm(Some(23300), [8, 12, 20, 24, 40, 48, 72, 80, 84]).decode(), None);
    }

    #[test]
    fn requirements_have_a_header_only_from_2_29() {
        let old = requirements(Version::new(2, 28, 9), Version::new(2, 28, 9), 7, true);
        assert_eq!((old.get::<u64>(0), old.get::<u8>(16), old.get::<u32>(24)), (0, 1, 7));
        let new = requirements(Version::new(2, 32, 7), Version::new(2, 30, 3), 7, true);
        assert_eq!((new.get::<u64>(0), new.get::<[u32; 2]>(8)), (72, [MAGIC, 23003]));
        assert_eq!((new.get::<u8>(32), new.get::<u32>(36), new.get::<u32>(40)), (1, 0, 7));
    }
}
