//! Tests that need processes of their own. The suite starts itself again in a role.

use std::io::{Read, Write, stdin};
use std::net::TcpListener;
use std::process::{Child, Command, ExitCode, Stdio};
use std::time::Duration;
use std::{env, thread};

use symfuse::{
    Algorithm, CollectiveOptions, Collectives, Communicator, Grid, Options, ReduceOp, Requirements, Sum, UniqueId,
    World,
};
use symfuse_support::operation::{Combine, Operation};
use symfuse_support::reference::Scalar;
use symfuse_test_kernels::misuse::panic_in_a_span;

use crate::common::checker::{Checker, kinds};
use crate::common::harness::{EMULATED_PTX, GPU, Outcome, Stop, Suite, Target, assert_error, device_of, tests};
use crate::runtime::deadlines;
use crate::runtime::mock_driver;

const ROLE: &str = "SYMFUSE_TEST_ROLE";

pub fn register(suite: &mut Suite) {
    tests!(
        suite,
        GPU,
        two_processes_join_by_id,
        a_rank_that_leaves_fails_the_communicator,
        a_rank_that_never_joins_is_an_error,
        a_killed_rank_is_named,
        a_failure_reaches_another_executors_peers,
        a_panic_in_a_span_does_not_hang,
        disabled_windows_are_an_error,
        a_launchers_processes_do_every_operation,
        nccls_own_teams_are_nodes
    );
}

/// Plays this process's role, if it has one.
pub fn play_child() -> Option<ExitCode> {
    let outcome = match env::var(ROLE).ok()?.as_str() {
        "second" => read_id().and_then(|id| join_and_sum(id, 1)),
        "leaver" => read_id().and_then(|id| join_and_part(id, 1)),
        "astray" => read_id().and_then(|id| fail_apart(id, 1)),
        "victim" => read_id().and_then(work_until_killed),
        "span" => panic_while_a_span_waits(),
        "launched" => launched(),
        "teams" => in_teams_of_two(),
        "alone" => join_alone(),
        "waiter" => deadlines::wait_for_nobody(),
        "sleeper" => deadlines::be_stopped_in_a_wait(),
        "two GPUs" => mock_driver::load_and_drop(),
        "greet on the CPU" => crate::toolbox::greet(Target::Cpu),
        "greet on a GPU" => crate::toolbox::greet(Target::Gpu),
        _ => without_windows(),
    };
    let Err(Stop::Failed(why) | Stop::Skipped(why)) = outcome else { return Some(ExitCode::SUCCESS) };
    eprintln!("{why}");
    Some(ExitCode::FAILURE)
}

pub fn child(role: &str) -> Outcome<Command> {
    let mut command = Command::new(env::current_exe()?);
    command.env(ROLE, role).stdin(Stdio::piped());
    Ok(command)
}

pub fn assert_succeeds(mut child: Child) -> Outcome {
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
    let comm =
        Communicator::join(id, rank, 2, device_of(rank as usize)?, &Options::new().timeout(Duration::from_secs(30)))?;
    assert_error(comm.alloc::<u8>(1 + rank as usize), &["1 on rank 0 and 2 on rank 1"]);
    let (mut data, all_reduce) = (comm.alloc::<f32>(100_001)?, Collectives::new(&comm, &CollectiveOptions::new())?);
    data.write(&vec![rank as f32 + 1.0; 100_001])?;
    (0..3).try_for_each(|_| all_reduce.all_reduce_in_place(&mut data, Sum))?;
    assert_eq!(data.read()?, vec![12.0; 100_001]);
    Ok(())
}

/// Rank 1 stops taking part. Rank 0's windows go with the abort, so it must not launch on them.
fn join_and_part(id: UniqueId, rank: u32) -> Outcome {
    let timeout = Duration::from_secs(8);
    let comm = Communicator::join(id, rank, 2, device_of(rank as usize)?, &Options::new().timeout(timeout))?;
    let (mut data, all_reduce) = (comm.alloc::<f32>(8)?, Collectives::new(&comm, &CollectiveOptions::new())?);
    if rank == 1 {
        thread::sleep(timeout);
    } else {
        assert_error(comm.host_barrier(), &["not all ranks joined `host_barrier`"]);
        assert_error(all_reduce.all_reduce_in_place(&mut data, Sum), &["not all ranks joined"]);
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
    let (id, second) = start_second_rank(role)?;
    let first = first(id, 0);
    assert_succeeds(second).and(first)
}

fn start_second_rank(role: &str) -> Outcome<(UniqueId, Child)> {
    let (id, mut second) = (UniqueId::new(&Options::new())?, child(role)?.spawn()?);
    second.stdin.take().unwrap().write_all(&id.to_bytes())?;
    Ok((id, second))
}

/// Starting a process and NCCL must fit in it.
const JOINING: Duration = Duration::from_secs(10);

/// Pushes and pulls by turns.
fn work(id: UniqueId, rank: u32, mut after_each_call: impl FnMut(usize) -> Outcome) -> Outcome {
    let comm = Communicator::join(id, rank, 2, device_of(rank as usize)?, &Options::new().timeout(JOINING))?;
    let (mut data, on) = (comm.alloc::<f32>(1 << 18)?, Collectives::new(&comm, &CollectiveOptions::new())?);
    (0..).try_for_each(|call| {
        on.all_reduce_in_place(data.slice_mut(..if call % 2 == 0 { 8 } else { 1 << 18 })?, Sum)?;
        comm.synchronize()?;
        after_each_call(call)
    })
}

fn work_until_killed(id: UniqueId) -> Outcome {
    work(id, 1, |_| Ok(()))
}

/// The survivor's communicator is dropped, and a new one works.
pub fn a_killed_rank_is_named(target: Target) -> Outcome {
    target.world(2)?;
    let (id, mut victim) = start_second_rank("victim")?;
    let fatal_call = 3 + victim.id() as usize % 2;
    let outcome = work(id, 0, |call| if call == fatal_call { Ok(victim.kill()?) } else { Ok(()) });
    victim.kill().and(victim.wait())?;
    let Err(Stop::Failed(why)) = outcome else { panic!("the calls did not fail") };
    assert!(why.contains("rank 1 did not reach"), "{why}");
    let sums = target.new_world(2, JOINING)?.each(|comm| {
        let mut data = comm.alloc(1)?;
        data.write(&[4])?;
        Collectives::new(comm, &CollectiveOptions::new())?.all_reduce_in_place(&mut data, Sum)?;
        data.read()
    })?;
    assert_eq!(sums, [[8]; 2]);
    Ok(())
}

fn a_failure_reaches_another_executors_peers(target: Target) -> Outcome {
    with_second_rank(target, "astray", fail_apart)
}

/// Rank 1 times out in a call of its own, long before rank 0 would. No watchdog sees both.
fn fail_apart(id: UniqueId, rank: u32) -> Outcome {
    let options = Options::new().timeout(if rank == 1 { JOINING } else { JOINING * 4 });
    let comm = Communicator::join(id, rank, 2, device_of(rank as usize)?, &options)?;
    let [own, shared] = [(); 2].map(|()| Collectives::new(&comm, &CollectiveOptions::new()));
    let (own, shared, mut data) = (own?, shared?, comm.alloc::<f32>(8)?);
    let mut sum = |on: &Collectives| on.all_reduce_in_place(&mut data, Sum).and(comm.synchronize());
    sum(&own).and(sum(&shared))?;
    if rank == 1 {
        assert_error(sum(&own), &["rank 0 did not reach"]);
    }
    assert_error(sum(&shared), &[if rank == 1 { "rank 0 did not reach" } else { "rank 1 has failed" }]);
    Ok(())
}

/// It costs the process its CUDA context.
fn a_panic_in_a_span_does_not_hang(target: Target) -> Outcome {
    target.world(1)?;
    assert_succeeds(child("span")?.spawn()?)
}

fn panic_while_a_span_waits() -> Outcome {
    let world = World::gpu(&[0], &Options::new())?;
    let comm = &world.ranks()[0];
    let (dev_comm, function) =
        (comm.device_communicator(Requirements::new(0))?, comm.load(panic_in_a_span, EMULATED_PTX)?);
    // SAFETY: it touches no memory.
    unsafe { function.launch(&dev_comm, Grid::new(1, 96), ()) }?;
    assert_error(comm.synchronize(), &["panicked"]);
    Ok(())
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
    assert_error(Collectives::new(comm, &CollectiveOptions::new()), &["no device API support"]);

    let (on, stream) = (Collectives::new(comm, &CollectiveOptions::new().or_nccl(true))?, comm.stream().unwrap());
    let mut data = stream.clone_htod(&[3, 4])?;
    on.all_reduce_in_place(&mut data, symfuse::PreMulSum(2))?;
    assert_eq!((on.algorithm(), stream.clone_dtoh(&data)?), (Algorithm::Nccl, vec![6, 8]));
    Ok(())
}

fn a_launchers_processes_do_every_operation(target: Target) -> Outcome {
    target.world(2)?;
    let free_port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string();
    let start = |rank| {
        let variables = [("RANK", rank), ("WORLD_SIZE", "2"), ("LOCAL_RANK", rank), ("NCCL_COMM_ID", &free_port)];
        Ok::<_, Stop>(child("launched")?.envs(variables).spawn()?)
    };
    let (first, second) = (start("0")?, start("1")?);
    assert_succeeds(first).and(assert_succeeds(second))
}

/// Each process has the GPU to itself, and the rings take several turns.
fn launched() -> Outcome {
    let comm = Communicator::from_launcher(&Options::new().timeout(Duration::from_secs(30)))?;
    let mut checker = Checker::new(&comm, CollectiveOptions::new().staging_bytes(1 << 20), 150_001, u32::random)?;
    for operation in kinds().map(|kind| Operation { kind, combine: Combine::Op(ReduceOp::Sum), root: 1 }) {
        checker.check(operation, 100, false, [false; 2])?;
        checker.check(operation, 150_001, operation.kind.works_in_place(), [false; 2])?;
        checker.check(operation, 150_001, false, [true; 2])?;
    }
    Ok(comm.host_barrier()?)
}

fn nccls_own_teams_are_nodes(target: Target) -> Outcome {
    target.world(2)?;
    assert_succeeds(child("teams")?.env("NCCL_LSA_TEAM_SIZE", "2").spawn()?)
}

fn in_teams_of_two() -> Outcome {
    let world = Target::Gpu.world(4)?;
    assert_eq!(world.ranks()[3].properties().lsa_size, 2);
    crate::operations::nodes::check_everything(Target::Gpu, &world)
}
