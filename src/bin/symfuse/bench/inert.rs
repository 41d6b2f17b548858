//! The flags and variables of nccl-tests that choose something symfuse does not have. Each is accepted at its default.

use std::env;

use anyhow::{Result, ensure};
use clap::{Arg, ArgMatches, value_parser};

const ONE_COMMUNICATOR: &str = "all ranks form one communicator; launch each group on its own";
const VARIABLES: [(&str, &str); 4] = [
    ("NCCL_TESTS_SPLIT", ONE_COMMUNICATOR),
    ("NCCL_TESTS_SPLIT_MASK", ONE_COMMUNICATOR),
    ("NCCL_TESTS_DEVICE", "ranks start at the first GPU; choose that with CUDA_VISIBLE_DEVICES"),
    ("NCCL_TESTS_MIN_BW", "the exit code tells only of errors; read average_bus_bandwidth from the file of -J"),
];
const FLAGS: [(char, &str, &str); 8] = [
    ('p', "parallel_init", "one NCCL call starts all of a process's ranks"),
    ('y', "stream_null", "each rank needs a stream of its own, since ranks may share a GPU"),
    ('x', "cta_policy", "that policy is for NCCL's kernels, and -V sets the blocks of symfuse's"),
    ('D', "device_implementation", "those kernels are nccl-tests' own, and --algo chooses among symfuse's"),
    ('H', "host_rma_implementation", "symfuse makes none of NCCL's one-sided host calls"),
    ('I', "per_iter_timing", "events between calls keep them from overlapping, and -n 1 -N 100 times single ones"),
    ('K', "per_iter_skip", "it belongs to -I, and -w sets the untimed calls"),
    ('U', "tuning", "NCCL's tuner has no say here, and each row already ends with what ran"),
];

pub fn flags() -> [Arg; 8] {
    FLAGS.map(|(short, long, why)| {
        let flag = Arg::new(long).short(short).long(long).value_name("0").value_parser(value_parser!(u32));
        flag.help(why).help_heading("Flags of nccl-tests that can only be 0, because")
    })
}

pub fn validate(matches: &ArgMatches) -> Result<()> {
    for (name, why) in VARIABLES {
        let value = env::var(name).unwrap_or_default();
        // `0`, `0x0` and `AND 0x0` all change nothing.
        let is_zero = value.trim_start_matches("AND").chars().all(|letter| "&0x. ".contains(letter));
        ensure!(is_zero, "{name} is `{value}` and can only be 0: {why}");
    }
    for (short, long, why) in FLAGS {
        let value = matches.get_one(long).unwrap_or(&0u32);
        ensure!(*value == 0, "-{short} is {value} and can only be 0: {why}; leave it out");
    }
    Ok(())
}
