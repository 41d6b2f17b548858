//! The tests that launch kernels. Each runs as `cpu::NAME` and as `gpu::NAME`, unless it applies to
//! one of them only, and is reported as ignored where the machine lacks what it needs.

mod algorithms;
mod all_reduce;
mod allocations;
mod arena;
mod averages;
mod barrier;
mod blocks;
mod cases;
mod checker;
mod collectives;
#[path = "../../cpp/launch.rs"]
mod cpp;
mod cpp_structs;
mod deadlines;
mod differential;
mod failures;
mod faults;
mod harness;
mod hooks;
mod host;
mod injection;
mod linkable;
mod machine_code;
mod mailbox;
mod multimem;
mod nodes;
#[path = "../../../src/bin/symfuse/norm.rs"]
mod norm;
#[path = "../../../src/bin/symfuse/operation.rs"]
#[allow(dead_code, reason = "the command uses the rest")]
mod operation;
mod ordering;
mod overloads;
mod processes;
#[path = "../../../src/bin/symfuse/reference.rs"]
mod reference;
mod refusals;
mod replays;
mod rms_norm;
mod rows;
mod scaled_sum;
mod soak;
mod stand_in;

use std::process::ExitCode;

fn main() -> ExitCode {
    // SAFETY: no other thread has started.
    unsafe { symfuse::prepare_shared_gpu(8) }.unwrap();
    if let Some(code) = processes::play_child() {
        return code;
    }
    let mut suite = harness::Suite::default();
    algorithms::register(&mut suite);
    all_reduce::register(&mut suite);
    allocations::register(&mut suite);
    averages::register(&mut suite);
    barrier::register(&mut suite);
    blocks::register(&mut suite);
    collectives::register(&mut suite);
    cpp_structs::register(&mut suite);
    deadlines::register(&mut suite);
    differential::register(&mut suite);
    failures::register(&mut suite);
    faults::register(&mut suite);
    hooks::register(&mut suite);
    host::register(&mut suite);
    injection::register(&mut suite);
    linkable::register(&mut suite);
    machine_code::register(&mut suite);
    mailbox::register(&mut suite);
    multimem::register(&mut suite);
    nodes::register(&mut suite);
    ordering::register(&mut suite);
    overloads::register(&mut suite);
    processes::register(&mut suite);
    refusals::register(&mut suite);
    replays::register(&mut suite);
    rms_norm::register(&mut suite);
    rows::register(&mut suite);
    scaled_sum::register(&mut suite);
    soak::register(&mut suite);
    stand_in::register(&mut suite);
    suite.run()
}
