//! One process with two GPUs, on a mock of the driver and NCCL that says what it is asked.

use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use symfuse::collectives::PTX;
use symfuse::{Options, World};
use symfuse_collective_kernels::EXCHANGE;

use crate::common::harness::{Outcome, Suite};
use crate::device::machine_code::tool;
use crate::runtime::processes::child;

pub fn register(suite: &mut Suite) {
    suite.add_once(
        "mock_driver::each_gpu_loads_what_its_driver_and_nccl_allow",
        each_gpu_loads_what_its_driver_and_nccl_allow,
    );
    suite.add_once(
        "mock_driver::teardown_keeps_to_its_gpus_and_has_a_deadline",
        teardown_keeps_to_its_gpus_and_has_a_deadline,
    );
}

/// The ranks are on GPUs 1 and 2, and the last goes on a thread that has no context.
pub fn load_and_drop() -> Outcome {
    let world = World::gpu(&[1, 2], &Options::new().timeout(Duration::from_secs(1)))?;
    world.each(|comm| comm.load(EXCHANGE, PTX))?;
    thread::spawn(|| drop(world)).join().unwrap();
    Ok(())
}

/// What the mock was asked, sorted.
fn calls(settings: &[(&str, &str)]) -> Outcome<Vec<String>> {
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join("mock_driver.c"), include_str!("../../mock_driver.c"))?;
    tool(Command::new("cc").args(["-shared", "-fPIC", "mock_driver.c", "-o", "libcuda.so"]).current_dir(&folder))?;
    let mut program = child("two GPUs")?;
    program.env("LD_LIBRARY_PATH", folder.path()).env("SYMFUSE_NCCL", folder.path().join("libcuda.so"));
    let mut calls = Vec::from_iter(tool(program.envs(settings.iter().copied()))?.lines().map(str::to_owned));
    calls.sort();
    Ok(calls)
}

fn each_gpu_loads_what_its_driver_and_nccl_allow() -> Outcome {
    for (driver, nccl, text) in
        [("12080", "23207", "sm_90 that overlaps"), ("12090", "23004", "sm_100f that does not overlap")]
    {
        let calls = calls(&[("DRIVER", driver), ("NCCL", nccl)])?;
        assert_eq!(calls[2..], [1, 2].map(|gpu| format!("load {text} on GPU {gpu}, side by side")), "{calls:?}");
    }
    Ok(())
}

fn teardown_keeps_to_its_gpus_and_has_a_deadline() -> Outcome {
    assert_eq!(calls(&[])?[..2], ["destroy rank 0 on GPU 1", "destroy rank 1 on GPU 2"]);
    let with_endless_kernel = calls(&[("BUSY", "1")])?;
    assert!(with_endless_kernel.iter().all(|call| call.starts_with("load")), "{with_endless_kernel:?}");
    Ok(())
}
