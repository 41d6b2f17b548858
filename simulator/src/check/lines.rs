//! The source lines of raw accesses. `std` names only the frames of a backtrace, so each hook's caller gets one.

use std::backtrace::Backtrace;
use std::cell::RefCell;

use rustc_hash::FxHashMap;

thread_local!(static TRACES: RefCell<FxHashMap<usize, Backtrace>> = RefCell::default());

/// The caller is in the hook that returns to `address`.
pub fn note(address: usize) {
    TRACES.with_borrow_mut(|traces| _ = traces.entry(address).or_insert_with(Backtrace::force_capture));
}

/// The innermost line that is neither the simulator's nor the standard library's.
pub fn of(address: usize) -> Option<(String, u32)> {
    let text = TRACES.with_borrow(|traces| traces.get(&address).map(Backtrace::to_string))?;
    let places = text.lines().filter_map(|line| line.trim_start().strip_prefix("at "));
    let is_ours = |place: &&str| place.contains("simulator/src/") || place.contains("/symfuse-simulator-");
    let place = places.filter(|place| !is_ours(place)).find(|place| !place.contains("/library/"))?;
    let (file, line) = place.rsplit_once(':')?.0.rsplit_once(':')?;
    Some((file.trim_start_matches("./").to_owned(), line.parse().ok()?))
}
