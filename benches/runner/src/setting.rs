//! The ways to tune NCCL.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::collectives::{LARGEST, block_budget};
use crate::shapes::Op;

/// Every variable that a setting may have.
pub const VARIABLES: [&str; 5] = [KERNEL, BLOCKS, PROTOCOL, CHANNELS, PEER_CHANNELS];
const KERNEL: &str = "NCCL_SYM_KERNEL";
const BLOCKS: &str = "NCCL_SYM_CTAS";
const PROTOCOL: &str = "NCCL_PROTO";
const CHANNELS: &str = "NCCL_MIN_CTAS";
const PEER_CHANNELS: &str = "NCCL_MIN_P2P_NCHANNELS";

/// NCCL's kernels for windows that need neither multicast nor a network.
const KERNELS: [(&str, Op); 7] = [
    ("AllReduce_RSxLD_AGxST", Op::AllReduce),
    ("AllReduce_AGxLL_R", Op::AllReduce),
    ("AllGather_ST", Op::AllGather),
    ("AllGather_LL", Op::AllGather),
    ("ReduceScatter_LD", Op::ReduceScatter),
    ("ReduceScatter_LL", Op::ReduceScatter),
    ("AlltoAll_LL", Op::AllToAll),
];

#[derive(Serialize, Deserialize)]
pub struct Setting {
    pub variables: Vec<(String, String)>,
    /// The operations that it affects.
    pub ops: Vec<Op>,
}

impl Setting {
    pub fn all(ranks: u32) -> Vec<Self> {
        let budget = &*block_budget(ranks).to_string();
        let of = |ops: &[Op], variables: &[(&str, &str)]| Self {
            variables: variables.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())).collect(),
            ops: ops.to_vec(),
        };
        let mut all = vec![
            of(&Op::ALL, &[]),
            of(&[Op::AllReduce, Op::AllGather, Op::ReduceScatter], &[(BLOCKS, "4")]),
            of(&[Op::AllReduce], &[(BLOCKS, budget)]),
            of(
                &[Op::Broadcast, Op::Reduce, Op::AllToAll, Op::Gather, Op::Scatter],
                &[(CHANNELS, budget), (PEER_CHANNELS, budget)],
            ),
        ];
        all.extend(
            ["LL", "LL128", "Simple"]
                .map(|name| of(&[Op::Broadcast, Op::Reduce], &[(PROTOCOL, name), (CHANNELS, budget)])),
        );
        for (name, op) in KERNELS {
            all.extend([of(&[op], &[(KERNEL, name)]), of(&[op], &[(KERNEL, name), (BLOCKS, budget)])]);
            all.extend((op == Op::AllReduce).then(|| of(&[op], &[(KERNEL, name), (BLOCKS, "4")])));
        }
        all
    }

    pub fn is_default(&self) -> bool {
        self.variables.is_empty()
    }

    /// Whether it demands what NCCL may not have for a call.
    pub fn can_be_refused(&self) -> bool {
        self.variables.iter().any(|(name, _)| name == KERNEL || name == PROTOCOL)
    }

    /// The packet kernels are several times slower than the best by 16 MiB, and would take minutes beyond.
    pub fn largest(&self) -> usize {
        let sends_packets = |value: &str| value.contains("LL") && value != "LL128";
        if self.variables.iter().any(|(_, value)| sends_packets(value)) { 16 << 20 } else { LARGEST }
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("windows")?;
        self.variables.iter().try_for_each(|(name, value)| write!(f, " {name}={value}"))
    }
}
