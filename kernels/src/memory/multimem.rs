//! Multicast pointers: one address that the NVLink switch maps to a whole team.

use bytemuck::{Pod, Zeroable};

use crate::arch::pack::Pack;
use crate::arch::{SwitchAdd, SwitchStore, memory, thread, trace};
use crate::memory::operand::Operand;
use crate::memory::pointer::{Load, Pointer, Store};
use crate::memory::team::Team;
use crate::memory::window::{SymPtr, plain_data};
use crate::types::element::Element;

/// A team's multicast group, from [`DevComm::multimem`](crate::DevComm::multimem).
#[doc(alias = "ncclMultimemHandle")]
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct MultimemHandle {
    base: u64,
    team: Team,
    reserved: u32,
}

impl MultimemHandle {
    /// Wraps the `mcBasePtr` of an `ncclMultimemHandle` that was created for `team`.
    #[inline(always)]
    pub const fn from_raw(base: u64, team: Team) -> Self {
        Self { base, team, reserved: 0 }
    }
}

/// One place on every rank of a multicast group, this rank included. Reading it adds the ranks'
/// values in no stated order; writing it writes to them all.
///
/// Ordinary instructions are undefined on it, so it never turns into a `*mut T`.
#[repr(C)]
#[derive(Debug)]
pub struct MulticastPtr<T> {
    address: u64,
    /// The same place for ordinary stores, on `team`. The team is empty if the window is unknown.
    place: SymPtr<T>,
    team: Team,
    reserved: u32,
}

plain_data!(MulticastPtr, 64);

impl<T> SymPtr<T> {
    /// This place on every rank of a multicast group, through the switch.
    #[doc(alias = "ncclGetMultimemPointer")]
    #[inline(always)]
    pub fn multimem(self, handle: MultimemHandle) -> MulticastPtr<T> {
        let address = handle.base + (u64::from(self.window.multicast_offset_4k) << 12) + self.offset;
        MulticastPtr { address, place: self, team: handle.team, reserved: 0 }
    }
}

impl<T> MulticastPtr<T> {
    /// Wraps an address such as `ncclGetLsaMultimemDevicePointer` gives.
    ///
    /// The switch stores whole 4-byte words. With no window to reach the ranks one by one, a store
    /// that starts or ends inside a word is a [fault](crate::FaultKind::MulticastEdge), unless the
    /// `experimental` feature is on. [`SymPtr::multimem`] has no such limit.
    #[inline(always)]
    pub fn from_raw(address: u64) -> Self {
        Self { address, ..Self::zeroed() }
    }

    /// The multicast address.
    #[inline(always)]
    pub const fn address(self) -> u64 {
        self.address
    }

    /// The place `count` elements further on.
    #[inline(always)]
    #[must_use]
    pub const fn add(self, count: u64) -> Self {
        let address = self.address.wrapping_add(count.wrapping_mul(size_of::<T>() as u64));
        Self { address, place: self.place.add(count), ..self }
    }

    #[inline(always)]
    const fn knows_window(self) -> bool {
        self.team.size() != 0
    }
}

impl<T: Element> Pointer for MulticastPtr<T> {
    type Element = T;
    const IS_MULTICAST: bool = true;

    #[inline(always)]
    fn address(self) -> u64 {
        self.address
    }

    #[inline(always)]
    fn pinned_at(self, offset: u64) -> Self {
        Self { address: thread::pinned(self.address.wrapping_add(offset)), ..self }
    }

    #[inline(always)]
    fn identity(self) -> u64 {
        if self.knows_window() { self.place.local() as u64 } else { self.address }
    }

    #[inline(always)]
    fn check(self, bytes: u64) -> bool {
        !self.knows_window() || self.place.check(self.team, bytes)
    }
}

/// Multicast memory of `T`s: a [`MulticastPtr`], or [`from_fn`](crate::from_fn) with a closure that
/// returns them.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not multicast memory of `{T}`",
    label = "expected `sym_ptr.multimem(handle)`, a `MulticastPtr`, or `from_fn(..)` returning them",
    note = "ordinary pointers go to the `lsa_*` and `local_*` functions"
)]
pub trait Multimem<T>: Operand<Pointer = MulticastPtr<T>> {}

#[diagnostic::do_not_recommend]
impl<T, O: Operand<Pointer = MulticastPtr<T>>> Multimem<T> for O {}

/// An element that this architecture can store through the switch: any, from sm_90 on.
#[diagnostic::on_unimplemented(
    message = "this GPU architecture cannot multicast `{Self}`",
    note = "multimem needs sm_90 or later; leave the call out with `#[cfg(not(symfuse_lacks = \"multimem\"))]`"
)]
pub trait MultimemCopy: Element + SwitchStore {}

/// An element that this architecture's switch can add: `f32`, `f64`, `f16`, `bf16` and the 32- and
/// 64-bit integers from sm_90 on, and fp8 on sm_100f. The CPU back end has them all.
#[diagnostic::on_unimplemented(
    message = "the switch of this GPU architecture cannot add `{Self}`",
    note = "from sm_90 on it adds f32, f64, f16, bf16 and 32- and 64-bit integers, and on sm_100f fp8 too; the `lsa_reduce_*` functions add any element"
)]
pub trait MultimemSum: MultimemCopy + SwitchAdd {}

#[diagnostic::do_not_recommend]
impl<T: Element + SwitchStore> MultimemCopy for T {}

#[diagnostic::do_not_recommend]
impl<T: MultimemCopy + SwitchAdd> MultimemSum for T {}

impl<T: MultimemSum> Load for MulticastPtr<T> {
    #[inline(always)]
    unsafe fn load_pack(self, offset: u64) -> Pack {
        // SAFETY: the caller's bytes are in range and aligned.
        unsafe { T::load_sum_pack(self.address.wrapping_add(offset)) }
    }

    /// The switch adds whole words, so a narrow element comes with neighbours, which are dropped.
    #[inline(always)]
    unsafe fn load_element(self, offset: u64) -> u64 {
        let address = self.address + offset;
        let kept = address & 3..(address & 3) + T::BYTES;
        // SAFETY: mappings are whole pages, so the word around a valid element is mapped.
        trace::keeping(
            kept,
            #[inline(always)]
            || unsafe { T::load_sum_word(address & !3) },
        ) >> (8 * (address & 3))
    }
}

impl<T: MultimemCopy> Store for MulticastPtr<T> {
    const GRAIN: u64 = if T::BYTES < 4 { 4 } else { T::BYTES };

    #[inline(always)]
    fn stores_elements(self) -> bool {
        self.knows_window() || cfg!(feature = "experimental")
    }

    #[inline(always)]
    unsafe fn store_pack(self, offset: u64, pack: Pack) {
        // SAFETY: the caller's bytes are in range and aligned.
        unsafe { T::multicast_pack(self.address + offset, pack) }
    }

    #[inline(always)]
    unsafe fn store_grain(self, offset: u64, bytes: u64, bits: u64) {
        if T::BYTES >= 4 || bytes == 4 && (self.address + offset).is_multiple_of(4) {
            // SAFETY: the caller's bytes are in range, and they are an aligned word.
            return unsafe { T::multicast_word(self.address + offset, Self::GRAIN, bits) };
        }
        // Widening to a word would overwrite a neighbour's bytes.
        for index in 0..bytes / T::BYTES {
            thread::keep_rolled();
            let (at, element) = (offset + index * T::BYTES, bits >> (8 * index * T::BYTES));
            for member in 0..self.team.size() {
                thread::keep_rolled();
                // SAFETY: the caller's bytes are in range on every member of the team.
                unsafe { memory::store_bits(self.place.peer(self.team, member) as u64 + at, T::BYTES, element) };
            }
            if cfg!(feature = "experimental") && !self.knows_window() {
                // SAFETY: the caller's bytes are in range.
                unsafe { T::multicast_undefined(self.address + at, T::BYTES, element) };
            }
        }
    }
}
