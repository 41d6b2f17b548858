//! The building blocks.

use std::fmt::{self, Write};

use super::{geometric_mean, least, table, targets};
use crate::blocks::{LAYOUTS, SHAPES, row};
use crate::pattern::Element;
use crate::results::{BlockKernel, Cell, Layout, Results};

const OURS: &[BlockKernel] = &[BlockKernel::Symfuse];
pub const NCCL_DEFAULT: &[BlockKernel] = &[BlockKernel::NcclDefaultUnroll];
pub const NCCL_BEST: &[BlockKernel] =
    &[BlockKernel::NcclHalfUnroll, BlockKernel::NcclDefaultUnroll, BlockKernel::NcclDoubleUnroll];

pub fn write(results: &Results, text: &mut String) -> fmt::Result {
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
    let ours = results.blocks.iter().filter(|call| OURS.contains(&call.kernel) && LAYOUTS.contains(&call.cell.layout));
    targets(text, "Building blocks", &measures, ours.map(|call| call.micros))?;

    let halved = all.iter().flat_map(|&element| row(Layout::Aligned, element));
    let halved =
        halved.map(|cell| results.rate(cell, &[BlockKernel::SymfuseHalfUnroll]) / results.rate(cell, NCCL_DEFAULT));
    writeln!(text, "With `unroll::<8>()` the first figure is {:.3}.", geometric_mean(halved))?;

    let head = line("Type".to_owned(), shapes());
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

pub fn shapes() -> [String; 6] {
    SHAPES.map(|(from, to)| format!("{from}>{to}"))
}

pub fn line(name: String, cells: [String; 6]) -> Vec<String> {
    [name].into_iter().chain(cells).collect()
}
