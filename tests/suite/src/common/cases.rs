//! Seeded random calls, and data with every kind of awkward value.

use fastrand::Rng;
use symfuse::kernels::{Kernel, Team};
use symfuse::{F8E4M3, F8E5M2, Grid, bf16, f16};
use symfuse_support::reference::Scalar;
use symfuse_test_kernels::{Listed, MULTICAST, RAW_MULTICAST, lsa, multimem};

pub type ListedKernel = Kernel<(Listed,)>;

/// An element type and its test kernels.
pub trait Tested: Scalar {
    const BUILT_IN: ListedKernel;
    const TO_SWITCH: ListedKernel;
}

macro_rules! tested {
    ($($type:ty: $built_in:ident, $to_switch:ident;)*) => {$(
        impl Tested for $type {
            const BUILT_IN: ListedKernel = lsa::$built_in;
            const TO_SWITCH: ListedKernel = multimem::$to_switch;
        }
    )*};
}

tested! {
    f32: built_in_f32, to_switch_f32; f64: built_in_f64, to_switch_f64;
    f16: built_in_f16, to_switch_f16; bf16: built_in_bf16, to_switch_bf16;
    F8E4M3: built_in_e4m3, to_switch_e4m3; F8E5M2: built_in_e5m2, to_switch_e5m2;
    i8: built_in_i8, to_switch_i8; u8: built_in_u8, to_switch_u8;
    i16: built_in_i16, to_switch_i16; u16: built_in_u16, to_switch_u16;
    i32: built_in_i32, to_switch_i32; u32: built_in_u32, to_switch_u32;
    i64: built_in_i64, to_switch_i64; u64: built_in_u64, to_switch_u64;
}

/// Registers a generic test once for each element type.
macro_rules! for_all_types {
    ($suite:ident, $targets:expr, $name:literal, $test:ident) => {
        $crate::common::cases::for_all_types!(@ $suite, $targets, $name, $test:
            f32, f64, symfuse::f16, symfuse::bf16, symfuse::F8E4M3, symfuse::F8E5M2, i8, u8, i16, u16, i32, u32, i64, u64);
    };
    (@ $suite:ident, $targets:expr, $name:literal, $test:ident: $($type:ty),*) => {
        $($suite.add($targets, &format!("{}::{}", $name, <$type as symfuse::Element>::NAME), $test::<$type>);)*
    };
}

pub(crate) use for_all_types;

/// A mix of ordinary values, arbitrary bits (NaNs with payloads among them), infinities, both
/// zeros, subnormals and the largest values.
pub fn awkward<T: Scalar>(rng: &mut Rng) -> T {
    let bits = |bits: u64| bytemuck::pod_read_unaligned(&bits.to_le_bytes()[..size_of::<T>()]);
    let sign = u64::from(rng.bool()) << (8 * size_of::<T>() - 1);
    match rng.u32(..24) {
        0..4 => bits(rng.u64(..)),
        4 => T::from_f64([f64::INFINITY, f64::NEG_INFINITY, f64::NAN][rng.usize(..3)]),
        5 | 6 => bits(sign),
        7 | 8 => bits(sign | rng.u64(1..4)),
        9 => bits(sign | ((u64::MAX >> (65 - 8 * size_of::<T>())) - rng.u64(..6))),
        _ => T::random(rng),
    }
}

/// Who holds a source or a destination.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Holder {
    Rank(u32),
    Multicast,
    RawMulticast,
}

/// A holder and a byte offset into the arena.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Place(pub Holder, pub usize);

impl Place {
    pub fn table_entry(self) -> u64 {
        let code = match self.0 {
            Holder::Rank(rank) => rank.into(),
            Holder::Multicast => MULTICAST,
            Holder::RawMulticast => RAW_MULTICAST,
        };
        code << 48 | self.1 as u64
    }
}

/// One call, made by one rank.
#[derive(Clone, Debug)]
pub struct Case {
    pub caller: u32,
    pub sources: Vec<Place>,
    pub destinations: Vec<Place>,
    pub count: usize,
    pub grid: Grid,
    pub variant: u64,
    pub teams: [Team; 2],
}

/// Hands out disjoint ranges of the arena, with room for guards between them.
pub struct Slots {
    next: usize,
    bytes: usize,
}

impl Slots {
    pub fn of(bytes: usize) -> Self {
        Self { next: 64, bytes }
    }

    /// An offset that is `skew` past a multiple of 16.
    pub fn take(&mut self, skew: usize) -> usize {
        let offset = self.next + skew;
        self.next = (offset + self.bytes + 32).next_multiple_of(16);
        offset
    }
}

/// Counts near every boundary of the loop: nothing, edges only, part of a tile, several tiles.
pub fn random_count<T>(rng: &mut Rng) -> usize {
    let bytes = match rng.u32(..8) {
        0 => rng.usize(..20),
        1 | 2 => rng.usize(..100),
        3 => (512 << rng.u32(..5)) + rng.usize(..40) - 20,
        4..7 => rng.usize(..6000),
        _ => rng.usize(..20_000),
    };
    bytes / size_of::<T>()
}

/// Byte skews of whole elements.
pub fn random_skew<T>(rng: &mut Rng) -> usize {
    rng.usize(..16) / size_of::<T>() * size_of::<T>()
}

impl Case {
    pub fn new(sources: Vec<Place>, destinations: Vec<Place>, count: usize) -> Self {
        Self {
            caller: 0,
            sources,
            destinations,
            count,
            grid: Grid::new(1, 64),
            variant: 0,
            teams: [Team::new(1, 0, 1); 2],
        }
    }

    /// Sources and destinations on any of `ranks`: aligned, skewed together, skewed by side or
    /// each in its own way, and now and then in place.
    pub fn random<T>(rng: &mut Rng, ranks: usize, sources: usize, destinations: usize) -> Self {
        let count = random_count::<T>(rng);
        let (mut slots, style) = (Slots::of(count * size_of::<T>()), rng.u32(..5));
        let common = [random_skew::<T>(rng), random_skew::<T>(rng)];
        let mut side = |side: usize, places: usize| -> Vec<_> {
            let place = |index: usize| {
                let skew = match style {
                    0 => 0,
                    1 => common[0],
                    2 => common[side],
                    3 if index + 1 < places => 0,
                    _ => random_skew::<T>(rng),
                };
                Place(Holder::Rank(rng.u32(..ranks as u32)), slots.take(skew))
            };
            (0..places).map(place).collect()
        };
        let mut case = Self::new(side(0, sources), side(1, destinations), count);
        if rng.u32(..4) == 0 {
            case.destinations[rng.usize(..destinations)] = case.sources[rng.usize(..sources)];
        }
        let threads = [1, 7, 32, 48, 64, 100, 128, 256][rng.usize(..8)];
        Self { caller: rng.u32(..ranks as u32), grid: Grid::new(1, threads), ..case }
    }
}
