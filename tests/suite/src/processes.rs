//! Tests that need processes of their own. The suite starts itself again in a role.

use std::io::{Read, Write, stdin};
use std::process::{Child, Command, ExitCode, Stdio};
use std::time::Duration;
use std::{env, thread};

use symfuse::{AllReduce, AllReduceOptions, Communicator, Options, Requirements, UniqueId, World};

use crate::harness::{GPU, Outcome, Stop, Suite, Target, assert_error, tests};

const ROLE: &str = "SYMFUSE_TEST_ROLE";

pub fn register(suite: &mut Suite) {
    tests!(
        suite,
        GPU,
        two_processes_join_by_id,
        a_rank_that_leaves_fails_the_communicator,
        a_rank_that_never_joins_is_an_error,
        disabled_windows_are_an_error
    );
}

/// Plays this process's role, if it has one.
pub fn play_child() -> Option<ExitCode> {
    let outcome = match env::var(ROLE).ok()?.as_str() {
        "second" => read_id().and_then(|id| join_and_sum(id, 1)),
        "leaver" => read_id().and_then(|id| join_and_part(id, 1)),
        "alone" => join_alone(),
        _ => without_windows(),
    };
    let Err(Stop::Failed(why) | Stop::Skipped(why)) = outcome else { return Some(ExitCode::SUCCESS) };
    eprintln!("{why}");
    Some(ExitCode::FAILURE)
}

fn child(role: &str) -> Outcome<Command> {
    let mut command = Command::new(env::current_exe()?);
    command.env(ROLE, role).stdin(Stdio::piped());
    Ok(command)
}

fn assert_succeeds(mut child: Child) -> Outcome {
    for _ in 0..600 {
        if let Some(status) = child.try_wait()? {
            assert!(status.success(), "the child process ended with {status}");
            return Ok(());
        }
        thread::sleep(Duration::from_millis(100));
    }
    child.kill()?;
    Err(Stop::Failed("the child process hung".to_owned()))
}

fn join_and_sum(id: UniqueId, rank: u32) -> Outcome {
    let comm = Communicator::join(id, rank, 2, 0, &Options::new().timeout(Duration::from_secs(30)))?;
    assert_error(comm.alloc::<u8>(1 + rank as usize), &["1 on rank 0 and 2 on rank 1"]);
    let (mut data, mut all_reduce) = (comm.alloc::<f32>(100_001)?, AllReduce::new(&comm, &AllReduceOptions::new())?);
    data.write(&vec![rank as f32 + 1.0; 100_001])?;
    (0..3).try_for_each(|_| all_reduce.run_in_place(&mut data))?;
    assert_eq!(data.read()?, vec![12.0; 100_001]);
    Ok(())
}

/// Rank 1 stops taking part. Rank 0's windows go with the abort, so it must not launch on them.
fn join_and_part(id: UniqueId, rank: u32) -> Outcome {
    let timeout = Duration::from_secs(8);
    let comm = Communicator::join(id, rank, 2, 0, &Options::new().timeout(timeout))?;
    let (mut data, mut all_reduce) = (comm.alloc::<f32>(8)?, AllReduce::new(&comm, &AllReduceOptions::new())?);
    if rank == 1 {
        thread::sleep(timeout);
    } else {
        assert_error(comm.host_barrier(), &["not all ranks joined `host_barrier`"]);
        assert_error(all_reduce.run_in_place(&mut data), &["not all ranks joined"]);
    }
    Ok(())
}

fn two_processes_join_by_id(target: Target) -> Outcome {
    with_second_rank(target, "second", join_and_sum)
}

fn a_rank_that_leaves_fails_the_communicator(target: Target) -> Outcome {
    with_second_rank(target, "leaver", join_and_part)
}

fn with_second_rank(target: Target, role: &str, first: fn(UniqueId, u32) -> Outcome) -> Outcome {
    target.world(2)?;
    let (id, mut second) = (UniqueId::new(&Options::new())?, child(role)?.spawn()?);
    second.stdin.take().unwrap().write_all(&id.to_bytes())?;
    let first = first(id, 0);
    assert_succeeds(second).and(first)
}

fn read_id() -> Outcome<UniqueId> {
    let mut id = [0; 128];
    stdin().read_exact(&mut id)?;
    Ok(UniqueId::from_bytes(id))
}

fn a_rank_that_never_joins_is_an_error(target: Target) -> Outcome {
    target.world(1)?;
    assert_succeeds(child("alone")?.spawn()?)
}

fn join_alone() -> Outcome {
    let options = Options::new().timeout(Duration::from_secs(3));
    assert_error(Communicator::join(UniqueId::new(&options)?, 0, 2, 0, &options), &["not all ranks joined `join`"]);
    Ok(())
}

fn disabled_windows_are_an_error(target: Target) -> Outcome {
    target.world(1)?;
    assert_succeeds(child("without windows")?.env("NCCL_WIN_ENABLE", "0").spawn()?)
}

fn without_windows() -> Outcome {
    let world = World::gpu(&[0], &Options::new())?;
    let comm = &world.ranks()[0];
    assert!(!comm.properties().device_api);
    assert_error(comm.alloc::<u8>(16), &["no device API support", "NCCL_WIN_ENABLE"]);
    assert_error(comm.device_communicator(Requirements::new(1)), &["no device API support"]);
    Ok(())
}
