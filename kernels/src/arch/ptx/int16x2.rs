//! Arithmetic on pairs of 16-bit integers, from sm_90 on.

super::ptx::binary_instructions! {
    add: u32 = "add.u16x2";
    min_signed: u32 = "min.s16x2";
    max_signed: u32 = "max.s16x2";
    min_unsigned: u32 = "min.u16x2";
    max_unsigned: u32 = "max.u16x2";
}
