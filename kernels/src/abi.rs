//! The plain layouts behind the handles that cross the launch boundary. The host crate fills them
//! in; they are not part of the public interface.

use bytemuck::{Pod, Zeroable};

/// The first 32 bytes of what an `ncclWindow_t` points to, the same in every NCCL version.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct NcclWindow {
    pub host_handle: u64,
    pub flat_base: u64,
    pub lsa_rank: u32,
    pub world_rank: u32,
    pub stride_4g: u32,
    pub multicast_offset_4k: u32,
}

/// A window by value, so that a kernel needs no load to find an address.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Window {
    /// Where LSA rank 0's part is mapped. Rank `p`'s is `p * stride_4g` times 4 GiB further on.
    pub flat_base: u64,
    pub bytes: u64,
    pub stride_4g: u32,
    pub multicast_offset_4k: u32,
    pub lsa_rank: u32,
    pub lsa_size: u32,
}

impl Window {
    /// NCCL's window knows neither its length nor its team's size, so the caller adds them.
    #[inline(always)]
    pub fn new(nccl: NcclWindow, bytes: u64, lsa_size: u32) -> Self {
        let NcclWindow { flat_base, lsa_rank, stride_4g, multicast_offset_4k, .. } = nccl;
        Self { flat_base, bytes, stride_4g, multicast_offset_4k, lsa_rank, lsa_size }
    }

    /// The address of the first byte of `lsa_rank`'s part.
    #[inline(always)]
    pub fn base_of(&self, lsa_rank: u32) -> u64 {
        self.flat_base.wrapping_add(u64::from(lsa_rank.wrapping_mul(self.stride_4g)) << 32)
    }

    /// An address in LSA rank 0's memory, moved to `lsa_rank`'s.
    #[inline(always)]
    pub fn on_rank(&self, address: u64, lsa_rank: u32) -> u64 {
        strides_on(address, lsa_rank, self.stride_4g)
    }
}

/// Ranks differ in the high half of an address alone, so this is one 32-bit multiply-add.
#[inline(always)]
pub(crate) fn strides_on(address: u64, strides: u32, stride_4g: u32) -> u64 {
    let high = ((address >> 32) as u32).wrapping_add(strides.wrapping_mul(stride_4g));
    u64::from(high) << 32 | address & 0xffff_ffff
}

/// What kernels need of `ncclDevComm`, in a layout that does not change with NCCL's version.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct DevComm {
    /// NCCL's resource window. It also tells the LSA rank and size.
    pub resources: Window,
    /// Where the barrier state starts in `resources`, in bytes.
    pub barrier_offset: u64,
    /// Zero without multimem.
    pub multicast_base: u64,
    /// The address of this rank's [`FaultSink`].
    pub fault_sink: u64,
    pub timeout_ns: u64,
    /// Where LSA rank 0's mailboxes are mapped. The other ranks' are as far apart as in `resources`.
    pub mailbox_base: u64,
    pub rank: u32,
    pub size: u32,
    pub barriers: u32,
    /// How many threads of a group a mailbox has room for: whole warps, or none.
    pub mailbox_threads: u32,
    /// A grid of up to this many blocks leaves room on the GPU for the next kernel to start early.
    pub small_grid: u32,
    pub board_slots: u32,
    /// Where LSA rank 0's call check is mapped. Only a signed launch needs one.
    pub check_base: u64,
    pub signature: Signature,
}

const _: () = assert!(size_of::<DevComm>() == 160, "programs that load the PTX have this size built in");

pub const SIGNATURE_WORDS: usize = 4;

/// What a call is, in the host's own encoding, and where its result goes.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Signature {
    pub words: [u64; SIGNATURE_WORDS],
    /// All ranks must have the same. Zero if the launch is not signed.
    pub hash: u32,
    pub output: Output,
}

/// What a launch that fails [poisons](crate::poison).
#[repr(C, packed(4))]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Output {
    /// If not zero, there is a part of `bytes` for each rank of the world, and this rank's is its input.
    pub keeps_own_part: u32,
    pub address: u64,
    pub bytes: u64,
}

impl DevComm {
    /// The world rank of an LSA rank.
    #[inline(always)]
    pub fn world_rank_of(&self, lsa_rank: u32) -> u32 {
        self.rank.wrapping_sub(self.resources.lsa_rank).wrapping_add(lsa_rank)
    }

    /// Where word `word` of one section of the barriers' state is in the resource window.
    #[inline(always)]
    pub fn barrier_word(&self, section: u32, word: u32) -> u64 {
        self.barrier_offset + 4 * u64::from(section * self.barriers + word)
    }

    /// The address at which this rank keeps a barrier's epoch between kernels.
    #[inline(always)]
    pub fn saved_epoch(&self, index: u32, multimem: bool) -> u64 {
        self.resources.base_of(self.resources.lsa_rank) + self.barrier_word(u32::from(!multimem), index)
    }

    /// The address of a mailbox on LSA rank 0. Its first word is its saved round. The second is how
    /// many of the rank's calls were refused, so that one load gets both.
    #[inline(always)]
    pub fn mailbox(&self, index: u32, lsa_size: u32) -> u64 {
        self.mailbox_base + u64::from(index) * u64::from(mailbox_bytes(self.mailbox_threads, lsa_size))
    }

    /// The address of this rank's board, which follows its mailboxes. Its first word is its counter.
    #[inline(always)]
    pub fn board(&self) -> u64 {
        self.resources.on_rank(self.mailbox(self.barriers, self.resources.lsa_size), self.resources.lsa_rank)
    }

    /// The address of a rank's grid barrier, which follows its board. Its first word is its counter.
    #[inline(always)]
    pub fn grid_barrier(&self, lsa_rank: u32) -> u64 {
        let board = self.mailbox(self.barriers, self.resources.lsa_size);
        self.resources.on_rank(board + u64::from(board_bytes(self.board_slots)), lsa_rank)
    }
}

/// How far into a grid barrier its flags are, one from each rank.
pub const GRID_FLAGS: u32 = 128;

pub const fn grid_barrier_bytes(lsa_size: u32) -> u32 {
    GRID_FLAGS + 4 * lsa_size
}

pub const BOARD_HEAD_BYTES: u32 = 128;

/// The memory that a board takes: its head, and two banks of slots.
pub const fn board_bytes(slots: u32) -> u32 {
    BOARD_HEAD_BYTES + 2 * slots * PACKET_BYTES
}

pub const CHECK_HEAD_BYTES: u32 = 128;
pub const HANDSHAKE_BYTES: u32 = 8;

/// The memory that a call check takes: its head, and from each rank a failure flag and each
/// barrier's handshake.
pub const fn check_bytes(barriers: u32, lsa_size: u32) -> u64 {
    CHECK_HEAD_BYTES as u64 + (1 + barriers as u64) * (lsa_size * HANDSHAKE_BYTES) as u64
}

/// A row has one packet for each thread of a warp.
pub const MAILBOX_ROW_LANES: u32 = 32;
/// Eight bytes of data, and the stamp twice.
pub const PACKET_BYTES: u32 = 16;
/// The bytes in a row.
pub const MAILBOX_ROW_BYTES: u32 = MAILBOX_ROW_LANES * PACKET_BYTES;
/// After this many rounds the packets' stamps repeat. It is small so that every long test gets there.
pub const MAILBOX_STAMPS: u32 = 1 << 12;

/// Two shots, each with a packet from each rank for each thread.
#[inline(always)]
pub const fn mailbox_half_bytes(threads: u32, lsa_size: u32) -> u32 {
    2 * PACKET_BYTES * lsa_size * threads
}

/// The memory that one mailbox takes on each rank: a row for the saved round, and two halves.
#[inline(always)]
pub const fn mailbox_bytes(threads: u32, lsa_size: u32) -> u32 {
    MAILBOX_ROW_BYTES + 2 * mailbox_half_bytes(threads, lsa_size)
}

/// How many 32-bit words of state NCCL's LSA barriers take on each rank.
pub const fn barrier_words(barriers: u32, lsa_size: u32) -> u64 {
    (3 + lsa_size as u64) * barriers as u64
}

/// Lets the first fault of a rank through. It is in device memory, where polling is cheap.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct FaultSink {
    pub failed: u32,
    /// [`WATCHED`] and [`FATAL`]. A program that loads the PTX by itself leaves it zero.
    pub flags: u32,
    /// The address of the [`FaultRecord`].
    pub record: u64,
}

/// The sink starts a [`RankState`] and the record a [`Status`], which a thread of the host watches.
pub const WATCHED: u32 = 1;
/// A kernel that fails for another cause than an abort ends the CUDA context.
pub const FATAL: u32 = 2;

/// A rank's own state in device memory.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct RankState {
    pub sink: FaultSink,
    /// How many calls that use NCCL have begun.
    pub nccl_calls: u32,
    /// How many collectives among them have begun, and how many were refused.
    pub collectives: u32,
    pub refusals: u32,
    /// Nothing reads it.
    pub spare: u32,
    /// What the ranks reduce with `Max` after such a collective, to find out whether all have done their part.
    pub verdict: u64,
    /// And before it, to find out whether they agree on it.
    pub comparison: [[u64; 2]; COMPARISON_PAIRS],
}

/// The collective's number, the refusals, the hash, and the signature's half words.
pub const COMPARISON_PAIRS: usize = 3 + 2 * SIGNATURE_WORDS;

/// What one launch of the control kernel does.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Step(pub(crate) u32);

impl Step {
    /// Takes the place of a call that was refused.
    pub const REFUSE: Self = Self(0);
    /// Tells the host that NCCL's kernels follow.
    pub const BEGIN: Self = Self(1);
    /// Begins a collective, and fills in the comparison.
    pub const PROPOSE: Self = Self(2);
    /// Reads the reduced comparison.
    pub const COMPARE: Self = Self(3);
    /// Fills in the verdict.
    pub const CONFIRM: Self = Self(4);
    /// Reads the reduced verdict, and ends the collective.
    pub const CONCLUDE: Self = Self(5);
    /// Tells the host that NCCL's kernels have ended, and fails if the rank has, or a peer has set its flag.
    pub const END: Self = Self(6);
    /// Compares a signed launch with the peers', and orders all ranks' earlier work before their later work.
    /// The communicator has a call check.
    pub const MEET: Self = Self(7);
}

/// A long wait tells its time in units of this many bits of nanoseconds: about a millisecond.
pub const WAIT_UNIT_BITS: u32 = 20;

/// What a rank's kernels and the host tell each other, in host memory.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Status {
    pub record: FaultRecord,
    /// A long wait keeps rewriting this: its time in the high half, and in the low half the rank that
    /// it is for, or `u32::MAX` if that is unknown.
    pub waiting: u64,
    /// The number of the call through NCCL that is running, or zero.
    pub nccl_call: u32,
    /// Set by the host once it has told the cause of a fatal fault.
    pub is_reported: u32,
    /// The text of a [rejection](crate::DevComm::reject), up to the first zero.
    pub rejection: [u8; REJECTION_BYTES],
}

pub const REJECTION_BYTES: usize = 256;

/// The first fault. It is in host memory, where the host can look without a CUDA call.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct FaultRecord {
    /// Written last; zero until then.
    pub kind: u32,
    pub block: u32,
    pub details: [u64; 2],
    /// After a [`MISMATCH`], each word of the signature of rank `details[0]` beside that of rank `details[1]`.
    /// After a rejection, its values.
    pub signatures: [[u64; 2]; SIGNATURE_WORDS],
}

// The kinds of record that are no `FaultKind`.
pub const MISMATCH: u32 = 0x100;
/// The host writes these two, and keeps the cause itself.
pub const ABORTED: u32 = 0x101;
pub const FAILED_ON_HOST: u32 = 0x102;
/// A call of rank `details[0]` was refused, and that of rank `details[1]` was not.
pub const REFUSED: u32 = 0x103;
/// What came through NCCL shows that some other rank has failed.
pub const CORRUPTED: u32 = 0x104;

/// The global variable of each module in which the host puts the address of the [`FaultSink`].
pub const FAULT_SINK_SYMBOL: &core::ffi::CStr = c"symfuse_fault_sink";

/// The multicast base address that the emulated switch understands: the flat range's own base,
/// with its shape in the 16 bits that no real address uses.
pub const fn emulated_multicast_base(flat_base: u64, stride_4g: u8, lsa_size: u8) -> u64 {
    flat_base | (stride_4g as u64) << 48 | (lsa_size as u64) << 56
}
