//! Results reach their files, however the run ends and whatever becomes of its standard streams.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Stdio;

use libc::{SIGHUP, SIGINT, SIGTERM};

use crate::running::Running;
use crate::{command, json_in, rows, stdout_in, symfuse};

const SHORT: &str = "bench all-reduce --ranks 2 -b 8 -e 32 -f 2 -n 1";
const SHORT_NORM: &str = "bench all-reduce-rmsnorm --tokens 1,2,3 --hidden 8";
const SHORT_MOE: &str = "bench moe --tokens 1,2,3 --hidden 8";
/// Its rows are quick, and far too many to wait for.
const LONG: &str = "bench all-reduce --ranks 2 -b 8 -e 4M -i 4 -n 1 --block-threads 32";

fn closed_pipe() -> Stdio {
    io::pipe().unwrap().1.into()
}

fn full_disk() -> Stdio {
    File::options().write(true).open("/dev/full").unwrap().into()
}

fn saved_rows(folder: &Path, file: &str) -> usize {
    json_in(folder, file)["results"].as_array().unwrap().len()
}

#[test]
fn a_signal_keeps_the_rows_so_far_and_the_run_says_it_is_incomplete() {
    let long_norm = format!("bench all-reduce-rmsnorm --hidden 8 --tokens {}", ["1"; 20_000].join(","));
    let (plotted, endless) = (format!("{LONG} --plot out.svg"), format!("{SHORT} -N 0"));
    for (arguments, signal, name) in
        [(&plotted, SIGINT, "SIGINT"), (&long_norm, SIGTERM, "SIGTERM"), (&endless, SIGHUP, "SIGHUP")]
    {
        let folder = tempfile::tempdir().unwrap();
        let table = Running::start(command(folder.path(), &format!("{arguments} -J out.json")), None).interrupt(signal);
        let json = json_in(folder.path(), "out.json");
        assert_eq!(saved_rows(folder.path(), "out.json"), rows(&table).len());
        assert!(table.contains(&format!("incomplete: interrupted by {name}")) && !table.contains("OK"), "{table}");
        assert!(json["complete"] == false && json["out_of_bounds"]["okay"] == false, "{json}");
        if *arguments == plotted {
            assert!(fs::read_to_string(folder.path().join("out.svg")).unwrap().contains("(incomplete)"));
        }
    }
}

#[test]
fn a_signal_that_was_ignored_stays_so() {
    let mut run = Running::start(command(Path::new("."), LONG), Some(SIGHUP));
    run.await_rows(1);
    run.send(SIGHUP);
    run.await_rows(20);
    assert!(run.interrupt(SIGTERM).contains("interrupted by SIGTERM"));
}

#[test]
fn a_signal_ends_a_run_whose_reader_has_stalled() {
    let folder = tempfile::tempdir().unwrap();
    let mut run = Running::start(command(folder.path(), &format!("{SHORT} -N 0 -J out.json")), None);
    run.stall();
    run.send(SIGTERM);
    run.await_death_by(SIGTERM);
    assert!(saved_rows(folder.path(), "out.json") > 10);
}

#[test]
fn an_error_after_some_rows_keeps_them() {
    let folder = tempfile::tempdir().unwrap();
    // An endless run does not go on without standard output.
    let mut run = command(folder.path(), &format!("{SHORT} -N 0 -J out.json"));
    let output = run.stdout(full_disk()).output().unwrap();
    let json = json_in(folder.path(), "out.json");
    assert!(!output.status.success() && json["complete"] == false && json["results"][0]["size"] == 8, "{json}");
}

#[test]
fn a_run_that_began_first_and_ends_last_replaces_no_file() {
    let folder = tempfile::tempdir().unwrap();
    let files = "-J out.json --plot out.svg";
    let mut first = Running::start(command(folder.path(), &format!("{LONG} {files}")), None);
    first.await_rows(1);
    stdout_in(folder.path(), &format!("{SHORT} {files}"));
    let table = first.interrupt(SIGTERM);
    assert!(table.contains("written to out.json.1") && table.contains("written to out.1.svg"), "{table}");
    assert_eq!(["out.json", "out.json.1"].map(|file| json_in(folder.path(), file)["complete"] == true), [true, false]);
    assert!(!fs::read_to_string(folder.path().join("out.svg")).unwrap().contains("incomplete"));
}

#[test]
fn one_file_under_two_names_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    symlink(".", folder.path().join("here")).unwrap();
    let output = symfuse(folder.path(), &format!("{SHORT} -J x.svg --plot here/x.svg"));
    assert!(String::from_utf8_lossy(&output.stderr).contains("name the same file"), "{output:?}");
}

#[test]
fn without_standard_output_the_files_are_still_whole() {
    for arguments in [SHORT, SHORT_NORM, SHORT_MOE] {
        let folder = tempfile::tempdir().unwrap();
        let run =
            |file, stdout| command(folder.path(), &format!("{arguments} -J {file}")).stdout(stdout).output().unwrap();
        let (unread, full) = (run("unread.json", closed_pipe()), run("full.json", full_disk()));
        assert!(unread.status.success() && unread.stderr.is_empty(), "{unread:?}");
        assert_eq!(full.status.code(), Some(1));
        assert!(String::from_utf8_lossy(&full.stderr).contains("cannot write to standard output"), "{full:?}");
        assert_eq!(["unread.json", "full.json"].map(|file| saved_rows(folder.path(), file)), [3, 3]);
    }
}

#[test]
fn with_no_reader_and_no_file_a_run_stops_quietly() {
    let output = command(Path::new("."), LONG).stdout(closed_pipe()).output().unwrap();
    assert!(output.status.code() == Some(1) && output.stderr.is_empty(), "{output:?}");
}

#[test]
fn a_file_that_cannot_be_written_does_not_cost_the_other() {
    let folder = tempfile::tempdir().unwrap();
    let output = symfuse(folder.path(), &format!("{SHORT} -J /dev/full --plot out.svg"));
    assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains("-J: cannot write /dev/full"));
    assert!(fs::read_to_string(folder.path().join("out.svg")).unwrap().contains("<circle"));
}

#[test]
fn unwritable_streams_never_panic() {
    for (arguments, code) in [("bench all-reduce -b 2 -e 1", 1), ("bench all-reduce -n 0", 2), (SHORT, 1), ("info", 1)]
    {
        for stderr in [full_disk, closed_pipe] {
            let status = command(Path::new("."), arguments).stdout(full_disk()).stderr(stderr()).status().unwrap();
            assert_eq!(status.code(), Some(code), "{arguments}");
        }
    }
}

#[cfg(feature = "cli-ptx")]
#[test]
fn ptx_writes_every_file_though_nobody_reads_their_names() {
    let folder = tempfile::tempdir().unwrap();
    let names = stdout_in(folder.path(), "ptx --arch sm_80 --out read");
    assert!(command(folder.path(), "ptx --arch sm_80 --out unread").stdout(closed_pipe()).status().unwrap().success());
    assert_eq!(fs::read_dir(folder.path().join("unread")).unwrap().count(), names.lines().count());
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
    let json = json_in(folder.path(), "out.json");
    let result = &json["results"][1];
    assert_eq!([&result["size"], &result["count"]], [4096, 2048]);
    assert_eq!([&result["type"], &result["redop"], &result["algorithm"]], ["bfloat16", "sum", "dense-one-shot"]);
    for placement in [&result["out_of_place"], &result["in_place"]] {
        let [time, algorithm, bus] = ["time", "alg_bw", "bus_bw"].map(|key| placement[key].as_f64().unwrap());
        assert!((algorithm * time / 4.096 - 1.0).abs() < 1e-9 && (bus / algorithm - 1.5).abs() < 1e-9, "{placement}");
        assert!(placement["nwrong"] == 0 && placement.get("nccl_time").is_none());
    }

    assert!(stdout_in(folder.path(), command).contains("out.json.1"));
    assert_eq!(fs::read_to_string(folder.path().join("out.json")).unwrap(), text);
}
