//! The tests that launch kernels. Each runs as `cpu::NAME` and as `gpu::NAME`, unless it applies to
//! one of them only, and is reported as ignored where the machine lacks what it needs.

mod common;
mod device;
mod moe;
mod operations;
mod robustness;
mod runtime;
mod simulator;
mod toolbox;

use std::process::ExitCode;

fn main() -> ExitCode {
    // SAFETY: no other thread has started.
    unsafe { symfuse::prepare_shared_gpu(8) }.unwrap();
    if let Some(code) = runtime::processes::play_child() {
        return code;
    }
    let mut suite = common::harness::Suite::default();
    device::register(&mut suite);
    moe::register(&mut suite);
    operations::register(&mut suite);
    robustness::register(&mut suite);
    runtime::register(&mut suite);
    simulator::register(&mut suite);
    toolbox::register(&mut suite);
    suite.run()
}
