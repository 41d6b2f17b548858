//! The results as Markdown tables, each under its target.

use std::fmt::{self, Write};

use crate::all_reduce::{LARGEST, RANKS, SMALLEST};
use crate::blocks::{SHAPES, row};
use crate::pattern::Element;
use crate::plot::size_label;
use crate::results::{BlockKernel, Cell, Contender, Layout, Message, Micros, Results, best_time};

const OURS: &[BlockKernel] = &[BlockKernel::Symfuse];
pub const NCCL_DEFAULT: &[BlockKernel] = &[BlockKernel::NcclDefaultUnroll];
pub const NCCL_BEST: &[BlockKernel] =
    &[BlockKernel::NcclHalfUnroll, BlockKernel::NcclDefaultUnroll, BlockKernel::NcclDoubleUnroll];

pub fn tables(results: &Results) -> Result<String, fmt::Error> {
    let mut text = format!("# {}, NCCL {}, all ranks on one GPU\n", results.card, results.nccl);
    if !results.blocks.is_empty() {
        blocks(results, &mut text)?;
    }
    if !results.all_reduces.is_empty() {
        all_reduces(results, &mut text)?;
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

fn blocks(results: &Results, text: &mut String) -> fmt::Result {
    let ratios = |layout, elements: &'static [Element], rival| {
        let cells = elements.iter().flat_map(move |&element| row(layout, element));
        cells.map(move |cell| results.rate(cell, OURS) / results.rate(cell, rival))
    };
    let (all, narrow) = (&Element::ALL[..], &Element::ALL[1..]);
    let measures = [
        (
            "Aligned, over NCCL's default unroll: geometric mean",
            1.3,
            geometric_mean(ratios(Layout::Aligned, all, NCCL_DEFAULT)),
        ),
        ("16 blocks, over NCCL's best unroll: worst cell", 0.97, least(ratios(Layout::Aligned, all, NCCL_BEST))),
        ("Full grid, over NCCL's best unroll: worst cell", 0.97, least(ratios(Layout::FullGrid, all, NCCL_BEST))),
        (
            "8- and 16-bit, off by one, over NCCL's best unroll: geometric mean",
            5.0,
            geometric_mean(ratios(Layout::Skewed, narrow, NCCL_BEST)),
        ),
    ];
    let ours = results.blocks.iter().filter(|call| OURS.contains(&call.kernel));
    targets(text, "Building blocks", &measures, ours.map(|call| call.micros))?;

    let halved = all.iter().flat_map(|&element| row(Layout::Aligned, element));
    let halved =
        halved.map(|cell| results.rate(cell, &[BlockKernel::SymfuseHalfUnroll]) / results.rate(cell, NCCL_DEFAULT));
    writeln!(text, "With `unroll::<8>()` the first figure is {:.3}.", geometric_mean(halved))?;

    let head: Vec<_> = ["Type".to_owned()].into_iter().chain(SHAPES.map(|(from, to)| format!("{from}>{to}"))).collect();
    for (layout, title) in [
        (Layout::Aligned, "16 blocks"),
        (Layout::FullGrid, "Full grid"),
        (Layout::Skewed, "16 blocks, destinations off by one element"),
    ] {
        let rates = |cell: Cell| {
            let [ours, default, best] = [OURS, NCCL_DEFAULT, NCCL_BEST].map(|kernels| results.rate(cell, kernels));
            format!("{ours:.0} ({default:.0}, {best:.0})")
        };
        let bulk = |cell| Some(results.rate(cell, &[BlockKernel::SymfuseBulk])).filter(|rate| !rate.is_nan());
        let line = |name: String, cells: [String; 6]| [name].into_iter().chain(cells).collect();
        let rows = Element::ALL.map(|element| line(element.name(), row(layout, element).map(rates)));
        let bulk =
            row(layout, Element::F32).map(|cell| bulk(cell).map(|rate| format!("{rate:.0}")).unwrap_or_default());
        let bulk = (layout != Layout::Skewed).then(|| line("Bulk copy".to_owned(), bulk));
        table(
            text,
            &format!("{title}: GB/s of symfuse (NCCL's default unroll, its best)"),
            &head,
            rows.into_iter().chain(bulk),
        )?;
    }
    Ok(())
}

fn all_reduces(results: &Results, text: &mut String) -> fmt::Result {
    let ratios = |rival, keep: fn(&Message) -> bool| {
        results
            .messages()
            .filter(keep)
            .map(move |message| results.time(message, rival) / results.time(message, Contender::Symfuse))
    };
    let of_ceiling = |message: Message| {
        let copy = results.ceilings.iter().map(|ceiling| ceiling.copy.median).fold(f64::NAN, f64::min);
        // On one GPU, every rank's buffer is read once and written once.
        f64::from(message.ranks) * copy / results.time(message, Contender::Symfuse)
    };
    let enqueue = |message, contender| best_time(&results.enqueues, message, contender);
    let sized = |bytes| results.messages().filter(move |message| message.bytes == bytes);
    let enqueues = sized(SMALLEST)
        .map(|message| enqueue(message, Contender::NcclAllReduce) / enqueue(message, Contender::Symfuse));
    let measures = [
        ("Over `ncclAllReduce` at its best: worst size", 1.0, least(ratios(Contender::NcclAllReduce, |_| true))),
        (
            "Over `ncclAllReduce` at its best: geometric mean",
            1.5,
            geometric_mean(ratios(Contender::NcclAllReduce, |_| true)),
        ),
        ("Over NCCL's C++ blocks: worst size", 0.98, least(ratios(Contender::NcclBlocks, |_| true))),
        (
            "Over NCCL's C++ blocks: worst size up to 64 KiB",
            1.5,
            least(ratios(Contender::NcclBlocks, |message| message.bytes <= 64 << 10)),
        ),
        ("Of the copy ceiling at 256 MiB: worst case", 0.92, least(sized(LARGEST).map(of_ceiling))),
        ("`ncclAllReduce`'s host time over ours: worst case", 1.0, least(enqueues)),
    ];
    let ours = || results.all_reduces.iter().filter(|call| call.contender == Contender::Symfuse);
    targets(text, "All-reduce", &measures, ours().map(|call| call.micros))?;

    let head: Vec<_> = ["Size".to_owned()].into_iter().chain(RANKS.map(|ranks| format!("{ranks} ranks"))).collect();
    for element in [Element::F32, Element::Bf16] {
        let line =
            |name: String, cell: &dyn Fn(u32) -> String| [name].into_iter().chain(RANKS.map(cell)).collect::<Vec<_>>();
        let messages =
            |ranks| results.messages().filter(move |message| (message.ranks, message.element) == (ranks, element));
        let mut rows: Vec<_> = messages(RANKS[0])
            .map(|message| {
                line(size_label(message.bytes as f64), &|ranks| {
                    let [ours, nccl, cpp] = [Contender::Symfuse, Contender::NcclAllReduce, Contender::NcclBlocks]
                        .map(|contender| micros(results.time(Message { ranks, ..message }, contender)));
                    format!("{ours} ({nccl}, {cpp})")
                })
            })
            .collect();
        rows.push(line("Geometric mean ratio".to_owned(), &|ranks| {
            let [nccl, cpp] = [Contender::NcclAllReduce, Contender::NcclBlocks].map(|rival| {
                geometric_mean(
                    messages(ranks)
                        .map(|message| results.time(message, rival) / results.time(message, Contender::Symfuse)),
                )
            });
            format!("({nccl:.2}, {cpp:.2})")
        }));
        rows.push(line("Of the copy ceiling".to_owned(), &|ranks| {
            format!("{:.1}%", 100.0 * of_ceiling(Message { ranks, element, bytes: LARGEST }))
        }));
        rows.push(line("Host time, eager".to_owned(), &|ranks| {
            let [ours, nccl] = [Contender::Symfuse, Contender::NcclAllReduce]
                .map(|contender| micros(enqueue(Message { ranks, element, bytes: SMALLEST }, contender)));
            format!("{ours} ({nccl})")
        }));
        table(
            text,
            &format!("{}: µs of symfuse (`ncclAllReduce` at its best, NCCL's C++ blocks)", element.name()),
            &head,
            rows,
        )?;
    }
    writeln!(text)?;
    results.ceilings.iter().try_for_each(|ceiling| {
        let rate = 2.0 * LARGEST as f64 / ceiling.copy.median / 1e3;
        writeln!(
            text,
            "With {} ranks a copy moved {rate:.0} GB/s, and an empty kernel took {:.2} µs.",
            ceiling.ranks, ceiling.launch.median
        )
    })
}

fn micros(time: f64) -> String {
    format!("{time:.decimals$}", decimals = usize::from(time < 10.0) + usize::from(time < 100.0))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::results::AllReduceCall;

    #[test]
    fn a_rivals_best_setting_counts_and_a_missing_one_cannot_pass() {
        let mut results = Results::default();
        for (bytes, contender, median) in [
            (SMALLEST, Contender::Symfuse, 2.0),
            (SMALLEST, Contender::NcclAllReduce, 9.0),
            (SMALLEST, Contender::NcclAllReduce, 1.0),
            (SMALLEST, Contender::NcclBlocks, 4.0),
            (LARGEST, Contender::Symfuse, 100.0),
            (LARGEST, Contender::NcclAllReduce, 800.0),
        ] {
            let (message, micros) =
                (Message { ranks: 2, element: Element::F32, bytes }, Micros { median, min: median, max: median });
            results.all_reduces.push(AllReduceCall { message, contender, setting: String::new(), micros });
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
