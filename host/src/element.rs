//! Element types that are known only at run time.

use std::any::TypeId;

use symfuse_kernels::{Element, F8E4M3, F8E5M2, bf16, f16};

/// The type of a buffer's items.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "no part of the Rust interface")]
pub struct ElementType {
    /// Empty for a type that is no [`Element`].
    pub name: &'static str,
    pub bytes: usize,
}

macro_rules! elements {
    ($($type:ty),*) => {
        pub(crate) const ELEMENTS: &[ElementType] = &[$(ElementType::of::<$type>()),*];

        impl ElementType {
            /// That of any type that a buffer can hold.
            pub(crate) fn of_plain<T: 'static>() -> Self {
                $(if TypeId::of::<T>() == TypeId::of::<$type>() {
                    return Self::of::<$type>();
                })*
                Self { name: "", bytes: size_of::<T>() }
            }
        }
    };
}

elements!(f32, bf16, f16, f64, F8E4M3, F8E5M2, i8, u8, i16, u16, i32, u32, i64, u64);

impl ElementType {
    /// That of `T`.
    pub const fn of<T: Element>() -> Self {
        Self { name: T::NAME, bytes: size_of::<T>() }
    }
}
