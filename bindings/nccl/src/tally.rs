//! What went where, and why, for `SYMFUSE_DEBUG`.

use std::collections::BTreeMap;
use std::sync::{Mutex, Once};

use crate::lock::lock;
use crate::settings::{settings, tell};

#[derive(Clone, Copy)]
pub enum Route<'a> {
    Symfuse,
    Nccl(&'a str),
    Refused(&'a str),
}

/// By the function, the communicator's size if that is known, and the route.
type Counts = BTreeMap<(&'static str, Option<u32>, String), u64>;

static COUNTS: Mutex<Counts> = Mutex::new(BTreeMap::new());

pub fn count(name: &'static str, ranks: Option<u32>, route: Route<'_>) {
    static AT_EXIT: Once = Once::new();
    if !settings().is_debug {
        return;
    }
    // SAFETY: the library stays loaded.
    AT_EXIT.call_once(|| _ = unsafe { libc::atexit(print) });
    let route = match route {
        Route::Symfuse => "to symfuse".to_owned(),
        Route::Nccl(reason) => format!("to NCCL: {reason}"),
        Route::Refused(reason) => format!("refused: {reason}"),
    };
    *lock(&COUNTS).entry((name, ranks, route)).or_default() += 1;
}

extern "C" fn print() {
    let plural = |count: u64| if count == 1 { "" } else { "s" };
    for (&(name, ranks, ref route), &calls) in &*lock(&COUNTS) {
        let ranks = ranks.map_or(String::new(), |ranks| format!(" on {ranks} rank{}", plural(ranks.into())));
        tell(format_args!("{name}{ranks}: {calls} call{} {route}", plural(calls)));
    }
}
