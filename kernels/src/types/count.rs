//! The integer types that can count elements.

/// The type of an element count: `u32`, `u64`, `usize`, `i32` or `i64`.
///
/// Byte offsets are 64-bit whichever is used. A negative count moves nothing, and is a fault where
/// checks are on.
#[diagnostic::on_unimplemented(message = "`{Self}` cannot count elements", note = "use u32, u64, usize, i32 or i64")]
pub trait Count: Widen {}

/// Seals [`Count`].
pub trait Widen: Copy {
    /// `None` if negative.
    fn widen(self) -> Option<u64>;
}

macro_rules! counts {
    ($($type:ty)*) => {$(
        impl Count for $type {}

        impl Widen for $type {
            #[inline(always)]
            fn widen(self) -> Option<u64> {
                TryFrom::try_from(self).ok()
            }
        }
    )*};
}

counts!(u32 u64 usize i32 i64);
