//! The results as Markdown tables and as plots.

mod collectives;
mod inference;
mod moe;
mod plots;
mod primitives;

pub use plots::draw;
use symfuse_harness::markdown;

use crate::cases::Layout;
use crate::results::{Results, SignalTrip};

pub fn tables(results: &Results) -> String {
    let parts = [
        Some(format!("# {}, NCCL {}, all ranks on one GPU\n", results.card, results.nccl)),
        results.has(Layout::Aligned).then(|| primitives::inlined(results)),
        results.has(Layout::Medium).then(|| primitives::linked(results)),
        (!results.collectives.is_empty()).then(|| collectives::all_reduce(results) + &collectives::all(results)),
        (!results.inference.is_empty()).then(|| inference::tables(results)),
        (!results.moe.is_empty()).then(|| moe::tables(&results.moe)),
        (!results.signals.is_empty()).then(|| signals(&results.signals)),
    ];
    parts.into_iter().flatten().collect::<String>().replace("NaN", "N/A")
}

fn signals(trips: &[SignalTrip]) -> String {
    let row = |SignalTrip { is_set, symfuse, atomic_ref }: &SignalTrip| {
        let calls = if *is_set { "`set`, `wait_for`" } else { "`add`, `take`" };
        (calls.to_owned(), Vec::from([symfuse, atomic_ref].map(|time| format!("{:.3}", time.median))))
    };
    let head = ["symfuse", "`cuda::atomic_ref`"].map(str::to_owned);
    markdown("Signals", "One way, in µs", &head, &Vec::from_iter(trips.iter().map(row)))
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    const SAMPLE: &str = include_str!("../../samples/unversioned.json");
    const WITH_INFERENCE: &str = include_str!("../../samples/inference.json");

    #[test]
    fn a_rivals_best_setting_counts_and_a_missing_one_shows() {
        let text = tables(&Results::from_json(SAMPLE).unwrap());
        for line in
            ["best: worst size | 0.500 |", "mean | 2.000 |", "primitives: worst size | N/A |", "64 KiB | 2.000 |"]
        {
            assert!(text.contains(line), "no `{line}` in {text}");
        }
    }

    #[test]
    fn plain_buffers_meet_nccls_plain_ones_and_a_send_recv_is_no_collective() {
        let text = tables(&Results::from_json(WITH_INFERENCE).unwrap());
        assert!(text.contains("both on plain buffers: worst size | 0.750 |"), "{text}");
    }

    #[test]
    fn flashinfers_best_mode_counts_at_each_point() {
        let text = tables(&Results::from_json(WITH_INFERENCE).unwrap());
        for line in [
            "| All-reduce, plain | 1.000 | 0.500 | 2 ranks, 64 × 4096 |",
            "| All-reduce, windows | 2.000 | 1.000 | 2 ranks, 1 × 4096 |",
            "| Fused norm, plain | N/A | N/A |  |",
            "| 2, 4096 | 3.00 / 1.50 / 3.00 | 8.00 / 16.0 / 2.00 |",
        ] {
            assert!(text.contains(line), "no `{line}` in {text}");
        }
    }

    #[test]
    fn a_round_trip_meets_flashinfer_where_that_fits_and_the_copy_where_it_is_long() {
        let text = tables(&Results::from_json(include_str!("../../samples/moe.json")).unwrap());
        for line in [
            "| Plain | 1.000 | 0.500 | 8 × 1 |",
            "| Windows | 2.000 | 1.000 | 8 × 1 |",
            "| 8 | 4.00 / 8.00 / 4.00 | 24.0 / 12.0 / 6.00 | N/A / 50.0 / 25.0 |",
            "| 8 × 2048 | Windows | default | 1000 | 3000 | 4000 | 75 |",
            "| 8 × 2048 | Windows | 16 | 1500 | 2000 | 4000 | 50 |",
        ] {
            assert!(text.contains(line), "no `{line}` in {text}");
        }
    }

    #[test]
    fn a_file_without_a_version_has_the_first_and_another_is_refused() {
        let mut sample: Value = SAMPLE.parse().unwrap();
        sample["version"] = 1.into();
        assert_eq!(Results::from_json(SAMPLE).unwrap().to_json().unwrap().parse::<Value>().unwrap(), sample);
        sample["version"] = 2.into();
        assert!(Results::from_json(&sample.to_string()).err().unwrap().to_string().contains("version 2"));
    }
}
