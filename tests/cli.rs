//! The `symfuse` command, as a user runs it. Any GPU is hidden from it.

use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use serde_json::Value;

fn symfuse(folder: &Path, arguments: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_symfuse"));
    command.args(arguments.split(' ')).current_dir(folder).env("CUDA_VISIBLE_DEVICES", "").env("A_SECRET", "hunter2");
    command.output().unwrap()
}

#[track_caller]
fn stdout_in(folder: &Path, arguments: &str) -> String {
    let output = symfuse(folder, arguments);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn bench(flags: &str) -> String {
    stdout_in(Path::new("."), &format!("bench all-reduce --block-threads 32 -n 2 {flags}"))
}

fn rows(table: &str) -> Vec<Vec<&str>> {
    table.lines().filter(|line| !line.starts_with('#')).map(|line| line.split_whitespace().collect()).collect()
}

fn column(table: &str, index: usize) -> Vec<&str> {
    rows(table).into_iter().map(|row| row[index]).collect()
}

#[test]
fn without_a_gpu_the_sweep_is_simulated_and_says_so() {
    let table = bench("--ranks 3 -b 8 -e 2k -f 16");
    assert!(
        table.contains("the times are a simulation's") && table.contains("# Out of bounds values : 0 OK"),
        "{table}"
    );
    assert!(table.contains("size         count      type   redop    root     time   algbw   busbw  #wrong"), "{table}");
    assert_eq!(column(&table, 0), ["8", "128", "2048"]);
    for row in rows(&table) {
        assert_eq!((row.len(), &row[2..5], row[8], row[12]), (16, &["float", "sum", "-1"][..], "0", "0"));
    }
}

#[test]
fn sizes_step_and_round_down_to_elements() {
    let table = bench("-b 0 -e 0.25K -i 101 -d double -c 0");
    assert_eq!((column(&table, 0), column(&table, 1)), (vec!["0", "96", "200"], vec!["0", "12", "25"]));
    assert_eq!(column(&table, 8), ["N/A"; 3]);
}

#[test]
fn every_type_and_operator_runs_unaligned_in_a_graph() {
    let table = bench("--ranks 3 -b 1000 -e 1000 -d all -o all -u 1 -G 2 -V 3 -T 60 -w 0");
    assert_eq!((column(&table, 8), column(&table, 12)), (vec!["0"; 14 * 6], vec!["0"; 14 * 6]));
}

#[test]
fn every_operation_is_timed_and_checked() {
    for (operation, count, op, root, in_place) in [
        ("broadcast", "1500", "none", "2", "0"),
        ("reduce", "1500", "sum", "2", "0"),
        ("all-gather", "496", "none", "-1", "0"),
        ("reduce-scatter", "496", "sum", "-1", "0"),
        ("all-to-all", "496", "none", "-1", "N/A"),
        ("gather", "496", "none", "2", "0"),
        ("scatter", "496", "none", "2", "0"),
        ("send-recv", "1500", "none", "-1", "N/A"),
    ] {
        let routes = match operation {
            "send-recv" => ["-u 1", "--staged -G 1"],
            _ => ["--block-threads 32 -u 1", "--block-threads 32 --algo pull --staged -G 1"],
        };
        for flags in routes {
            let table = stdout_in(
                Path::new("."),
                &format!("bench {operation} --ranks 3 -r 2 -b 3000 -e 3000 -d int16 -n 1 {flags}"),
            );
            assert_eq!(
                [1, 3, 4, 8, 12].map(|index| column(&table, index)[0]),
                [count, op, root, "0", in_place],
                "{table}"
            );
        }
    }
}

#[test]
fn across_nodes_the_rows_say_what_nccl_does() {
    for (operation, algorithm) in [("reduce-scatter", "pull"), ("gather", "nccl")] {
        let flags = "--ranks 4 --ranks-per-node 2 -b 4k -e 4k -n 1 --block-threads 32";
        let table = stdout_in(Path::new("."), &format!("bench {operation} {flags}"));
        assert_eq!([8, 12, 13].map(|index| column(&table, index)[0]), ["0", "0", algorithm], "{table}");
    }
}

#[test]
fn across_nodes_every_type_and_operator_is_checked_or_says_that_it_is_not() {
    for (ranks, unchecked) in [("--ranks 8 --ranks-per-node 4", 0), ("--ranks 6 --ranks-per-node 3", 3)] {
        let table = bench(&format!("{ranks} -b 600 -e 600 -d all -o all"));
        let count = |entry: &str| column(&table, 8).into_iter().filter(|&wrong| wrong == entry).count();
        assert_eq!([count("0"), count("N/A")], [12 * 6 - unchecked, unchecked], "{table}");
    }
}

#[test]
fn under_a_launcher_what_is_missing_or_too_much_is_named() {
    for (flags, words) in [(&[][..], "NCCL_COMM_ID=HOST:PORT"), (&["--ranks", "4"], "leave out --ranks")] {
        let mut command = Command::new(env!("CARGO_BIN_EXE_symfuse"));
        command.args(["bench", "all-reduce"]).args(flags).env_remove("NCCL_COMM_ID");
        let output = command.envs([("RANK", "1"), ("WORLD_SIZE", "2"), ("LOCAL_RANK", "1")]).output().unwrap();
        assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains(words), "{output:?}");
    }
}

#[test]
fn multimem_runs_on_the_emulated_switch() {
    let table = bench("--ranks 4 -b 3002 -e 3002 -d all -u 1 --algo multimem");
    assert!(table.contains("algorithm multimem") && table.contains("# Skipped int8 sum"), "{table}");
    assert_eq!(column(&table, 8), ["0"; 10]);
}

#[test]
fn each_row_names_what_ran_and_the_flag_overrides_it() {
    let by_size = bench("--ranks 8 -b 1K -e 1M -f 32 -w 0");
    assert_eq!(column(&by_size, 13), ["one-shot", "two-shot", "pull"]);
    for algorithm in ["one-shot", "two-shot", "pull"] {
        let table = bench(&format!("--ranks 2 -b 4K -e 4K -V 3 --algo {algorithm}"));
        assert_eq!(rows(&table)[0][12..], ["0", algorithm, "3", "32"]);
    }
}

#[test]
fn the_plot_has_a_line_for_each_operator_and_a_pipe_gets_no_progress_bar() {
    let folder = tempfile::tempdir().unwrap();
    let output = symfuse(folder.path(), "bench all-reduce --ranks 2 -b 0 -e 4K -i 1K -o all -n 1 --plot out.svg");
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    let picture = fs::read_to_string(folder.path().join("out.svg")).unwrap();
    for words in ["symfuse, float sum", "symfuse, float min", "simulated on the CPU", "2 KiB"] {
        assert!(picture.contains(words), "no `{words}` in {picture}");
    }
    // Six lines of four points: an empty message has no place on a logarithmic axis.
    assert_eq!(picture.matches("<circle").count(), 24);
}

#[test]
fn json_has_nccl_tests_shape_and_never_overwrites() {
    let folder = tempfile::tempdir().unwrap();
    let command = "bench all-reduce --ranks 4 -b 1K -e 4K -f 4 -d bfloat16 --block-threads 32 -J out.json";
    stdout_in(folder.path(), command);
    let text = fs::read_to_string(folder.path().join("out.json")).unwrap();
    assert!(!text.contains("hunter2"));
    let json: Value = serde_json::from_str(&text).unwrap();
    let result = &json["results"][1];
    assert_eq!([&result["size"], &result["count"]], [4096, 2048]);
    assert_eq!([&result["type"], &result["redop"], &result["algorithm"]], ["bfloat16", "sum", "one-shot"]);
    for placement in [&result["out_of_place"], &result["in_place"]] {
        let [time, algorithm, bus] = ["time", "alg_bw", "bus_bw"].map(|key| placement[key].as_f64().unwrap());
        assert!((algorithm * time / 4.096 - 1.0).abs() < 1e-9 && (bus / algorithm - 1.5).abs() < 1e-9, "{placement}");
        assert!(placement["nwrong"] == 0 && placement.get("nccl_time").is_none());
    }

    assert!(stdout_in(folder.path(), command).contains("out.json.1"));
    assert_eq!(fs::read_to_string(folder.path().join("out.json")).unwrap(), text);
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

#[test]
fn info_says_why_nccl_cannot_be_used() {
    let folder = tempfile::tempdir().unwrap();
    let missing = stdout_in(folder.path(), "info --nccl ./libnccl.so.2");
    assert!(
        missing.contains("cannot load NCCL: ./libnccl.so.2") && missing.contains("unavailable: no GPU"),
        "{missing}"
    );

    let source = r#"#[no_mangle] pub unsafe extern "C" fn ncclGetVersion(code: *mut i32) -> u32 { *code = 22705; 0 }"#;
    fs::write(folder.path().join("old.rs"), source).unwrap();
    let mut rustc = Command::new("rustc");
    rustc
        .arg("--crate-type=cdylib")
        .arg(folder.path().join("old.rs"))
        .arg("-o")
        .arg(folder.path().join("libnccl.so.2"));
    assert!(rustc.status().unwrap().success());
    let old = stdout_in(folder.path(), "info --nccl ./libnccl.so.2");
    assert!(old.contains("needs NCCL 2.28.9 or later, and 2.27.5 is loaded"), "{old}");
}

#[test]
fn the_fused_norm_is_timed_and_checked() {
    let folder = tempfile::tempdir().unwrap();
    let command = "bench all-reduce-rmsnorm --backend cpu --ranks 3 --tokens 1,5 --hidden 300 -d half --fp8 per-token";
    let table = stdout_in(folder.path(), &format!("{command} -J out.json"));
    assert_eq!([0, 1, 3].map(|index| column(&table, index)), [["1", "5"], ["300", "300"], ["0", "0"]]);
    assert!(table.contains("Over unfused: geometric mean"));
    assert!(fs::read_to_string(folder.path().join("out.json")).unwrap().contains(r#""tokens": 5"#));
    for (flags, words) in [
        ("--tokens 4000000000", "lower --tokens"),
        ("--algo multimem", "--algo"),
        ("--hidden 32769", "--hidden"),
        ("--tokens 0", "--tokens"),
        ("--vs nccl", "needs a GPU"),
    ] {
        let output = symfuse(folder.path(), &format!("bench all-reduce-rmsnorm --backend cpu {flags}"));
        assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains(words), "{flags}");
    }
}
