//! What the command makes of a launcher's environment.

use std::path::Path;

use crate::command;

/// The error, from a run that printed nothing else.
#[track_caller]
fn refusal(environment: &str, arguments: &str) -> String {
    let variables = environment.split(' ').filter_map(|pair| pair.split_once('='));
    let output = command(Path::new("."), arguments).envs(variables).output().unwrap();
    assert!(!output.status.success() && output.stdout.is_empty(), "{environment}: {output:?}");
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn under_a_launcher_what_is_missing_or_too_much_is_named() {
    for (flags, words) in [("", "NCCL_COMM_ID=HOST:PORT"), ("--ranks 4", "leave out --ranks"), ("-t 2", "-g, -t")] {
        let message = refusal("RANK=1 WORLD_SIZE=2 LOCAL_RANK=1", &format!("bench all-reduce {flags}"));
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn what_runs_in_one_process_refuses_a_launcher() {
    for subcommand in ["all-reduce-rmsnorm", "moe"] {
        let message = refusal("RANK=1 WORLD_SIZE=2 LOCAL_RANK=1", &format!("bench {subcommand}"));
        assert!(message.contains(&format!("{subcommand} runs in one process")), "{message}");
    }
}

#[test]
fn a_partial_or_contradictory_environment_never_runs_alone() {
    let mpirun = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_RANK=1";
    for (environment, words) in [
        ("RANK=1 WORLD_SIZE=2", "without LOCAL_RANK"),
        ("PMI_RANK=0 PMI_SIZE=2", "without MPI_LOCALRANKID"),
        (&format!("{mpirun} WORLD_SIZE=1"), "WORLD_SIZE is 1"),
        (&format!("{mpirun} RANK=0 WORLD_SIZE=1 LOCAL_RANK=0"), "WORLD_SIZE is 1"),
    ] {
        for arguments in ["bench all-reduce -b 8 -e 8", "bench all-reduce-rmsnorm --tokens 1 --hidden 8", "bench moe"] {
            let message = refusal(environment, arguments);
            assert!(message.contains(words), "{environment}: {message}");
        }
    }
}

#[test]
fn the_memory_guard_counts_all_ranks_inputs_in_each_process_of_the_machine() {
    let is_too_much = |sizes: &str, arguments: &str| {
        let message = refusal(&format!("RANK=0 LOCAL_RANK=0 {sizes}"), &format!("bench {arguments}"));
        assert!(message.contains("-c 0") != message.contains("NCCL_COMM_ID"), "{message}");
        message.contains("-c 0")
    };
    assert!(is_too_much("WORLD_SIZE=4000000", "all-reduce"));
    assert!(!is_too_much("WORLD_SIZE=4000000", "all-reduce -c 0"));
    // There all ranks' inputs together are one buffer's worth.
    assert!(!is_too_much("WORLD_SIZE=4000000", "all-gather"));
    assert!(is_too_much("WORLD_SIZE=4000000 LOCAL_WORLD_SIZE=4000000", "all-gather"));
}
