//! The flags and variables of nccl-tests that choose something symfuse does not have. Each is accepted at its default.

use std::env;

use anyhow::{Result, bail, ensure};

const ONE_COMMUNICATOR: &str = "all ranks form one communicator; launch each group on its own";
const VARIABLES: [(&str, &str); 4] = [
    ("NCCL_TESTS_SPLIT", ONE_COMMUNICATOR),
    ("NCCL_TESTS_SPLIT_MASK", ONE_COMMUNICATOR),
    ("NCCL_TESTS_DEVICE", "ranks start at the first GPU; choose that with CUDA_VISIBLE_DEVICES"),
    ("NCCL_TESTS_MIN_BW", "the exit code tells only of errors; read average_bus_bandwidth from the file of -J"),
];

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Flags of nccl-tests that can only be 0")]
pub struct InertFlags {
    /// Start NCCL from several threads
    #[arg(short = 'p', long = "parallel_init", value_name = "0", default_value_t = 0, hide_default_value = true)]
    parallel_init: u32,

    /// Use the null stream
    #[arg(short = 'y', long = "stream_null", value_name = "0", default_value_t = 0, hide_default_value = true)]
    stream_null: u32,

    /// NCCL's policy for blocks
    #[arg(short = 'x', long = "cta_policy", value_name = "0", default_value_t = 0, hide_default_value = true)]
    cta_policy: u32,

    /// A sample kernel of nccl-tests
    #[arg(
        short = 'D',
        long = "device_implementation",
        value_name = "0",
        default_value_t = 0,
        hide_default_value = true
    )]
    device_implementation: u32,

    /// Contexts for NCCL's one-sided host calls
    #[arg(
        short = 'H',
        long = "host_rma_implementation",
        value_name = "0",
        default_value_t = 0,
        hide_default_value = true
    )]
    host_rma: u32,

    /// Time each iteration with events
    #[arg(short = 'I', long = "per_iter_timing", value_name = "0", default_value_t = 0, hide_default_value = true)]
    per_iter_timing: u32,

    /// Iterations that -I leaves out
    #[arg(short = 'K', long = "per_iter_skip", value_name = "0", default_value_t = 0, hide_default_value = true)]
    per_iter_skip: u32,

    /// Report NCCL's choice of algorithm
    #[arg(short = 'U', long, value_name = "0", default_value_t = 0, hide_default_value = true)]
    tuning: u32,
}

impl InertFlags {
    pub fn validate(&self) -> Result<()> {
        for (name, why) in VARIABLES {
            let value = env::var(name).unwrap_or_default();
            // `0`, `0x0` and `AND 0x0` all change nothing.
            let is_zero = value.trim_start_matches("AND").chars().all(|letter| "&0x. ".contains(letter));
            ensure!(is_zero, "{name} is `{value}` and can only be 0: {why}");
        }
        let flags = [
            ("-p", self.parallel_init, "one NCCL call starts all of a process's ranks"),
            ("-y", self.stream_null, "each rank needs a stream of its own, since ranks may share a GPU"),
            ("-x", self.cta_policy, "that policy is for NCCL's kernels, and -V sets the blocks of symfuse's"),
            ("-D", self.device_implementation, "those kernels are nccl-tests' own, and --algo chooses among symfuse's"),
            ("-H", self.host_rma, "symfuse makes none of NCCL's one-sided host calls"),
            (
                "-I",
                self.per_iter_timing,
                "events between calls keep them from overlapping, and -n 1 -N 100 times single ones",
            ),
            ("-K", self.per_iter_skip, "it belongs to -I, and -w sets the untimed calls"),
            ("-U", self.tuning, "NCCL's tuner has no say here, and each row already ends with what ran"),
        ];
        let Some((flag, value, why)) = flags.into_iter().find(|&(_, value, _)| value != 0) else { return Ok(()) };
        bail!("{flag} is {value} and can only be 0: {why}; leave it out")
    }
}
