//! The primitives: inlined in Rust, and called from C++ through the linker.

use symfuse_harness::{geometric_mean, least, markdown, summary};

use crate::cases::Layout::{self, Aligned, FullGrid, Skewed};
use crate::cases::Primitive::{self, *};
use crate::cases::{Cell, ELEMENTS, Element, LAYOUTS, LINKED_LAYOUTS, SHAPES, row};
use crate::results::Results;

/// Kernels of which the best counts.
type Best = &'static [Primitive];

pub const OURS: Best = &[Symfuse];
pub const NCCL_DEFAULT: Best = &[NcclDefaultUnroll];
pub const NCCL_BEST: Best = &[NcclHalfUnroll, NcclDefaultUnroll, NcclDoubleUnroll];
const LINKED: Best = &[SymfuseLinked];

pub fn inlined(results: &Results) -> String {
    let over = |layout, rival| ratios(results, &[layout], &ELEMENTS, [OURS, rival]);
    let narrow = ratios(results, &[Skewed], &ELEMENTS[1..], [OURS, NCCL_BEST]);
    let measures = [
        ("Aligned, over NCCL's default unroll: geometric mean", geometric_mean(over(Aligned, NCCL_DEFAULT))),
        ("16 blocks, over NCCL's best unroll: worst cell", least(over(Aligned, NCCL_BEST))),
        ("Full grid, over NCCL's best unroll: worst cell", least(over(FullGrid, NCCL_BEST))),
        ("8- and 16-bit, off by one, over NCCL's best unroll: geometric mean", geometric_mean(narrow)),
    ];
    let ours = results.primitives.iter().filter(|call| call.kernel == Symfuse && LAYOUTS.contains(&call.cell.layout));
    let mut text = summary("Primitives", &measures, ours.map(|call| call.micros));
    let halved = geometric_mean(ratios(results, &[Aligned], &ELEMENTS, [&[SymfuseHalfUnroll], NCCL_DEFAULT]));
    text += &format!("With `unroll::<8>()` the first figure is {halved:.3}.\n");
    let grids = ["16 blocks", "Full grid", "16 blocks, destinations off by one element"];
    for (layout, grid) in LAYOUTS.into_iter().zip(grids) {
        let title = format!("{grid}: GB/s of symfuse (NCCL's default unroll, its best)");
        text += &rates(results, &title, layout, [OURS, NCCL_DEFAULT, NCCL_BEST]);
    }
    text
}

pub fn linked(results: &Results) -> String {
    let over = |rival| ratios(results, &LINKED_LAYOUTS, &ELEMENTS, [LINKED, rival]);
    let measures = [
        ("Over the inlined call: geometric mean", geometric_mean(over(OURS))),
        ("Over the inlined call: worst cell", least(over(OURS))),
        ("Over NCCL's default unroll: geometric mean", geometric_mean(over(NCCL_DEFAULT))),
    ];
    let linked = results.primitives.iter().filter(|call| call.kernel == SymfuseLinked);
    let mut text = summary("Linked calls", &measures, linked.map(|call| call.micros));
    for (layout, blocks) in LINKED_LAYOUTS.into_iter().zip([16, 256]) {
        let title = format!("16 MiB on {blocks} blocks: GB/s linked (inlined, NCCL's default unroll)");
        text += &rates(results, &title, layout, [LINKED, OURS, NCCL_DEFAULT]);
    }
    text
}

fn ratios(results: &Results, layouts: &[Layout], elements: &[Element], [ours, rival]: [Best; 2]) -> Vec<f64> {
    let cells = layouts.iter().flat_map(|&layout| elements.iter().flat_map(move |&element| row(layout, element)));
    cells.map(|cell| results.rate(cell, ours) / results.rate(cell, rival)).collect()
}

/// A row for each element, and one for the bulk copy where it ran.
fn rates(results: &Results, title: &str, layout: Layout, contenders: [Best; 3]) -> String {
    let line =
        |name: &str, element, cell: &dyn Fn(Cell) -> String| (name.to_owned(), row(layout, element).map(cell).into());
    let all_three = |cell| {
        let [first, second, third] = contenders.map(|kernels| results.rate(cell, kernels));
        format!("{first:.0} ({second:.0}, {third:.0})")
    };
    let bulk = |cell: Cell| {
        if cell.sources == 1 { format!("{:.0}", results.rate(cell, &[SymfuseBulk])) } else { String::new() }
    };
    let mut rows = Vec::from(ELEMENTS.map(|element| line(element.data_type().name, element, &all_three)));
    rows.extend(matches!(layout, Aligned | FullGrid).then(|| line("Bulk copy", Element::F32, &bulk)));
    markdown(title, "Type", &SHAPES.map(|(from, to)| format!("{from}>{to}")), &rows)
}
