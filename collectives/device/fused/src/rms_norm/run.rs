//! The arithmetic, which all entries share. A warp does it on a run of neighbouring segments.
//!
//! Squares are added within a fragment, then within a segment, then over a row's segments, each in
//! one fixed order. So a token's bits do not depend on which warps, blocks or algorithm took it.
//!
//! The contract of every call: a whole warp makes it, and the run's token exists unless the run is empty.

use bytemuck::{Pod, Zeroable};
use symfuse_kernels::{Coop, Element, F8E4M3, FRAGMENT_LEN, Fragment, Warp, mul_add, sqrt, unrolled};

use super::{Norm, SCALE_PER_TOKEN, UNQUANTISED};

pub const LANES: u32 = 32;
/// The elements in a segment: a fragment for each thread of a warp.
pub const SEGMENT: u32 = LANES * FRAGMENT_LEN as u32;
const LARGEST_E4M3: f32 = 448.0;

pub trait Half: Element<Wide = f32> {}

impl<T: Element<Wide = f32>> Half for T {}

/// What the norm needs to know of a segment.
#[repr(C, align(8))]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Totals {
    squares: f32,
    /// The run's largest product with the weight, if there is a scale per token.
    peak: f32,
}

/// This thread's fragments of `N` segments. Its pointers are to the first, and the rest lie a constant further on.
#[derive(Clone, Copy)]
pub struct Run<'a, T, const ALIGNED: bool, const N: usize> {
    norm: &'a Norm,
    pub token: u32,
    column: u32,
    /// The elements from `column` to the row's end.
    room: i32,
    residual: *mut T,
    output: *mut u8,
}

impl Norm {
    #[inline(always)]
    pub(super) fn segments(&self) -> u32 {
        self.hidden.div_ceil(SEGMENT)
    }

    /// Where a run starts, counted in elements, if each row has `in_row` runs of `segments`.
    #[inline(always)]
    pub(super) fn start_of_run(&self, run: u32, in_row: u32, segments: u32) -> u32 {
        run / in_row * self.hidden + self.hidden.min(run % in_row * segments * SEGMENT)
    }
}

impl<'a, T: Half, const ALIGNED: bool, const N: usize> Run<'a, T, ALIGNED, N> {
    /// Whatever lies past the row's end is zero, and is not stored.
    #[inline(always)]
    pub fn new(norm: &'a Norm, token: u32, first_segment: u32) -> Self {
        let column = first_segment * SEGMENT + Warp::this().thread_rank() * FRAGMENT_LEN as u32;
        let (room, residual, output) = (norm.hidden as i32 - column as i32, norm.residual as _, norm.output as _);
        Self { norm, token, column, room, residual, output }.moved(token * norm.hidden + column)
    }

    /// The same columns of a later token.
    #[inline(always)]
    pub fn after(self, tokens: u32) -> Self {
        Self { token: self.token + tokens, ..self.moved(tokens * self.norm.hidden) }
    }

    /// Loads from copies of the run.
    #[inline(always)]
    pub unsafe fn load_parts<const PARTS: usize>(self, runs: [*mut T; PARTS]) -> [[Fragment<T>; N]; PARTS] {
        let (mut parts, own) = ([[Fragment::default(); N]; PARTS], Warp::this().thread_rank() as usize * FRAGMENT_LEN);
        // SAFETY: the same contract.
        unrolled!(part < PARTS => { parts[part] = unsafe { self.load_own(runs[part].wrapping_add(own)) } });
        parts
    }

    #[inline(always)]
    pub unsafe fn residual(self) -> [Fragment<T>; N] {
        // SAFETY: see the module's contract.
        unsafe { self.load_own(self.residual) }
    }

    #[inline(always)]
    pub unsafe fn weight(self) -> [Fragment<T>; N] {
        // SAFETY: the weight is one row.
        unsafe { self.load_own((self.norm.weight as *const T).wrapping_add(self.column as usize)) }
    }

    /// Stores and returns the new residual. The sum has one part or two.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub unsafe fn add<const PARTS: usize>(
        self,
        sum: [[Fragment<T>; N]; PARTS],
        mut row: [Fragment<T>; N],
    ) -> [Fragment<T>; N] {
        unrolled!(segment < N => {
            let sum = if PARTS == 1 { sum[0][segment] } else { sum[0][segment] + sum[PARTS - 1][segment] };
            row[segment] = row[segment] + sum;
            // SAFETY: see the module's contract.
            unsafe { self.store(self.residual, segment, row[segment]) };
        });
        row
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub unsafe fn measure(self, row: [Fragment<T>; N], weight: [Fragment<T>; N]) -> [Totals; N] {
        let (mut totals, mut peak) = ([Totals::default(); N], 0f32);
        if self.norm.format == SCALE_PER_TOKEN {
            unrolled!(segment < N => {
                let (row, weight) = (row[segment].widen(), weight[segment].widen());
                unrolled!(lane < FRAGMENT_LEN => { peak = peak.max((row[lane] * weight[lane]).abs()) });
            });
            // SAFETY: see the module's contract.
            peak = unsafe { Warp::this().reduce(peak, f32::max) };
        }
        unrolled!(segment < N => {
            let (row, mut squares) = (row[segment].widen(), 0.0);
            unrolled!(lane < FRAGMENT_LEN => { squares = mul_add(row[lane], row[lane], squares) });
            // SAFETY: see the module's contract.
            totals[segment] = Totals { squares: unsafe { Warp::this().reduce(squares, |a, b| a + b) }, peak };
        });
        totals
    }

    /// This thread's part of the totals `of_segment` of the whole row.
    #[inline(always)]
    pub fn gather(self, mut of_segment: impl FnMut(u32) -> Totals) -> Totals {
        let (mut own, mut first, last) = (Totals::default(), 0, self.norm.segments() - 1);
        loop {
            // Idle lanes ask too: a warp that splits here would stay split, and run the rest twice.
            let segment = first + Warp::this().thread_rank();
            let Totals { squares, peak } = of_segment(segment.min(last));
            own =
                Totals { squares: own.squares + if segment <= last { squares } else { 0.0 }, peak: own.peak.max(peak) };
            first += LANES;
            if first > last {
                return own;
            }
        }
    }

    /// Stores the output.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub unsafe fn finish(self, row: [Fragment<T>; N], weight: [Fragment<T>; N], gathered: Totals) {
        let (norm, warp) = (self.norm, Warp::this());
        // SAFETY: see the module's contract. The token has a scale if the format has one.
        unsafe {
            let squares = warp.reduce(gathered.squares, |a, b| a + b);
            let inverse_rms = 1.0 / sqrt(mul_add(squares, norm.inverse_hidden, norm.epsilon));
            if norm.format == UNQUANTISED {
                return unrolled!(segment < N => {
                    self.store(self.output.cast(), segment, normed(row[segment], weight[segment], inverse_rms));
                });
            }
            let mut inverse_scale = norm.inverse_scale;
            if norm.format == SCALE_PER_TOKEN {
                // Rounding keeps the order, so the largest product gives the largest output.
                let peak = warp.reduce(gathered.peak, f32::max);
                let largest = Fragment::<T>::from_fn(|_| peak * inverse_rms).widen()[0];
                let scale = (largest / LARGEST_E4M3).max(f32::MIN_POSITIVE);
                inverse_scale = 1.0 / scale;
                if self.column == 0 {
                    (norm.scales as *mut f32).add(self.token as usize).write(scale);
                }
            }
            unrolled!(segment < N => {
                let normed = normed(row[segment], weight[segment], inverse_rms).widen();
                let quantised = Fragment::<F8E4M3>::from_fn(|lane| normed[lane] * inverse_scale);
                self.store(self.output.cast(), segment, quantised);
            });
        }
    }

    #[inline(always)]
    fn moved(self, elements: u32) -> Self {
        let output_bytes = elements as usize * if self.norm.format == UNQUANTISED { size_of::<T>() } else { 1 };
        Self {
            residual: self.residual.wrapping_add(elements as usize),
            output: self.output.wrapping_add(output_bytes),
            ..self
        }
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    #[cfg_attr(not(target_arch = "nvptx64"), inline(never))]
    unsafe fn load_own(self, first: *const T) -> [Fragment<T>; N] {
        let mut fragments = [Fragment::default(); N];
        unrolled!(segment < N => {
            let ahead = segment * SEGMENT as usize;
            if self.room > ahead as i32 {
                let (from, count) = (first.wrapping_add(ahead), self.room as u32 - ahead as u32);
                // SAFETY: the caller's row has these elements.
                fragments[segment] =
                    unsafe { if ALIGNED { Fragment::load_aligned(from) } else { Fragment::load(from, count) } };
            }
        });
        fragments
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    unsafe fn store<U: Element>(self, first: *mut U, segment: usize, fragment: Fragment<U>) {
        let ahead = segment * SEGMENT as usize;
        if self.room > ahead as i32 {
            let (to, count) = (first.wrapping_add(ahead), self.room as u32 - ahead as u32);
            // SAFETY: the caller's row has these elements.
            unsafe { if ALIGNED { fragment.store_aligned(to) } else { fragment.store(to, count) } }
        }
    }
}

// Not `always`: LLVM then simplifies it once before copying it into each caller, which shortens the build.
#[cfg_attr(target_arch = "nvptx64", inline)]
fn normed<T: Half>(row: Fragment<T>, weight: Fragment<T>, inverse_rms: f32) -> Fragment<T> {
    let (row, weight) = (row.widen(), weight.widen());
    // The first product is exact.
    Fragment::from_fn(|lane| row[lane] * weight[lane] * inverse_rms)
}
