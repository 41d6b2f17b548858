//! The results as Markdown tables, each under its target.

mod all_reduce;
mod blocks;
mod collectives;
mod linked;

use std::fmt::{self, Write};

pub use blocks::{NCCL_BEST, NCCL_DEFAULT};

use crate::results::{Layout, Micros, Results};

pub fn tables(results: &Results) -> Result<String, fmt::Error> {
    let mut text = format!("# {}, NCCL {}, all ranks on one GPU\n", results.card, results.nccl);
    if results.has(Layout::Aligned) {
        blocks::write(results, &mut text)?;
    }
    if results.has(Layout::Medium) {
        linked::write(results, &mut text)?;
    }
    if !results.collectives.is_empty() {
        all_reduce::write(results, &mut text)?;
        collectives::write(results, &mut text)?;
    }
    Ok(text)
}

fn geometric_mean(ratios: impl Iterator<Item = f64>) -> f64 {
    let (sum, count) = ratios.fold((0.0, 0.0), |(sum, count), ratio| (sum + ratio.ln(), count + 1.0));
    (sum / count).exp()
}

/// NaN if any is, so that a missing measurement cannot pass.
fn least(ratios: impl Iterator<Item = f64>) -> f64 {
    ratios.reduce(|least, ratio| if ratio < least || ratio.is_nan() { ratio } else { least }).unwrap_or(f64::NAN)
}

fn table(text: &mut String, title: &str, head: &[String], rows: impl IntoIterator<Item = Vec<String>>) -> fmt::Result {
    writeln!(text, "\n## {title}\n\n| {} |\n{}|", head.join(" | "), "|---".repeat(head.len()))?;
    rows.into_iter().try_for_each(|row| writeln!(text, "| {} |", row.join(" | ")))
}

fn targets(
    text: &mut String,
    title: &str,
    targets: &[(&str, f64, f64)],
    spreads: impl Iterator<Item = Micros>,
) -> fmt::Result {
    let rows = targets.iter().map(|&(measure, target, ratio)| {
        vec![
            measure.to_owned(),
            format!("{target}"),
            format!("{ratio:.3}{}", if ratio >= target { "" } else { " MISSED" }),
        ]
    });
    table(text, title, &["Measure", "Target", "Result"].map(str::to_owned), rows)?;
    let mut spreads: Vec<_> = spreads.map(|Micros { median, min, max }| 100.0 * (max - min) / median).collect();
    spreads.sort_by(f64::total_cmp);
    let [typical, widest] = [spreads.get(spreads.len() / 2), spreads.last()].map(|spread| spread.unwrap_or(&f64::NAN));
    writeln!(text, "\nThe samples of a symfuse figure typically span {typical:.1}% of it, and at most {widest:.1}%.")
}

fn micros(time: f64) -> String {
    format!("{time:.decimals$}", decimals = usize::from(time < 10.0) + usize::from(time < 100.0))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::collectives::{LARGEST, SMALLEST};
    use crate::pattern::Element;
    use crate::results::{CollectiveCall, Contender, Message};
    use crate::shapes::Op;

    #[test]
    fn a_rivals_best_setting_counts_and_a_missing_one_cannot_pass() {
        let mut results = Results::default();
        for (bytes, contender, median) in [
            (SMALLEST, Contender::Symfuse, 2.0),
            (SMALLEST, Contender::Nccl, 9.0),
            (SMALLEST, Contender::NcclPlain, 1.0),
            (SMALLEST, Contender::NcclBlocks, 4.0),
            (LARGEST, Contender::Symfuse, 100.0),
            (LARGEST, Contender::Nccl, 800.0),
        ] {
            let (message, micros) = (
                Message { op: Op::AllReduce, ranks: 2, element: Element::F32, bytes },
                Micros { median, min: median, max: median },
            );
            results.collectives.push(CollectiveCall { message, contender, setting: String::new(), micros });
        }
        let text = tables(&results).unwrap();
        for line in [
            "best: worst size | 1 | 0.500 MISSED |",
            "mean | 1.5 | 2.000 |",
            "worst size | 0.98 | NaN MISSED |",
            "64 KiB | 1.5 | 2.000 |",
        ] {
            assert!(text.contains(line), "no `{line}` in {text}");
        }
    }
}
