//! The all-reduce, which has more rivals and types than the other operations.

use std::fmt::{self, Write};

use super::{geometric_mean, least, micros, table, targets};
use crate::collectives::{LARGEST, RANKS, SMALLEST};
use crate::pattern::Element;
use crate::plot::size_label;
use crate::results::{Contender, Message, Results, best_time};
use crate::shapes::Op;

pub fn write(results: &Results, text: &mut String) -> fmt::Result {
    let ratios = |rival, keep: fn(&Message) -> bool| {
        results
            .messages(Op::AllReduce)
            .filter(keep)
            .map(move |message| results.time(message, rival) / results.time(message, Contender::Symfuse))
    };
    let of_ceiling = |message: Message| {
        let copy = results.ceilings.iter().map(|ceiling| ceiling.copy.median).fold(f64::NAN, f64::min);
        // On one GPU, every rank's buffer is read once and written once.
        f64::from(message.ranks) * copy / results.time(message, Contender::Symfuse)
    };
    let enqueue = |message, contender| best_time(&results.enqueues, message, contender);
    let sized = |bytes| results.messages(Op::AllReduce).filter(move |message| message.bytes == bytes);
    let enqueues =
        sized(SMALLEST).map(|message| enqueue(message, Contender::Nccl) / enqueue(message, Contender::Symfuse));
    let measures = [
        ("Over `ncclAllReduce` at its best: worst size", 1.0, least(ratios(Contender::Nccl, |_| true))),
        ("Over `ncclAllReduce` at its best: geometric mean", 1.5, geometric_mean(ratios(Contender::Nccl, |_| true))),
        ("Over NCCL's C++ blocks: worst size", 0.98, least(ratios(Contender::NcclBlocks, |_| true))),
        (
            "Over NCCL's C++ blocks: worst size up to 64 KiB",
            1.5,
            least(ratios(Contender::NcclBlocks, |message| message.bytes <= 64 << 10)),
        ),
        ("Of the copy ceiling at 256 MiB: worst case", 0.92, least(sized(LARGEST).map(of_ceiling))),
        ("`ncclAllReduce`'s host time over ours: worst case", 1.0, least(enqueues)),
    ];
    let ours = || {
        results
            .collectives
            .iter()
            .filter(|call| (call.contender, call.message.op) == (Contender::Symfuse, Op::AllReduce))
    };
    targets(text, "All-reduce", &measures, ours().map(|call| call.micros))?;

    let head: Vec<_> = ["Size".to_owned()].into_iter().chain(RANKS.map(|ranks| format!("{ranks} ranks"))).collect();
    for element in [Element::F32, Element::Bf16] {
        let line =
            |name: String, cell: &dyn Fn(u32) -> String| [name].into_iter().chain(RANKS.map(cell)).collect::<Vec<_>>();
        let messages = |ranks| {
            results.messages(Op::AllReduce).filter(move |message| (message.ranks, message.element) == (ranks, element))
        };
        let mut rows: Vec<_> = messages(RANKS[0])
            .map(|message| {
                line(size_label(message.bytes as f64), &|ranks| {
                    let [ours, nccl, cpp] = [Contender::Symfuse, Contender::Nccl, Contender::NcclBlocks]
                        .map(|contender| micros(results.time(Message { ranks, ..message }, contender)));
                    format!("{ours} ({nccl}, {cpp})")
                })
            })
            .collect();
        rows.push(line("Geometric mean ratio".to_owned(), &|ranks| {
            let [nccl, cpp] = [Contender::Nccl, Contender::NcclBlocks].map(|rival| {
                geometric_mean(
                    messages(ranks)
                        .map(|message| results.time(message, rival) / results.time(message, Contender::Symfuse)),
                )
            });
            format!("({nccl:.2}, {cpp:.2})")
        }));
        rows.push(line("Of the copy ceiling".to_owned(), &|ranks| {
            format!("{:.1}%", 100.0 * of_ceiling(Message { op: Op::AllReduce, ranks, element, bytes: LARGEST }))
        }));
        rows.push(line("Host time, eager".to_owned(), &|ranks| {
            let [ours, nccl] = [Contender::Symfuse, Contender::Nccl].map(|contender| {
                micros(enqueue(Message { op: Op::AllReduce, ranks, element, bytes: SMALLEST }, contender))
            });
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
