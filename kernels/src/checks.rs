//! Checks of what a contract leaves to the caller. The CPU back end always runs them; on the GPU they
//! are compiled only with the `checks` feature.

use crate::fault::{self, FaultKind};

pub const ENABLED: bool = cfg!(any(feature = "checks", not(target_arch = "nvptx64")));

/// Reports a fault and returns `false` if checks are on and `holds` is false.
#[inline(always)]
pub fn require(holds: bool, kind: FaultKind, [a, b]: [impl Into<u64>; 2]) -> bool {
    if ENABLED && !holds {
        fault::raise(kind, [a.into(), b.into()]);
        return false;
    }
    true
}
