//! A thread's place in the grid, group synchronisation and the clock.

use core::arch::{asm, global_asm};

use super::instructions;

// Only kernels that use them are given these. The builder drops the first by its name if none does.
global_asm!(
    ".extern .shared .align 16 .b8 symfuse_shared[];",
    ".shared .align 16 .b8 symfuse_warp_slots[256];",
    ".shared .align 16 .b8 symfuse_thread_slots[8192];",
);

pub use self::shared as raw_shared;

macro_rules! special_registers {
    ($($name:ident = $register:literal;)*) => {$(
        #[inline(always)]
        pub fn $name() -> [u32; 3] {
            // SAFETY: these registers are constant for the life of a thread.
            instructions! {
                options(pure, nomem, nostack);
                fn x() -> value: u32 = concat!("mov.u32 {value}, %", $register, ".x;");
                fn y() -> value: u32 = concat!("mov.u32 {value}, %", $register, ".y;");
                fn z() -> value: u32 = concat!("mov.u32 {value}, %", $register, ".z;");
            }
            [x(), y(), z()]
        }
    )*};
}

special_registers! {
    thread_index = "tid";
    block_shape = "ntid";
    block_index = "ctaid";
    grid_shape = "nctaid";
}

// SAFETY: they touch registers only.
instructions! {
    options(pure, nomem, nostack);
    /// The shared memory that the launch asked for.
    pub fn shared() -> address: u64 = "cvta.shared.u64 {address}, symfuse_shared;";
    pub fn shared_bytes() -> bytes: u32 = "mov.u32 {bytes}, %dynamic_smem_size;";
    /// Eight bytes for each thread of the block.
    pub fn thread_slots() -> address: u64 = "cvta.shared.u64 {address}, symfuse_thread_slots;";
    /// Eight bytes for each warp of the block.
    pub fn warp_slots() -> address: u64 = "cvta.shared.u64 {address}, symfuse_warp_slots;";

    /// Hides where a value came from. Otherwise the optimiser gives each address made from a loop
    /// counter a register and a counter of its own.
    pub fn opaque(value: u64) -> copy: u64 = "mov.b64 {copy}, {value};";
    pub fn opaque_32(value: u32) -> copy: u32 = "mov.b32 {copy}, {value};";
}

// SAFETY: they touch no memory, and the caller of an unsafe one brings all the threads there.
instructions! {
    options(nostack);
    /// Fixes a point among the memory accesses: the value is computed before it, and used after it.
    pub fn pinned(value: u64) -> copy: u64 = "mov.b64 {copy}, {value};";
    pub fn pinned_32(value: u32) -> copy: u32 = "mov.b32 {copy}, {value};";
    /// Zero if `value` is. ptxas sees through a `mov`, but leaves a look at the clock behind a fence.
    pub fn zero_or_not(value: u32) -> product: u32 =
        "{{ .reg .b32 odd; mov.u32 odd, %clock; or.b32 odd, odd, 1; mul.lo.u32 {product}, {value}, odd; }}";

    /// ptxas moves nothing past a sync. Short of registers, it would start each load only just before its use.
    pub fn keep_loads_ahead() = "{{ .reg .b32 lanes; activemask.b32 lanes; bar.warp.sync lanes; }}";

    /// ptxas moves a wait for earlier kernels to the start of its basic block. This ends one, with a loop that never repeats.
    #[allow(named_asm_labels, reason = "a PTX label is local to its braces")]
    pub fn keep_work_ahead() =
        "{{ .reg .pred p; .reg .b32 lanes; again: activemask.b32 lanes; setp.eq.b32 p, lanes, 0; @p bra again; }}";

    pub fn now_ns() -> now: u64 = "mov.u64 {now}, %globaltimer;";

    // The `barrier` forms, unlike `bar`, stay right if the compiler duplicates them into branches.
    /// With no count given, threads that have exited are not waited for.
    pub unsafe fn sync_block() = "barrier.sync 0;";
    /// Waits for the lanes of this warp that are in `mask`.
    pub unsafe fn sync_lanes(mask: u32) = "bar.warp.sync {mask};";

    /// Brings a warp's lanes together again, as a poll may have parted them. A parted warp may take a barrier, but
    /// does so in code of its own, which compute-sanitizer's synccheck reports. The branch is never taken: it
    /// keeps ptxas from moving the barrier into that code as well.
    #[allow(named_asm_labels, reason = "a PTX label is local to its braces")]
    unsafe fn regroup() = "{{ .reg .pred p; .reg .b32 lanes; again: bar.warp.sync 0xffffffff;
        activemask.b32 lanes; setp.eq.b32 p, lanes, 0; @p bra again; }}";
}

/// Runs a voting instruction that reads and writes the predicate `p`.
macro_rules! vote {
    ($vote:expr, $instruction:literal $(, $operand:expr)*) => {{
        let mut vote = u32::from($vote);
        asm!(
            concat!("{{ .reg .pred p; setp.ne.u32 p, {0}, 0; ", $instruction, "; selp.u32 {0}, 1, 0, p; }}"),
            inout(reg32) vote, $(in(reg32) $operand,)*
            options(nostack),
        );
        vote != 0
    }};
}

/// Like [`sync_block`], and tells whether all the threads voted `true`.
#[inline(always)]
pub unsafe fn vote_block(vote: bool) -> bool {
    // SAFETY: the caller brings all the threads here.
    unsafe {
        regroup();
        vote!(vote, "barrier.red.and.pred p, 0, p")
    }
}

/// Waits for `threads` threads, from the start of a warp, at hardware barrier `id`.
#[inline(always)]
pub unsafe fn sync_warps(id: u32, threads: u32) {
    // SAFETY: the caller brings all the threads here.
    unsafe { asm!("barrier.sync {}, {};", in(reg32) id, in(reg32) threads.next_multiple_of(32), options(nostack)) }
}

/// Like [`sync_warps`], and tells whether all the threads voted `true`.
#[inline(always)]
pub unsafe fn vote_warps(id: u32, threads: u32, vote: bool) -> bool {
    // SAFETY: the caller brings all the threads here.
    unsafe {
        regroup();
        vote!(vote, "barrier.red.and.pred p, {1}, {2}, p", id, threads.next_multiple_of(32))
    }
}

/// Like [`sync_lanes`], and tells whether all the lanes voted `true`.
#[inline(always)]
pub unsafe fn vote_lanes(mask: u32, vote: bool) -> bool {
    // SAFETY: the caller brings all the lanes here.
    unsafe {
        // A vote alone does not order memory.
        sync_lanes(mask);
        vote!(vote, "vote.sync.all.pred p, p, {1}", mask)
    }
}

/// Whether a whole warp has ended its wait. Lanes that left a loop one by one could stay parted.
#[inline(always)]
pub unsafe fn in_step(is_over: bool) -> bool {
    // SAFETY: the caller brings all the lanes here.
    unsafe { vote!(is_over, "vote.sync.all.pred p, p, 0xffffffff") }
}

/// The lanes in `mask` that voted `true`.
#[inline(always)]
pub unsafe fn ballot(mask: u32, vote: bool) -> u32 {
    let mut votes = u32::from(vote);
    // SAFETY: the caller brings all the lanes here.
    unsafe {
        asm!(
            "{{ .reg .pred p; setp.ne.u32 p, {0}, 0; vote.sync.ballot.b32 {0}, p, {1}; }}",
            inout(reg32) votes, in(reg32) mask,
            options(nostack),
        );
    }
    votes
}

/// A zero follows `line`.
#[inline(always)]
pub unsafe fn print(line: &str) {
    unsafe extern "C" {
        fn vprintf(format: *const u8, arguments: *const *const u8) -> i32;
    }
    // SAFETY: the format takes one string.
    unsafe { vprintf(c"%s\n".as_ptr().cast(), &line.as_ptr()) };
}

/// The `value` of the lane whose number differs from this one's in the bits of `flips`. That takes no register.
#[inline(always)]
pub unsafe fn shuffle_across(mask: u32, mut value: u32, flips: u32) -> u32 {
    // SAFETY: the caller brings all the lanes here.
    unsafe {
        asm!(
            "shfl.sync.bfly.b32 {0}, {0}, {1}, 31, {2};",
            inout(reg32) value, in(reg32) flips, in(reg32) mask,
            options(nostack),
        );
    }
    value
}

/// The `value` of lane `from`, which is in `mask`.
#[inline(always)]
pub unsafe fn shuffle(mask: u32, mut value: u32, from: u32) -> u32 {
    // SAFETY: the caller brings all the lanes here.
    unsafe {
        asm!(
            "shfl.sync.idx.b32 {0}, {0}, {1}, 31, {2};",
            inout(reg32) value, in(reg32) from, in(reg32) mask,
            options(nostack),
        );
    }
    value
}

#[inline(always)]
pub fn await_earlier_kernels() {
    #[cfg(not(symfuse_lacks = "overlap"))]
    // SAFETY: only waits.
    unsafe {
        asm!("griddepcontrol.wait;", options(nostack))
    }
}

#[inline(always)]
pub fn let_next_kernel_start() {
    #[cfg(not(symfuse_lacks = "overlap"))]
    // SAFETY: the next kernel still waits for this one's end before it touches memory.
    unsafe {
        asm!("griddepcontrol.launch_dependents;", options(nostack))
    }
}

/// Called between two polls. The hardware switches warps by itself.
#[inline(always)]
pub fn relax() {}

/// Keeps the loop that this starts rolled: copies of a cold or short loop only cost registers.
#[inline(always)]
pub fn keep_rolled() {
    // SAFETY: a directive, not an instruction.
    unsafe { asm!(".pragma \"nounroll\";", options(nomem, nostack)) }
}

#[unsafe(export_name = "symfuse_fault_sink")]
static mut FAULT_SINK: u64 = 0;

/// The address of this rank's fault sink.
///
/// A program that loads the PTX by itself gives none. The kernel then traps, which is the only
/// other way to be heard.
#[inline(always)]
pub fn fault_sink() -> u64 {
    // SAFETY: only the host writes the variable, before any launch.
    let sink = unsafe { (&raw const FAULT_SINK).read_volatile() };
    if sink == 0 {
        trap();
    }
    sink
}

/// Ends every kernel of the CUDA context, and fails all its later calls.
#[inline(always)]
pub fn trap() -> ! {
    // SAFETY: ends the kernel.
    unsafe { asm!("trap;", options(noreturn, nostack)) }
}

/// Ends this thread after it has reported a fault. Unlike a trap, it leaves the CUDA context alive.
#[inline(always)]
pub fn exit() -> ! {
    // SAFETY: ends the thread.
    unsafe { asm!("exit;", options(noreturn, nostack)) }
}

#[inline(always)]
pub fn exit_after_panic() -> ! {
    // SAFETY: ends the thread. The host finds it by the comment, where it must be a trap.
    unsafe { asm!("exit; // panicked", options(noreturn, nostack)) }
}
