//! Flags: those of nccl-tests, and bad ones.

use std::fs;
use std::path::Path;

use crate::{bench, column, command, json_in, rows, stdout_in, symfuse};

#[test]
fn a_line_for_nccl_tests_runs_with_short_or_long_names() {
    for line in [
        "-t 1 -g 2 -b 8 -e 128 -i 1M -f 4 -n 2 -m 1 -w 1 -N 1 -p 0 -c 1 -o sum -d float -r 0 -z 0 -y 0 -T 0 -G 0 -C 0 \
         -S 0 -a 1 -R 0 -x 0 -D 0 -V 2 -M 0 -u 0 -I 0 -K 0 -U 0",
        "--nthreads 2 --ngpus 1 --minbytes 8 --maxbytes=128 --stepfactor 4 --iters 2 --agg_iters 2 --warmup 1 \
         --run_cycles 1 --parallel_init 0 --root all --blocking 1 --stream_null 0 --timeout 60 --report_cputime 0 \
         --report_timestamps 0 --average 0 --local_register 2 --cta_policy 0 --device_implementation 0 --memory 0 \
         --per_iter_timing 0 --per_iter_skip 0 --tuning 0",
        "-g2 -b8 -e128 -f4 -n2 -z 2 -a 2",
        "-g2 -b8 -e128 -f4 -n2 -z 3 -G 2",
    ] {
        let table = stdout_in(Path::new("."), &format!("bench all_reduce {line}"));
        assert_eq!(column(&table, 0), ["8", "32", "128"]);
        assert!(table.contains("nRanks 2") && table.contains(": 0 OK"), "{table}");
    }
}

#[test]
fn a_variable_of_nccl_tests_is_not_passed_over() {
    for (name, neutral, other) in [("NCCL_TESTS_SPLIT", "AND 0x0", "AND 0x7"), ("NCCL_TESTS_MIN_BW", "0", "100")] {
        let run = |value| command(Path::new("."), "bench all-reduce -b 8 -e 8").env(name, value).output().unwrap();
        assert!(run(neutral).status.success());
        assert!(String::from_utf8_lossy(&run(other).stderr).contains(&format!("{name} is `{other}`")));
    }
}

#[test]
fn a_repeated_flag_takes_its_last_value() {
    let table = bench("-b 1M -e 1M -d half -b 16 -e 16 -d double -n 1 -D 1 -D 0");
    assert_eq!(rows(&table)[0][..3], ["16", "2", "double"]);
    let table = stdout_in(Path::new("."), "bench all-reduce-rmsnorm --tokens 1 --hidden 8 -d bfloat16 -d half -T 0");
    assert!(table.contains("all-reduce-rmsnorm, half"), "{table}");
}

#[test]
fn buffers_are_windows_unless_the_last_flag_says_plain() {
    for (flags, buffers) in [
        ("", "windows"),
        ("-R 2", "windows"),
        ("-R 0", "plain"),
        ("-R 2 --staged", "plain"),
        ("--staged -R 2", "windows"),
    ] {
        let table = bench(&format!("--ranks 2 -b 64 -e 64 --algo pull {flags}"));
        assert!(table.contains(&format!("buffers: {buffers}")) && table.contains(": 0 OK"), "{flags}: {table}");
    }
}

#[test]
fn every_root_goes_through_the_sizes_in_each_cycle() {
    for all in ["all", "-1"] {
        let table = stdout_in(Path::new("."), &format!("bench broadcast --ranks 2 -b 8 -e 16 -f 2 -n 1 -N 2 -r {all}"));
        assert_eq!(column(&table, 0), ["8", "16"].repeat(4));
        assert_eq!(column(&table, 4), [["0"; 4], ["1"; 4]].concat());
        assert_eq!(column(&table, 8), ["0"; 8]);
    }
}

#[test]
fn cpu_time_timestamps_and_memory_are_reported_on_request() {
    let folder = tempfile::tempdir().unwrap();
    let now = || chrono::Local::now().format("%F %T").to_string();
    let before = now();
    let table = stdout_in(folder.path(), "bench all-reduce --ranks 2 -b 4K -e 4K -n 2 -C 1 -S 1 -M 1 -J out.json");
    let (row, json) = (&rows(&table)[0], json_in(folder.path(), "out.json"));
    let timestamp = row[13..15].join(" ");
    assert!((before..=now()).contains(&timestamp) && json["results"][0]["timestamp"] == timestamp, "{table}");

    let [whole, enqueueing] = ["time", "cpu_time"].map(|key| json["results"][0]["out_of_place"][key].as_f64().unwrap());
    assert!(table.contains("cputime") && enqueueing < whole, "{table}");
    assert!((row[5].parse::<f64>().unwrap() - enqueueing).abs() <= 0.5, "{table}");
    assert!(table.contains("Memory per rank      : 10.00 KiB of buffers"), "{table}");
    assert!(json["memory"]["scratch"].as_u64().unwrap() > 0);
}

#[test]
fn sizes_are_read_as_people_type_them() {
    for (typed, bytes) in [("1k", "1024"), ("1K", "1024"), ("0.5M", "524288"), ("4MiB", "4194304"), ("2kB", "2048")] {
        assert_eq!(column(&bench(&format!("-c 0 -b {typed} -e {typed}")), 0), [bytes]);
    }
}

#[test]
fn bad_flags_are_named_and_nothing_is_written() {
    let folder = tempfile::tempdir().unwrap();
    for (flags, words) in [
        ("--ranks 0", "--ranks"),
        ("-b 2M -e 1M", "-b must not be above -e"),
        ("-f 0", "--stepfactor"),
        ("-i 0", "-i is 0"),
        ("-b lots", "such as 4096, 64K"),
        ("-n 0", "--iters"),
        ("-o mean", "sum, prod, max, min, avg, mulsum"),
        ("-r 1", "-r is 1 and there are 1 ranks"),
        ("-r some", "a rank's number, or all"),
        ("-t 64 -g 64", "-t times -g is 4096"),
        ("-m 0", "--agg_iters"),
        ("-z 4", "--blocking"),
        ("-a 4", "--average"),
        ("-C 2", "write 0 or 1"),
        ("-R 1", "-R 0 for plain buffers or -R 2 for windows"),
        ("-p 1", "-p is 1 and can only be 0: one NCCL call"),
        ("-y 1", "-y is 1 and can only be 0: each rank needs a stream"),
        ("-x 2", "-x is 2 and can only be 0: that policy"),
        ("-R 2 -D 3", "--algo chooses"),
        ("-H 1", "-H is 1"),
        ("-I 1", "-I is 1"),
        ("-K 5", "-K is 5"),
        ("-U 1", "-U is 1"),
        ("-J x.svg --plot ./x.svg", "name the same file"),
        ("-g 4 --ranks 2", "lower -g"),
        ("--block-threads 2000", "--block-threads"),
        ("-e 100000G", "lower -e"),
        ("-u 4000000000 --ranks 128", "lower -e, -u or --ranks"),
        ("--ranks 129", "--ranks"),
        ("-V 100000", "--device_cta_count"),
        ("-V 4000 --ranks 16", "of --algo, -V and --block-threads"),
        ("-o none", "invalid value 'none'"),
        ("--ranks 4 --ranks-per-node 3", "--ranks-per-node is 3"),
        ("--ranks 4 --ranks-per-node 2 --algo one-shot", "--algo one-shot works within one node"),
        ("--algo multimem -o max", "--algo multimem does only"),
        ("--plot new.svg/", "is a folder"),
        ("--plot out.png", "end the name out.png in .svg"),
        ("--plot missing/out.svg", "--plot: there is no folder missing"),
        ("--plot out.json", "name the same file"),
        ("--vs nccl", "--vs nccl needs a GPU"),
        ("--backend gpu", "no GPU"),
        ("--check-races", "add --backend cpu"),
        ("--algo multimem -d int8 -b 8 -e 8", "cannot add i8"),
    ] {
        let output = symfuse(folder.path(), &format!("bench all-reduce -J out.json {flags}"));
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && message.contains(words) && output.stdout.is_empty(), "{flags}: {message}");
    }
    let output = symfuse(folder.path(), "bench all-reduce -J missing/out.json");
    assert!(String::from_utf8_lossy(&output.stderr).contains("-J: there is no folder missing"));
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}
