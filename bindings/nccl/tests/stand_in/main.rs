//! The built library between a C program and stand-ins for NCCL and the driver, which print what reaches them.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::{env, fs};

const TAKEN: &str = "symfuse_push_sum_f32 on 100";
const PASSED_ON: &str = "ncclAllReduce on 100";
const REPRODUCIBLE: (&str, &str) = ("SYMFUSE_REPRODUCIBLE", "1");
const DEBUG: (&str, &str) = ("SYMFUSE_DEBUG", "1");

fn library() -> PathBuf {
    env::current_exe().unwrap().with_file_name("libsymfuse_nccl.so")
}

/// `linked` has the stand-in for NCCL, and `by_path` has only the library in its place.
static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("stand_in");
    fs::create_dir_all(folder.join("nccl")).unwrap();
    let library = library().display().to_string();
    for (source, arguments) in [
        ("driver.c", &["-shared", "-o", "libcuda.so"][..]),
        ("nccl.c", &["-shared", "-Wl,-soname,libnccl.so.2", "-o", "nccl/libnccl.so.2", "-lcuda"]),
        ("program.c", &["-DpncclAllReduce=ncclAllReduce", "-o", "linked", "nccl/libnccl.so.2", "-lcuda"]),
        ("program.c", &["-o", "by_path", &library, "-lcuda"]),
    ] {
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stand_in").join(source);
        let mut cc = Command::new("cc");
        cc.args(["-fPIC", "-pthread", "-Wall", "-Werror", "-L."]).arg(source).args(arguments);
        assert!(cc.current_dir(&folder).status().unwrap().success(), "{cc:?}");
    }
    folder
});

struct Run {
    calls: Vec<String>,
    stderr: String,
}

fn command(program: &str, case: &str, variables: &[(&str, &str)]) -> Command {
    let mut command = Command::new(BUILT.join(program));
    let folders = env::join_paths([&*BUILT, &BUILT.join("nccl"), library().parent().unwrap()]).unwrap();
    command.arg(case).env_clear().env("LD_LIBRARY_PATH", folders).envs(variables.iter().copied());
    command.envs((program == "linked").then(|| ("LD_PRELOAD", library())));
    command
}

fn run(program: &str, case: &str, variables: &[(&str, &str)]) -> Run {
    let output = command(program, case, variables).output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success(), "{}: {stdout}{stderr}", output.status);
    eprint!("{stderr}");
    Run { calls: stdout.lines().map(str::to_owned).collect(), stderr }
}

fn preloaded(case: &str, variables: &[(&str, &str)]) -> Run {
    run("linked", case, variables)
}

#[test]
fn it_takes_each_collective_preloaded_or_by_path_and_loads_nothing_late() {
    let kernels = [
        "dense_sum_bf16 on 100",
        "push_copy_u8 on 100",
        "push_sum_f32 on 100",
        "ring_copy_u8 on 0",
        "ring_sum_f32 on 2",
    ];
    let expected = kernels.into_iter().chain(["push_copy_u8 on 100"; 3]).map(|launch| format!("symfuse_{launch}"));
    for program in ["linked", "by_path"] {
        let Run { calls, stderr } = run(program, "collectives", &[]);
        assert_eq!((calls, &*stderr), (expected.clone().collect(), ""));
    }
}

#[test]
fn the_other_calls_are_passed_on_and_counted_with_their_reasons() {
    let Run { calls, stderr } = preloaded("choices", &[DEBUG]);
    let passed = [101, 102, 103, 104].map(|stream| format!("ncclAllReduce on {stream}"));
    assert_eq!(
        calls,
        [&[TAKEN.to_owned()], &passed[..], &["a config on 105".into(), "ncclAllReduce on 106".into()]].concat()
    );
    assert_eq!(
        stderr,
        "symfuse: ncclAllReduce on 2 ranks: 1 call to NCCL: NCCL is expected to be quicker at this size\n\
         symfuse: ncclAllReduce on 2 ranks: 2 calls to NCCL: it is a pre-multiplied sum\n\
         symfuse: ncclAllReduce on 2 ranks: 1 call to NCCL: it is empty\n\
         symfuse: ncclAllReduce on 2 ranks: 1 call to NCCL: it is no sum or average of float32, float16 or bfloat16\n\
         symfuse: ncclAllReduce on 2 ranks: 1 call to symfuse\n\
         symfuse: ncclAllReduceConfig on 2 ranks: 1 call to NCCL: it has an ncclCollConfig_t\n"
    );
}

#[test]
fn reproducible_takes_every_reduction_or_refuses_it_by_name() {
    let Run { mut calls, stderr } = preloaded("choices", &[("SYMFUSE_REPRODUCIBLE", " True ")]);
    calls.retain(|call| !call.contains("load") && !call.contains("parts_scale"));
    let taken = [TAKEN, "symfuse_ring_sum_f32 on 101", "symfuse_push_max_i32 on 102", "symfuse_push_sum_f32 on 103"];
    assert_eq!(calls, [&taken[..], &["status 5", "status 5", "ncclAllReduce on 106"]].concat());
    assert!(stderr.contains("this ncclAllReduce would go to NCCL, as its scalar is in device memory"));
    assert!(stderr.contains("this ncclAllReduceConfig would go to NCCL"));

    assert_eq!(preloaded("one_call", &[REPRODUCIBLE, ("PEERS", "0")]).calls, ["status 5"]);
    let nodes = preloaded("one_call", &[REPRODUCIBLE, ("NODE", "1")]);
    assert!(nodes.calls == [PASSED_ON] && nodes.stderr.contains("does not cover"));
}

#[test]
fn a_tuning_files_times_decide() {
    let file = BUILT.join("tuning.json");
    let row = |up_to: u64, us| {
        format!(r#"{{"collective": "all-reduce", "buffers": "plain", "up_to": {up_to}, "us": {us}, "nccl_us": 5}}"#)
    };
    let rows = [row(64, 6), row(1 << 30, 4)].join(",");
    let table = format!(r#"{{"gpu": "Stand-in", "ranks": 2, "ranks_per_gpu": 1, "rows": [{rows}]}}"#);
    fs::write(&file, format!(r#"{{"version": 1, "tables": [{table}]}}"#)).unwrap();
    let calls = preloaded("choices", &[("SYMFUSE_TUNING", file.to_str().unwrap())]).calls;
    assert_eq!(calls[..2], [PASSED_ON, "symfuse_ring_sum_f32 on 101"]);
}

#[test]
fn it_keeps_to_nccls_most_blocks() {
    let blocks = |most| preloaded("large_call", &[("GRIDS", "1"), ("NCCL_MAX_CTAS", most)]).calls.remove(0);
    assert_eq!(["", "4"].map(blocks), ["32 blocks", "4 blocks"]);
}

#[test]
fn a_communicator_that_it_cannot_serve_is_left_to_nccl() {
    for (variable, words, is_told) in [
        (("NODE", "1"), "several nodes", false),
        (("PEERS", "0"), "no peer access", false),
        (("NCCL", "22705"), "2.27.5 is loaded", true),
        (("FREE", "1000"), "cannot allocate", true),
        (("SYMFUSE_TUNING", "no such file"), "`no such file` of SYMFUSE_TUNING", true),
        (("NO_STREAM", "1"), "CUDA", true),
    ] {
        let Run { calls, stderr } = preloaded("one_call", &[variable, DEBUG]);
        // No twin is left over.
        let twins = if ["NODE", "PEERS", "NCCL"].contains(&variable.0) { 0 } else { 2 };
        assert!(calls.len() == twins + 1 && calls[twins] == PASSED_ON, "{variable:?}: {calls:?}");
        assert!(stderr.lines().last().unwrap().contains(words) && stderr.contains("is left to NCCL") == is_told);
    }
}

#[test]
fn a_failure_that_the_peers_cannot_know_of_fails_the_creation() {
    for (variable, status, words) in
        [("NO_TWIN", "status 5", "ncclCommSplit failed"), ("NO_STREAM", "status 1", "CUDA")]
    {
        let Run { mut calls, stderr } = preloaded("lone_rank", &[(variable, "1")]);
        calls.retain(|call| call != "abort a twin");
        assert_eq!(calls, [status; 3]);
        assert!(stderr.starts_with(&format!("symfuse: creating a communicator: {words}")), "{stderr}");
    }
}

#[test]
fn a_twin_that_shares_the_programs_abort_flag_is_never_aborted() {
    let endings = |variables: &[(&str, &str)]| {
        let calls = preloaded("shared_splits", variables).calls;
        Vec::from_iter(calls.iter().filter_map(|call| call.strip_suffix(" a twin")).map(str::to_owned))
    };
    assert_eq!(endings(&[]), ["abort"; 2]);
    assert_eq!(endings(&[("SPLIT_SHARE", "1")]), ["destroy"; 2]);
    assert_eq!(endings(&[("NCCL_COMM_SPLIT_SHARE_RESOURCES", "1")]), ["destroy"; 2]);
    assert_eq!(endings(&[("SPLIT_SHARE", "1"), ("NO_STREAM", "1")]), ["destroy"; 4]);
}

#[test]
fn a_variable_that_cannot_be_read_is_refused() {
    for (name, mend) in [("SYMFUSE_REPRODUCIBLE", "set it to 1 or 0"), ("SYMFUSE_TIMEOUT", "give seconds")] {
        let Run { calls, stderr } = preloaded("creation", &[(name, "maybe")]);
        assert!(calls == ["status 4"] && stderr.contains(&format!("{name} is `maybe`; {mend}")));
    }
}

#[test]
fn windows_are_used_where_nccl_would_use_them() {
    let kernels = [
        "pull_sum_f32 on 100",
        "ring_sum_f32 on 101",
        "ring_sum_f32 on 102",
        "ring_average_f32 on 103",
        "ring_sum_f32 on 104",
    ];
    assert_eq!(preloaded("windows", &[]).calls, kernels.map(|launch| format!("symfuse_{launch}")));
}

#[test]
fn a_groups_ranks_take_turns_and_each_stream_keeps_its_order() {
    let kernels = ["push_sum_f32", "push_copy_u8", "push_sum_bf16"].into_iter();
    let ours = kernels.flat_map(|kernel| [100, 200].map(|stream| format!("symfuse_{kernel} on {stream}")));
    let expected =
        ["the end".to_owned()].into_iter().chain(ours).chain(["ncclSend on 100".into(), "ncclRecv on 200".into()]);
    assert_eq!(preloaded("groups", &[]).calls, Vec::from_iter(expected));
}

#[test]
fn a_group_joins_a_communicators_streams() {
    let joined = ["100 waits for 101", "101 waits for 100"];
    let calls = preloaded("streams", &[("WAITS", "1")]).calls;
    assert_eq!(calls, [&joined[..], &["symfuse_push_sum_f32 on 101", "ncclSend on 100"], &joined].concat());
}

#[test]
fn a_group_that_fails_or_is_simulated_runs_nothing() {
    assert_eq!(preloaded("idle_groups", &[]).calls, ["status 4", "status 4", "an estimate"]);
}

#[test]
fn a_non_blocking_communicator_is_set_up_in_the_background_and_can_be_aborted_there() {
    assert_eq!(preloaded("non_blocking", &[]).calls, ["status 7", "status 7", TAKEN, "symfuse_push_sum_f32 on 200"]);
    assert_eq!(
        preloaded("missing_peer", &[("NEVER_READY", "1")]).calls,
        ["status 7", "status 7", "abort the program's"]
    );
}

#[test]
fn an_abort_ends_a_set_up_whose_peer_has_died() {
    let mut program = command("linked", "dead_peer", &[("PEER_IS_DEAD", "1")]);
    let mut program = program.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut calls = BufReader::new(program.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(calls.any(|call| call == "a twin's kernel waits"));
    program.stdin.as_ref().unwrap().write_all(b"\n").unwrap();
    assert!(calls.any(|call| call == "abort the program's") && calls.any(|call| call.ends_with(" a twin")));
    assert!(program.wait().unwrap().success());
}

#[test]
fn a_non_blocking_finalize_lasts_until_our_kernels_have_ended() {
    assert_eq!(preloaded("finalize", &[]).calls, ["status 7"; 3]);
}

#[test]
fn processes_choose_alike() {
    assert_eq!(preloaded("processes", &[]).calls, [TAKEN, "destroy the program's", "destroy a twin"]);
    let Run { calls, stderr } = preloaded("processes", &[("DISAGREE", "1")]);
    assert_eq!(calls, ["destroy a twin", PASSED_ON, "destroy the program's"]);
    assert!(stderr.contains("SYMFUSE_REPRODUCIBLE is 0 on rank 0 and 1 on rank 1"));
}

#[test]
fn our_failure_is_told_as_nccls_and_does_not_stop_its_calls() {
    let mut calls = preloaded("failure", &[]).calls;
    let told = calls.remove(3);
    assert!(told.starts_with("symfuse: CUDA") && told.contains("the stream is broken"), "{told}");
    // The next call is refused, and a launch in its place tells the peers.
    assert_eq!(
        calls,
        ["NCCL's last error", "status 1", "status 1", "symfuse_control on 100", "status 1", "ncclSend on 100"]
    );
}

#[test]
fn an_abort_stops_our_kernels_first_and_frees_their_memory_last() {
    let aborts = ["abort the program's, whose kernels are stopped", "abort a twin"];
    assert_eq!(preloaded("aborts", &[]).calls, aborts.map(|call| [call; 2]).concat());
    assert_eq!(preloaded("shrink", &[]).calls, [TAKEN, "ncclAllReduce on 101"]);
}

#[test]
fn the_other_functions_are_forwarded() {
    assert_eq!(run("by_path", "forwarded", &[]).calls, ["23207, 1 of 2, 6, NCCL's words"]);
}

#[test]
fn by_path_it_finds_nccl_or_says_how() {
    let without_nccl = env::join_paths([&*BUILT, library().parent().unwrap()]).unwrap().into_string().unwrap();
    let [real, own] = [BUILT.join("nccl/libnccl.so.2"), library()].map(|path| path.display().to_string());
    assert_eq!(
        run("by_path", "one_call", &[("LD_LIBRARY_PATH", &without_nccl), ("SYMFUSE_NCCL", &real)]).calls,
        [TAKEN]
    );
    assert_eq!(run("by_path", "one_call", &[("SYMFUSE_NCCL", &own)]).calls, [TAKEN]);
    let Run { calls, stderr } = run("by_path", "version", &[("SYMFUSE_NCCL", "/no/libnccl.so.2")]);
    assert!(calls == ["status 2"] && stderr.contains("cannot load NCCL from `/no/libnccl.so.2`"));
}

#[test]
fn it_loads_and_says_nothing_until_it_is_called() {
    let mut cat = Command::new("cat");
    cat.arg("/proc/self/maps").env("LD_PRELOAD", library()).env("LD_LIBRARY_PATH", BUILT.join("nccl"));
    let output = cat.envs([DEBUG, ("SYMFUSE_REPRODUCIBLE", "maybe")]).output().unwrap();
    let maps = String::from_utf8(output.stdout).unwrap();
    assert!(maps.contains("libsymfuse_nccl.so") && !maps.contains("libnccl") && !maps.contains("libcuda"));
    assert_eq!(output.stderr, b"");
}
