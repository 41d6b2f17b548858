//! The plots that the manual shows.

use std::fs;
use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

use crate::blocks::{SHAPES, row};
use crate::collectives::RANKS;
use crate::pattern::Element;
use crate::plot::{self, Area, COLOURS, FONT, Series};
use crate::report::{NCCL_BEST, NCCL_DEFAULT};
use crate::results::{BlockKernel, Contender, Layout, Results};
use crate::shapes::Op;

pub fn draw(results: &Results, folder: &Path) -> Result<()> {
    let title = |what: &str| format!("{what}; all ranks on one {}, NCCL {}", results.card, results.nccl);
    if !results.collectives.is_empty() {
        let picture = plot::svg(&title("All-reduce of f32 in a graph"), (1140, 400), |area| {
            area.split_evenly((1, RANKS.len()))
                .iter()
                .zip(RANKS)
                .try_for_each(|(area, ranks)| all_reduce(results, area, ranks))
        });
        fs::write(folder.join("all-reduce.svg"), picture?)?;
        let picture = plot::svg(&title("f32 on 8 ranks, in a graph"), (1140, 900), |area| {
            let lines = [
                (Contender::Symfuse, "symfuse"),
                (Contender::Nccl, "NCCL, best setting"),
                (Contender::SymfuseStaged, "symfuse, staged"),
                (Contender::NcclPlain, "NCCL, plain buffers"),
            ];
            area.split_evenly((3, 3)).iter().zip(Op::ALL).try_for_each(|(area, op)| {
                plot::times(area, &format!("{op:?}"), &lines.map(|line| series(results, op, 8, line)))
            })
        });
        fs::write(folder.join("collectives.svg"), picture?)?;
    }
    if results.has(Layout::Aligned) {
        let picture = plot::svg(&title("ReduceSumCopy on 16 blocks"), (1140, 620), |area| {
            let panels = [Layout::Aligned, Layout::Skewed]
                .into_iter()
                .flat_map(|layout| Element::ALL.map(|element| (layout, element)));
            area.split_evenly((2, Element::ALL.len()))
                .iter()
                .zip(panels)
                .try_for_each(|(area, (layout, element))| blocks(results, area, layout, element))
        });
        fs::write(folder.join("blocks.svg"), picture?)?;
    }
    Ok(())
}

fn all_reduce(results: &Results, area: &Area<'_>, ranks: u32) -> Result<()> {
    let lines = [
        (Contender::Symfuse, "symfuse"),
        (Contender::Nccl, "ncclAllReduce, best setting"),
        (Contender::NcclBlocks, "NCCL's C++ blocks"),
    ];
    plot::times(area, &format!("{ranks} ranks"), &lines.map(|line| series(results, Op::AllReduce, ranks, line)))
}

fn series(results: &Results, op: Op, ranks: u32, (contender, name): (Contender, &str)) -> Series {
    let messages = results.messages(op).filter(|message| (message.ranks, message.element) == (ranks, Element::F32));
    Series {
        name: name.to_owned(),
        points: messages.map(|message| (message.bytes as f64, results.time(message, contender))).collect(),
    }
}

fn blocks(results: &Results, area: &Area<'_>, layout: Layout, element: Element) -> Result<()> {
    const BAR: f64 = 0.27;
    let rates = results
        .blocks
        .iter()
        .filter(|call| matches!(call.cell.layout, Layout::Aligned | Layout::Skewed))
        .map(|call| call.gigabytes_per_second());
    let caption =
        format!("{}, {}", element.name(), if layout == Layout::Skewed { "off by one element" } else { "aligned" });
    let mut chart = ChartBuilder::on(area)
        .caption(caption, (FONT, 17))
        .margin(8)
        .x_label_area_size(40)
        .y_label_area_size(58)
        .build_cartesian_2d(-0.5..SHAPES.len() as f64 - 0.5, 0.0..rates.fold(1.0, f64::max) * 1.05)?;
    chart
        .configure_mesh()
        .disable_x_mesh()
        .light_line_style(TRANSPARENT)
        .bold_line_style(BLACK.mix(0.12))
        .label_style((FONT, 14))
        .x_labels(SHAPES.len() + 1)
        .y_labels(6)
        .x_label_formatter(&|&at| {
            SHAPES.get(at.round() as usize).map(|(from, to)| format!("{from}>{to}")).unwrap_or_default()
        })
        .y_label_formatter(&|rate| format!("{rate:.0}"))
        .x_desc("sources > destinations")
        .y_desc("GB/s, read plus written")
        .draw()?;
    let bars = [
        ("symfuse", &[BlockKernel::Symfuse][..]),
        ("NCCL, default unroll", NCCL_DEFAULT),
        ("NCCL, best unroll", NCCL_BEST),
    ];
    for (((name, kernels), colour), place) in bars.into_iter().zip(COLOURS).zip([-1.5, -0.5, 0.5]) {
        let bar = |(cell, at): (_, u32)| {
            let left = f64::from(at) + place * BAR;
            Rectangle::new([(left, 0.0), (left + BAR, results.rate(cell, kernels))], colour.filled())
        };
        chart
            .draw_series(row(layout, element).into_iter().zip(0..).map(bar))?
            .label(name)
            .legend(move |(x, y)| Rectangle::new([(x, y - 5), (x + 14, y + 5)], colour.filled()));
    }
    // This panel has room for the legend.
    if (layout, element) == (Layout::Skewed, Element::I8) {
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::UpperLeft)
            .label_font((FONT, 14))
            .background_style(WHITE)
            .draw()?;
    }
    Ok(())
}
