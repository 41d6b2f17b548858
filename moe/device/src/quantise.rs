//! Rounding rows to e4m3 on their way.

use symfuse_kernels::*;

use crate::work::Stops;

/// How many elements have one scale.
pub const SCALE_GROUP: u32 = 128;

const LARGEST_E4M3: f32 = 448.0;
const FRAGMENTS_IN_FLIGHT: usize = 4;
/// What a warp takes at a time: two groups.
const STEP: u32 = 32 * FRAGMENT_LEN as u32;

/// Stores `count` elements to every stop, and each group's scale to the `scales` of a stop's index.
#[inline(always)]
pub unsafe fn quantise<T: Element<Wide = f32>>(
    from: *const T,
    count: u32,
    stops: Stops,
    scales: impl Fn(u32) -> SliceMut<f32>,
) {
    let (group, mut start) = (Tile::<16>::this(), 0);
    while start < count {
        keep_rolled();
        let column = |step: usize| start + step as u32 * STEP + Warp::this().thread_rank() * FRAGMENT_LEN as u32;
        let mut loaded = [Fragment::<T>::default(); FRAGMENTS_IN_FLIGHT];
        let mut rounded = [(Fragment::<F8E4M3>::default(), 0.0); FRAGMENTS_IN_FLIGHT];
        // SAFETY: the whole warp is here, and each access is cut off at the caller's count.
        unsafe {
            unrolled!(step < FRAGMENTS_IN_FLIGHT => {
                loaded[step] = Fragment::load(from.wrapping_add(column(step) as usize), count.saturating_sub(column(step)));
            });
            unrolled!(step < FRAGMENTS_IN_FLIGHT => {
                let (values, mut largest) = (loaded[step].widen(), 0f32);
                unrolled!(lane < FRAGMENT_LEN => { largest = largest.max(values[lane].abs()) });
                let scale = div(group.reduce(largest, f32::max), LARGEST_E4M3).max(f32::MIN_POSITIVE);
                let inverse = div(1.0, scale);
                rounded[step] = (Fragment::from_fn(#[inline(always)] |lane| values[lane] * inverse), scale);
            });
            for stop in (0..stops.count).map(|stop| stops.get(stop)) {
                keep_rolled();
                unrolled!(step < FRAGMENTS_IN_FLIGHT => {
                    let (at, (values, scale)) = (pinned(column(step)), rounded[step]);
                    values.store((stop.address + u64::from(at)) as *mut F8E4M3, count.saturating_sub(at));
                    if at < count && group.thread_rank() == 0 {
                        scales(stop.index).write_unchecked(at / SCALE_GROUP, scale);
                    }
                });
            }
        }
        start += FRAGMENTS_IN_FLIGHT as u32 * STEP;
    }
}
