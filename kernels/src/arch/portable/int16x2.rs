//! Arithmetic on pairs of 16-bit integers, one lane at a time.

macro_rules! lane_by_lane {
    ($($name:ident = $lane:ident::$method:ident;)*) => {$(
        #[inline(always)]
        pub fn $name(a: u32, b: u32) -> u32 {
            let lane = |shift: u32| u32::from($lane::$method((a >> shift) as $lane, (b >> shift) as $lane) as u16);
            lane(0) | lane(16) << 16
        }
    )*};
}

lane_by_lane! {
    add = u16::wrapping_add;
    min_signed = i16::min;
    max_signed = i16::max;
    min_unsigned = u16::min;
    max_unsigned = u16::max;
}
