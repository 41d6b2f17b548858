//! How long a rank is waited for, and what is said meanwhile. These need processes of their own.

use std::io::{BufRead, BufReader, Write, stdin};
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use symfuse::{Options, Sum, World};

use crate::common::checker::set_up;
use crate::common::harness::{BOTH, CPU, Outcome, Suite, Target, assert_error, tests};
use crate::runtime::processes::{assert_succeeds, child};

pub fn register(suite: &mut Suite) {
    tests!(suite, BOTH, the_default_is_long_and_there_may_be_none);
    tests!(suite, CPU, the_environment_sets_it_and_long_waits_speak, a_stopped_process_blames_no_rank);
}

fn the_default_is_long_and_there_may_be_none(target: Target) -> Outcome {
    let default = if target == Target::Cpu { 120_000_000_000 } else { 600_000_000_000 };
    for (options, nanoseconds) in [(Options::new(), default), (Options::new().timeout(Duration::MAX), u64::MAX)] {
        target.world_with(2, &options)?.each(|comm| {
            let handle = comm.device_communicator(symfuse::Requirements::new(0))?.handle();
            assert_eq!(bytemuck::must_cast::<_, symfuse::kernels::abi::DevComm>(handle).timeout_ns, nanoseconds);
            Ok(())
        })?;
    }
    Ok(())
}

/// Rank 1 comes neither to a set-up call nor to a collective.
pub fn wait_for_nobody() -> Outcome {
    let world = World::cpu(2, &Options::new())?;
    let (on, data, _) = &mut set_up::<u32>(&world, 1)?[0];
    assert_error(world.ranks()[0].host_barrier(), &["rank 1 did not join"]);
    assert_error(on.all_reduce_in_place(data, Sum).and(world.ranks()[0].synchronize()), &["rank 1 did not reach"]);
    Ok(())
}

fn the_environment_sets_it_and_long_waits_speak(_: Target) -> Outcome {
    let run = |timeout| {
        let output = child("waiter")?.env("SYMFUSE_TIMEOUT", timeout).output()?;
        Outcome::Ok((output.status.success(), String::from_utf8(output.stderr)?))
    };
    let (has_ended_well, said) = run("2s")?;
    let has =
        |end: &str| said.lines().any(|line| line.starts_with("symfuse: rank 0 has waited") && line.ends_with(end));
    assert!(has_ended_well && has("for rank 1 to join `host_barrier`; it gives up after 2s"), "{said}");
    assert!(has("for rank 1; it gives up after 2s"), "{said}");
    let (has_ended_well, said) = run("soon")?;
    assert!(!has_ended_well && said.contains("SYMFUSE_TIMEOUT is `soon`"), "{said}");
    Ok(())
}

/// Rank 0 waits in a kernel and then in a set-up call, until rank 1 is told to go on.
pub fn be_stopped_in_a_wait() -> Outcome {
    let world = World::cpu(2, &Options::new().timeout(Duration::from_secs(2)))?;
    world.each_with(set_up::<u32>(&world, 1)?, |comm, (on, mut data, _)| {
        let be_late = || {
            if comm.rank() == 1 {
                thread::sleep(Duration::from_millis(200));
                println!("waiting");
                stdin().read_line(&mut String::new()).unwrap();
                thread::sleep(Duration::from_millis(200));
            }
        };
        be_late();
        on.all_reduce_in_place(&mut data, Sum).and(comm.synchronize())?;
        be_late();
        comm.host_barrier()
    })?;
    Ok(())
}

fn a_stopped_process_blames_no_rank(_: Target) -> Outcome {
    let mut sleeper = child("sleeper")?.stdout(Stdio::piped()).spawn()?;
    let signal = |name: &str, id: u32| Command::new("sh").args(["-c", &format!("kill -{name} {id}")]).status();
    for _ in BufReader::new(sleeper.stdout.take().unwrap()).lines() {
        assert!(signal("STOP", sleeper.id())?.success());
        thread::sleep(Duration::from_millis(2500));
        assert!(signal("CONT", sleeper.id())?.success());
        writeln!(sleeper.stdin.as_mut().unwrap())?;
    }
    assert_succeeds(sleeper)
}
