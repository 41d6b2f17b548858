//! The types of tensors' elements.

/// An array of a generic function's instances, in the order in which Python numbers the types.
macro_rules! for_each_element {
    ($owner:ident::$function:ident) => {{
        use symfuse_kernels::{F8E4M3, F8E5M2, bf16, f16};
        for_each_element!($owner::$function: i8, u8, i16, u16, i32, u32, i64, u64, f16, bf16, f32, f64, F8E4M3, F8E5M2)
    }};
    ($owner:ident::$function:ident: $($type:ty),*) => { [$($owner::$function::<$type>),*] };
}

pub(crate) use for_each_element;
