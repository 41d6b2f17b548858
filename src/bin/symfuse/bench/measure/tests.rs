use clap::Parser;
use symfuse::{Collective, Options};

use super::*;

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    args: Args,
}

fn on_three_ranks<R>(flags: &str, work: impl FnOnce(&mut Bench<'_, f32>) -> R) -> R {
    let line = format!("bench --ranks 3 -b 400 -e 400 --block-threads 32 {flags}");
    let (args, world) = (Flags::parse_from(line.split_whitespace()).args, World::cpu(3, &Options::new()).unwrap());
    work(&mut Bench::new(&world, &args).unwrap())
}

fn all_reduce(op: ReduceOp) -> Operation {
    Operation { kind: Kind::Collective(Collective::AllReduce), combine: Combine::Op(op), root: 0 }
}

#[test]
fn a_wrong_result_is_counted_on_every_rank() {
    let [max, min] = [ReduceOp::Max, ReduceOp::Min].map(all_reduce);
    on_three_ranks("", |bench| {
        let mut check = |model, in_place| bench.check(Case { operation: max, count: 100, in_place }, model).unwrap();
        assert_eq!([check(max, false), check(min, false), check(min, true)], [0, 300, 300]);
    });
}

#[test]
fn each_iteration_makes_its_calls() {
    let stored = |flags| {
        on_three_ranks(flags, |bench| {
            bench.time(0, Case { operation: all_reduce(ReduceOp::Sum), count: 100, in_place: false }).unwrap();
            bench.world.ranks()[0].remote_traffic().unwrap().stored
        })
    };
    let six = stored("-n 6");
    assert!(stored("-n 2") < six);
    assert_eq!([stored("-n 2 -m 3"), stored("-n 1 -m 3 -G 2 -w 0")], [six; 2]);
}

#[test]
fn the_ranks_times_are_combined_as_asked() {
    let combined = ["-a 0", "-a 1", "-a 2", "-a 3", ""]
        .map(|flags| on_three_ranks(flags, |bench| bench.over_ranks(&[20, 90, 10]).unwrap()));
    assert_eq!(combined, [20.0, 40.0, 10.0, 90.0, 90.0]);
}
