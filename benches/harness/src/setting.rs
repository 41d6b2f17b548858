//! The ways to tune NCCL.

use std::fmt;

use symfuse_support::operation::Kind::{self, *};

/// Every variable that a setting may have.
pub(crate) const VARIABLES: [&str; 5] = [KERNEL, BLOCKS, PROTOCOL, CHANNELS, PEER_CHANNELS];
const KERNEL: &str = "NCCL_SYM_KERNEL";
const BLOCKS: &str = "NCCL_SYM_CTAS";
const PROTOCOL: &str = "NCCL_PROTO";
const CHANNELS: &str = "NCCL_MIN_CTAS";
const PEER_CHANNELS: &str = "NCCL_MIN_P2P_NCHANNELS";

/// NCCL's kernels for windows that need neither multicast nor a network.
const KERNELS: [(&str, Kind); 7] = [
    ("AllReduce_RSxLD_AGxST", AllReduce),
    ("AllReduce_AGxLL_R", AllReduce),
    ("AllGather_ST", AllGather),
    ("AllGather_LL", AllGather),
    ("ReduceScatter_LD", ReduceScatter),
    ("ReduceScatter_LL", ReduceScatter),
    ("AlltoAll_LL", AllToAll),
];

/// The most blocks that any contender gives each of the ranks on one GPU.
pub fn block_budget(ranks: u32) -> u32 {
    (128 / ranks).min(64)
}

#[derive(Default)]
pub struct Setting {
    pub variables: Vec<(&'static str, String)>,
    /// The operations that it affects.
    pub ops: Vec<Kind>,
}

impl Setting {
    /// For this many ranks on each GPU. The first is the default.
    pub fn all(ranks: u32) -> Vec<Self> {
        let budget = &*block_budget(ranks).to_string();
        let of = |ops: &[Kind], variables: &[(&'static str, &str)]| Self {
            variables: variables.iter().map(|&(name, value)| (name, value.to_owned())).collect(),
            ops: ops.to_vec(),
        };
        let mut all = vec![
            Self { variables: Vec::new(), ops: Kind::all().collect() },
            of(&[AllReduce, AllGather, ReduceScatter], &[(BLOCKS, "4")]),
            of(&[AllReduce], &[(BLOCKS, budget)]),
            of(&[Broadcast, Reduce, AllToAll, Gather, Scatter], &[(CHANNELS, budget), (PEER_CHANNELS, budget)]),
        ];
        let with_protocol = |name| of(&[Broadcast, Reduce], &[(PROTOCOL, name), (CHANNELS, budget)]);
        all.extend(["LL", "LL128", "Simple"].map(with_protocol));
        for (name, op) in KERNELS {
            all.extend([of(&[op], &[(KERNEL, name)]), of(&[op], &[(KERNEL, name), (BLOCKS, budget)])]);
            all.extend((op == AllReduce).then(|| of(&[op], &[(KERNEL, name), (BLOCKS, "4")])));
        }
        all
    }

    pub fn is_default(&self) -> bool {
        self.variables.is_empty()
    }

    /// Whether it demands what NCCL may not have for a call.
    pub fn can_be_refused(&self) -> bool {
        self.variables.iter().any(|(name, _)| [KERNEL, PROTOCOL].contains(name))
    }

    /// The packet kernels are several times slower than the best by 16 MiB, and would take minutes beyond.
    pub fn suits(&self, bytes: usize) -> bool {
        bytes <= 16 << 20 || !self.variables.iter().any(|(_, value)| value.contains("LL") && value != "LL128")
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("windows")?;
        self.variables.iter().try_for_each(|(name, value)| write!(f, " {name}={value}"))
    }
}
