//! What a caller states about a mixture of experts.

use symfuse_host::{Result, SetUp, require};
use symfuse_kernels::ElementType;
use symfuse_moe_kernels::{MAX_EXPERTS, MAX_TOP_K};

use crate::grid::GridOptions;

/// Kernels number routes and a row's bytes in 32 bits.
const MAX_ROUTES: u64 = 1 << 30;
const MAX_HIDDEN: usize = 1 << 28;
const MAX_ALIGNMENT: usize = 1 << 16;

/// The sizes of a layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// The most tokens that one rank has in a call.
    pub max_tokens: usize,
    /// The elements in a token.
    pub hidden: usize,
    /// The experts of all ranks together, up to [`MAX_EXPERTS`].
    pub experts: usize,
    /// How many of them a token picks, up to [`MAX_TOP_K`].
    pub top_k: usize,
}

/// How a rank receives its rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// A row for each token of each rank, with its routes. The experts apply the weights, and add a row's results up.
    ByRank,
    /// A row for each route, grouped by expert as for a grouped GEMM. The combine applies the weights.
    ByExpert,
}

impl Layout {
    pub(crate) fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }

    const NAMES: [&str; 2] = ["by rank", "by expert"];
}

/// The settings of a [`Moe`](crate::Moe). All ranks pass the same.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct MoeOptions {
    pub(crate) shape: Shape,
    pub(crate) layout: Layout,
    pub(crate) element: ElementType,
    pub(crate) alignment: usize,
    pub(crate) grid: GridOptions,
}

impl MoeOptions {
    /// For tokens of `bf16`.
    pub fn new(shape: Shape, layout: Layout) -> Self {
        Self { shape, layout, element: ElementType::Bf16, alignment: 1, grid: GridOptions::default() }
    }

    /// The type of the tokens and of the experts' results: `f32`, `f16` or `bf16`.
    pub fn element(self, element: ElementType) -> Self {
        Self { element, ..self }
    }

    /// By expert, every expert's rows start at a multiple of this many, as a GEMM's tiles may need.
    pub fn alignment(self, rows: usize) -> Self {
        Self { alignment: rows, ..self }
    }

    /// Launches this many blocks on each rank, whatever the size.
    pub fn blocks(self, blocks: u32) -> Self {
        Self { grid: GridOptions { blocks: Some(blocks), ..self.grid }, ..self }
    }

    /// Launches no more than this many, and so leaves multiprocessors to other work. [`blocks`](Self::blocks) overrides it.
    pub fn max_blocks(self, blocks: u32) -> Self {
        Self { grid: GridOptions { max_blocks: Some(blocks), ..self.grid }, ..self }
    }

    /// The threads of a block: whole warps, up to 512.
    pub fn block_threads(self, threads: u32) -> Self {
        Self { grid: GridOptions { threads: Some(threads), ..self.grid }, ..self }
    }

    /// Whether a token may have more than two rows.
    pub(crate) fn has_many_copies(&self, ranks: u32) -> bool {
        self.shape.top_k > 2 && (ranks > 2 || self.layout == Layout::ByExpert)
    }

    /// Checks them, and compares them with the other ranks'.
    pub(crate) fn agree(&self, set_up: SetUp<'_>, ranks: u32) -> Result<()> {
        let Shape { max_tokens, hidden, experts, top_k } = self.shape;
        set_up.all_succeed(self.check(ranks))?;
        for (name, value) in [
            ("`max_tokens`", max_tokens),
            ("`hidden`", hidden),
            ("`experts`", experts),
            ("`top_k`", top_k),
            ("the alignment", self.alignment),
        ] {
            set_up.agree(name, Ok(value as u64))?;
        }
        set_up.agree_on_one_of("the layout", self.layout as usize, &Layout::NAMES)?;
        set_up.agree_on_one_of("the element type", self.element as usize, &ElementType::ALL.map(ElementType::name))
    }

    fn check(&self, ranks: u32) -> Result<()> {
        let Self { shape: Shape { max_tokens, hidden, experts, top_k }, element, alignment, .. } = *self;
        let most_tokens = (MAX_ROUTES / u64::from(ranks) / top_k.max(1) as u64) as usize;
        for (name, value, limit) in [
            ("hidden", hidden, MAX_HIDDEN),
            ("experts", experts, MAX_EXPERTS as usize),
            ("top_k", top_k, MAX_TOP_K as usize),
            ("max_tokens", max_tokens, most_tokens),
            ("alignment", alignment, MAX_ALIGNMENT),
        ] {
            require!((1..=limit).contains(&value), "`{name}` is {value}; it must be from 1 to {limit}");
        }
        require!(
            matches!(element, ElementType::F32 | ElementType::F16 | ElementType::Bf16),
            "the element type is {}; state f32, f16 or bf16, as the experts' results are. Quantised tokens then fit too",
            element.name(),
        );
        require!(
            alignment == 1 || self.layout == Layout::ByExpert,
            "an alignment of {alignment} is for rows that are grouped by expert; leave it out, or change the layout"
        );
        Ok(())
    }
}
