//! `symfuse bench moe`.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::{column, json_in, rows, stdout_in, symfuse};

const SIZE: usize = 4;
const WRONG: usize = 8;

/// The table and the JSON of a run that has found nothing wrong.
#[track_caller]
fn bench(flags: &str) -> (String, Value) {
    let folder = tempfile::tempdir().unwrap();
    let table = stdout_in(folder.path(), &format!("bench moe --backend cpu -J out.json {flags}"));
    let json = json_in(folder.path(), "out.json");
    assert!(table.contains(": 0 OK") && column(&table, WRONG).iter().all(|&wrong| wrong == "0"), "{flags}: {table}");
    assert!(json["complete"] == true && json["out_of_bounds"]["okay"] == true, "{flags}: {json}");
    (table, json)
}

#[test]
fn the_defaults_are_a_large_models_layer_with_few_tokens() {
    let table = stdout_in(Path::new("."), "bench moe --ranks 2");
    let shapes: Vec<_> = rows(&table).iter().map(|row| row[..SIZE].join(" ")).collect();
    assert_eq!(shapes, ["1 7168 256 8", "2 7168 256 8", "4 7168 256 8"]);
    for words in ["moe, bfloat16\n", "by-rank routing: uniform buffers: windows", "a simulation's", ": 0 OK"] {
        assert!(table.contains(words), "{words}: {table}");
    }
}

#[test]
fn every_layout_kind_of_buffer_and_routing_is_checked_with_and_without_fp8() {
    let ways = [("-R 2", "by-rank", "windows"), ("--staged", "by-rank", "plain"), ("", "by-expert", "plain")];
    let forms = [
        ("uniform", "bfloat16", "--check-races"),
        ("skewed", "half", "--fp8 -V 3"),
        ("one-expert", "float", "--fp8 --block-threads 32"),
        ("empty", "bfloat16", ""),
    ];
    for (flag, layout, buffers) in ways {
        for (routing, element, rest) in forms {
            let shape = "--ranks 3 --tokens 5 --hidden 301 --experts 7 --top-k 3";
            let (_, json) = bench(&format!("{shape} --layout {layout} --routing {routing} -d {element} {flag} {rest}"));
            let said = ["layout", "buffers", "routing", "type"].map(|key| json[key].as_str().unwrap());
            assert_eq!(said, [layout, buffers, routing, element]);
            assert_eq!(json["fp8"].is_null(), !rest.contains("--fp8"));
        }
    }
}

#[test]
fn every_combination_of_the_lists_has_a_row_even_where_a_rank_has_no_expert() {
    let (table, _) = bench("--ranks 3 --layout by-expert --tokens 2,1 --hidden 1 --experts 2,1024 --top-k 1 --top-k 2");
    assert_eq!(column(&table, 0), ["2", "1"].repeat(4));
    assert_eq!(column(&table, 2), [["2"; 4], ["1024"; 4]].concat());
    assert_eq!(column(&table, 3), ["1", "1", "2", "2"].repeat(2));
}

#[test]
fn a_row_has_the_norms_keys_and_the_bytes_that_moved() {
    // Every token picks every expert, so it goes to both ranks.
    for (flags, size) in [("", 3 * (2 + 2) * 400), ("--layout by-expert --fp8", 3 * (2 * 208 + 4 * 400))] {
        let (table, json) = bench(&format!("--ranks 2 --tokens 3 --hidden 200 --experts 4 --top-k 4 {flags}"));
        let row = &json["results"][0];
        let exact = ["tokens", "hidden", "experts", "top_k", "size", "nwrong"].map(|key| row[key].clone());
        assert_eq!((json!(exact), &json["ranks"]), (json!([3, 200, 4, 4, size, 0]), &json!(2)));
        assert_eq!(column(&table, SIZE), [size.to_string()]);

        let number = |key: &str| row[key].as_f64().unwrap();
        assert!(["time", "dispatch_time", "combine_time"].into_iter().all(|key| number(key) > 0.0), "{row}");
        for (key, bytes) in [("alg_bw", size), ("bus_bw", size / 2)] {
            assert!((number(key) * number("time") * 1e3 - f64::from(bytes)).abs() < 0.01, "{key}: {row}");
        }
    }
}

#[test]
fn a_shape_has_the_same_routes_in_every_run() {
    let sizes = ["--tokens 9", "--tokens 1,9", "--tokens 9 --routing one-expert"].map(|flags| {
        let (table, _) = bench(&format!("--ranks 4 --hidden 8 {flags}"));
        column(&table, SIZE).last().unwrap().parse::<u32>().unwrap()
    });
    assert!(sizes[0] == sizes[1] && sizes[1] > sizes[2] && sizes[2] == 9 * 2 * 16, "{sizes:?}");
}

#[test]
fn bad_flags_are_named_and_nothing_is_written() {
    let folder = tempfile::tempdir().unwrap();
    for (flags, words) in [
        ("--tokens 0", "'--tokens <N,..>': write a number from 1"),
        ("--tokens 2K", "in digits"),
        ("--tokens 1,,2", "--tokens"),
        ("--hidden 0", "--hidden"),
        ("--experts 1025", "'--experts <N,..>': write a number from 1 to 1024"),
        ("--top-k 17", "'--top-k <N,..>': write a number from 1 to 16"),
        ("--experts 256,4", "--top-k is 8 and --experts is 4"),
        ("--tokens 1,2,1", "--tokens has 1 twice"),
        ("--hidden 8 --hidden 8", "--hidden has 8 twice"),
        ("--tokens 4000000000", "lower --tokens"),
        ("--tokens 4000000000 --hidden 1 --ranks 128", "lower --tokens"),
        ("--hidden 4000000000 --ranks 128", "lower --tokens, --hidden"),
        ("--ranks 0", "--ranks"),
        ("-d double", "half, bfloat16, float"),
        ("--layout expert", "by-rank, by-expert"),
        ("--routing zipf", "uniform, skewed"),
        ("-V 0", "--blocks"),
        ("--hidden 300000000", "--hidden"),
        ("--block-threads 48", "a multiple of 32"),
        ("--block-threads 1024", "from 1 to 512"),
        ("--vs nccl", "--vs"),
        ("--backend gpu", "no GPU"),
        ("-J missing/out.json", "-J: there is no folder missing"),
    ] {
        let output = symfuse(folder.path(), &format!("bench moe -J out.json {flags}"));
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && message.contains(words) && output.stdout.is_empty(), "{flags}: {message}");
    }
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}
