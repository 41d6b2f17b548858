//! A mixture of experts' dispatch and combine, and the all-to-all with counts in device memory.

mod all_to_all;
mod case;
mod failures;
mod layer;
mod machine_code;
mod memory;
mod ordering;
mod refusals;
mod replays;
mod rows;
mod sizes;
mod sums;

use crate::common::harness::Suite;

pub fn register(suite: &mut Suite) {
    machine_code::register(suite);
    suite.within("moe", |suite| {
        all_to_all::register(suite);
        failures::register(suite);
        ordering::register(suite);
        refusals::register(suite);
        replays::register(suite);
        rows::register(suite);
        sizes::register(suite);
        sums::register(suite);
    });
}
