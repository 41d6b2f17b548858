//! A building block that C++ calls through the linker, against the same call inlined in Rust.

use std::fmt;

use super::blocks::{line, shapes};
use super::{geometric_mean, least, table, targets};
use crate::blocks::{LINKED_LAYOUTS, row};
use crate::pattern::Element;
use crate::results::BlockKernel::{NcclDefaultUnroll, Symfuse, SymfuseLinked};
use crate::results::Results;

pub fn write(results: &Results, text: &mut String) -> fmt::Result {
    let rates = |cell| [SymfuseLinked, Symfuse, NcclDefaultUnroll].map(|kernel| results.rate(cell, &[kernel]));
    let cells = LINKED_LAYOUTS.into_iter().flat_map(|layout| Element::ALL.map(|element| row(layout, element)));
    let all: Vec<_> = cells.flatten().map(rates).collect();
    let over_inlined = || all.iter().map(|[linked, inlined, _]| linked / inlined);
    let measures = [
        ("Over the inlined call: geometric mean", 0.9, geometric_mean(over_inlined())),
        ("Over the inlined call: worst cell", 0.9, least(over_inlined())),
        (
            "Over NCCL's default unroll: geometric mean",
            1.0,
            geometric_mean(all.iter().map(|[linked, _, nccl]| linked / nccl)),
        ),
    ];
    let linked = results.blocks.iter().filter(|call| call.kernel == SymfuseLinked);
    targets(text, "Linked calls", &measures, linked.map(|call| call.micros))?;

    for (layout, blocks) in LINKED_LAYOUTS.into_iter().zip([16, 256]) {
        let cell = |[linked, inlined, nccl]: [f64; 3]| format!("{linked:.0} ({inlined:.0}, {nccl:.0})");
        let rows = Element::ALL.map(|element| line(element.name(), row(layout, element).map(rates).map(cell)));
        let title = format!("16 MiB on {blocks} blocks: GB/s linked (inlined, NCCL's default unroll)");
        table(text, &title, &line("Type".to_owned(), shapes()), rows)?;
    }
    Ok(())
}
