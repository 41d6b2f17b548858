//! The flags for a mixture of experts.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use symfuse::moe::{Layout, MAX_EXPERTS, MAX_TOP_K, MoeOptions, Shape};
use symfuse::{ElementType, World};
use symfuse_support::moe::Pattern;

use crate::bench::batches::{largest, token_counts};
use crate::bench::machine::{Footprint, Json, Placement, Registration};
use crate::bench::values::{Named, count, one_of};

const LAYOUTS: &[Named<Layout>] = &[("by-rank", Layout::ByRank), ("by-expert", Layout::ByExpert)];
const ELEMENTS: &[Named<ElementType>] =
    &[("half", ElementType::F16), ("bfloat16", ElementType::Bf16), ("float", ElementType::F32)];
/// The ids, weights and places of a route, in a rank's buffers and in both banks of its inbox.
const ROUTE_BYTES: u128 = 32;

#[derive(clap::Args)]
pub struct Args {
    /// The numbers of tokens on each rank [default: powers of two up to 2048, or up to 4 on the CPU]
    #[arg(long, value_name = "N,..", value_delimiter = ',', value_parser = count(u32::MAX))]
    tokens: Vec<u32>,

    /// The hidden sizes
    #[arg(long, value_name = "N,..", value_delimiter = ',', default_value = "7168", value_parser = count(u32::MAX))]
    hidden: Vec<u32>,

    /// The numbers of experts, on all ranks together
    #[arg(long, value_name = "N,..", value_delimiter = ',', default_value = "256", value_parser = count(MAX_EXPERTS))]
    experts: Vec<u32>,

    /// How many of them a token picks
    #[arg(long, value_name = "N,..", value_delimiter = ',', default_value = "8", value_parser = count(MAX_TOP_K))]
    top_k: Vec<u32>,

    /// How a rank receives its rows
    #[arg(long, default_value = "by-rank", value_parser = one_of(LAYOUTS))]
    pub layout: Named<Layout>,

    /// How the tokens pick their experts
    #[arg(long, default_value = "uniform")]
    pub routing: Pattern,

    /// The element type
    #[arg(short = 'd', long = "datatype", value_name = "TYPE", default_value = "bfloat16", value_parser = one_of(ELEMENTS))]
    pub element: Named<ElementType>,

    /// Quantise the tokens on their way to the experts, with a scale for each 128 elements
    #[arg(long)]
    pub fp8: bool,

    #[command(flatten)]
    registration: Registration,

    /// Blocks per rank [default: by size]
    #[arg(short = 'V', long, alias = "device_cta_count", value_name = "N", value_parser = count(4096))]
    pub blocks: Option<u32>,

    /// Threads per block, in whole warps [default: 512, or 64 on the CPU]
    #[arg(long, value_name = "N", value_parser = count(512))]
    pub block_threads: Option<u32>,

    #[command(flatten)]
    pub placement: Placement,

    #[command(flatten)]
    pub json: Json,
}

impl Args {
    /// Refuses flags that contradict each other or themselves.
    pub fn validate(&self) -> Result<()> {
        let Self { tokens, hidden, experts, top_k, .. } = self;
        for (flag, values) in [("--tokens", tokens), ("--hidden", hidden), ("--experts", experts), ("--top-k", top_k)] {
            let mut seen = BTreeSet::new();
            if let Some(value) = values.iter().find(|&value| !seen.insert(value)) {
                bail!("{flag} has {value} twice; give each value once");
            }
        }
        let (picks, fewest) = (largest(top_k), experts.iter().copied().min().unwrap_or(1));
        ensure!(
            picks <= fewest.into(),
            "--top-k is {picks} and --experts is {fewest}; a token picks an expert only once, so lower --top-k"
        );
        let threads = self.block_threads.unwrap_or(32);
        ensure!(threads.is_multiple_of(32), "--block-threads is {threads}; give a multiple of 32");
        Ok(())
    }

    pub fn is_by_expert(&self) -> bool {
        self.layout.1 == Layout::ByExpert
    }

    /// By expert no peer touches a rank's buffers, so windows would change nothing.
    pub fn has_windows(&self) -> bool {
        !self.registration.is_staged() && !self.is_by_expert()
    }

    /// By expert it is the mean over the ranks.
    pub fn footprint(&self) -> Footprint {
        let (tokens, top_k) = (largest(&self.tokens), largest(&self.top_k));
        let (slots, row) = (tokens * u128::from(self.placement.ranks()), largest(&self.hidden));
        let (bytes, routes) = (self.element.1.bytes() as u128, slots * top_k * ROUTE_BYTES);
        let rows = if self.is_by_expert() { tokens * top_k } else { slots };
        let copies = (2 * tokens * bytes + rows * (bytes + u128::from(self.fp8))) * row + routes;
        let inbox = 2 * slots.max(rows) * row * bytes;
        Footprint { flags: "--tokens, --hidden or --ranks", buffers: copies + inbox, copies, per_process: 0 }
    }

    /// Every combination of the lists, with the tokens changing first.
    pub fn shapes(&self, world: &World) -> Vec<Shape> {
        let (mut shapes, token_counts) = (Vec::new(), token_counts(&self.tokens, 2048, world));
        for &experts in &self.experts {
            for &top_k in &self.top_k {
                for &hidden in &self.hidden {
                    let [experts, top_k, hidden] = [experts, top_k, hidden].map(|size| size as usize);
                    let shape = |&tokens: &u32| Shape { max_tokens: tokens as usize, hidden, experts, top_k };
                    shapes.extend(token_counts.iter().map(shape));
                }
            }
        }
        shapes
    }

    pub fn options(&self, shape: Shape) -> MoeOptions {
        let options = MoeOptions::new(shape, self.layout.1).element(self.element.1);
        let options = self.block_threads.into_iter().fold(options, MoeOptions::block_threads);
        self.blocks.into_iter().fold(options, MoeOptions::blocks)
    }
}
