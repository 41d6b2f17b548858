//! Every operation on `f32`, on symmetric buffers and staged.

use std::fmt::{self, Write};

use super::{geometric_mean, least, micros, table, targets};
use crate::collectives::RANKS;
use crate::pattern::Element;
use crate::plot::size_label;
use crate::results::{Contender, Message, Results};
use crate::shapes::Op;

pub fn write(results: &Results, text: &mut String) -> fmt::Result {
    let symmetric = |message| results.time(message, Contender::Nccl) / results.time(message, Contender::Symfuse);
    let staged =
        |message| results.time(message, Contender::NcclPlain) / results.time(message, Contender::SymfuseStaged);
    let messages = |op| results.messages(op).filter(|message| message.element == Element::F32);
    let mean_with = |op, ranks| geometric_mean(messages(op).filter(|message| message.ranks == ranks).map(symmetric));
    let mean = |op| least(RANKS.into_iter().map(|ranks| mean_with(op, ranks)));
    let measures = [
        ("All-gather over NCCL at its best: geometric mean, worst rank count", 1.3, mean(Op::AllGather)),
        ("Reduce-scatter over NCCL at its best: geometric mean, worst rank count", 1.3, mean(Op::ReduceScatter)),
        ("All-to-all over NCCL at its best: geometric mean, worst rank count", 1.3, mean(Op::AllToAll)),
        (
            "Any operation over NCCL at its best: worst size",
            0.95,
            least(Op::ALL.into_iter().flat_map(messages).map(symmetric)),
        ),
    ];
    let ours = results.collectives.iter().filter(|call| call.contender == Contender::Symfuse);
    targets(text, "Collectives", &measures, ours.map(|call| call.micros))?;
    if let Some(seconds) = results.first_call_seconds {
        writeln!(text, "A fresh process ended its first collective after {seconds:.2} s; the target is 3 s.")?;
    }

    let by_ranks = |kind: &'static str| RANKS.map(|ranks| format!("{kind}, {ranks} ranks"));
    let head = |first: &str| {
        [first.to_owned()].into_iter().chain(by_ranks("Symmetric")).chain(by_ranks("Staged")).collect::<Vec<_>>()
    };
    let rows = Op::ALL.map(|op| {
        let summary = |ratio: &dyn Fn(Message) -> f64| {
            RANKS.map(|ranks| {
                let ratios = || messages(op).filter(|message| message.ranks == ranks).map(ratio);
                format!("{:.2} ({:.2})", geometric_mean(ratios()), least(ratios()))
            })
        };
        [format!("{op:?}")].into_iter().chain(summary(&symmetric)).chain(summary(&staged)).collect()
    });
    table(text, "NCCL's time over ours: geometric mean (worst size)", &head("Operation"), rows)?;

    Op::ALL.into_iter().try_for_each(|op| {
        let rows = messages(op).filter(|message| message.ranks == RANKS[0]).map(|message| {
            let times = |contenders: [Contender; 2]| {
                RANKS.map(|ranks| {
                    let [ours, nccl] =
                        contenders.map(|contender| micros(results.time(Message { ranks, ..message }, contender)));
                    format!("{ours} ({nccl})")
                })
            };
            let pairs = [[Contender::Symfuse, Contender::Nccl], [Contender::SymfuseStaged, Contender::NcclPlain]];
            [size_label(message.bytes as f64)].into_iter().chain(pairs.into_iter().flat_map(times)).collect()
        });
        table(text, &format!("{op:?}: µs of symfuse (NCCL at its best, or on plain buffers)"), &head("Size"), rows)
    })
}
