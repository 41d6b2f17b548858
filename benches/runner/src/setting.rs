//! The ways to tune NCCL on windows.

use std::{fmt, slice};

use serde::{Deserialize, Serialize};

use crate::collectives::{LARGEST, block_budget};
use crate::shapes::Op;

/// NCCL's kernels for windows that need neither multicast nor a network.
static KERNELS: [(&str, Op); 7] = [
    ("AllReduce_RSxLD_AGxST", Op::AllReduce),
    ("AllReduce_AGxLL_R", Op::AllReduce),
    ("AllGather_ST", Op::AllGather),
    ("AllGather_LL", Op::AllGather),
    ("ReduceScatter_LD", Op::ReduceScatter),
    ("ReduceScatter_LL", Op::ReduceScatter),
    ("AlltoAll_LL", Op::AllToAll),
];

#[derive(Default, PartialEq, Serialize, Deserialize)]
pub struct Setting {
    kernel: Option<String>,
    blocks: Option<u32>,
}

impl Setting {
    pub fn all(ranks: u32) -> impl Iterator<Item = Self> {
        [None].into_iter().chain(KERNELS.map(Some)).flat_map(move |kernel| {
            let tries_few = kernel.is_none_or(|(_, op)| op == Op::AllReduce);
            let blocks = [None, Some(block_budget(ranks))].into_iter().chain(tries_few.then_some(Some(4)));
            blocks.map(move |blocks| Self { kernel: kernel.map(|(name, _)| name.to_owned()), blocks })
        })
    }

    /// The operations that it affects. The default setting is for all.
    pub fn ops(&self) -> &'static [Op] {
        match KERNELS.iter().find(|(name, _)| self.kernel.as_deref() == Some(name)) {
            Some((_, op)) => slice::from_ref(op),
            None if self.blocks.is_some() => &[Op::AllReduce, Op::AllGather, Op::ReduceScatter, Op::AllToAll],
            None => &Op::ALL,
        }
    }

    pub fn names_a_kernel(&self) -> bool {
        self.kernel.is_some()
    }

    /// The packet kernels are several times slower than the best by 16 MiB, and would take minutes beyond.
    pub fn largest(&self) -> usize {
        if self.kernel.as_ref().is_some_and(|name| name.contains("LL")) { 16 << 20 } else { LARGEST }
    }

    pub fn variables(&self) -> [(&'static str, Option<String>); 2] {
        [("NCCL_SYM_KERNEL", self.kernel.clone()), ("NCCL_SYM_CTAS", self.blocks.map(|blocks| blocks.to_string()))]
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("windows")?;
        self.variables()
            .into_iter()
            .try_for_each(|(name, value)| value.map_or(Ok(()), |value| write!(f, " {name}={value}")))
    }
}
