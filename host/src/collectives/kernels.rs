//! The ready-made kernels of one rank, each loaded when it is first needed.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use symfuse_fused::rms_norm::{self, Norm};
use symfuse_fused::scaled_sum::{self, ScaledSum};
use symfuse_kernels::Kernel;
use symfuse_kernels::entries::{self, Parts, Pull, Push};

use super::operator::Reduction;
use crate::rank::Rank;
use crate::sync::lock;
use crate::{Args, Error, FUSED_PTX, Function, Ptx, READY_MADE_PTX, Result};

/// What an entry's name is made of.
type Name = (&'static str, &'static str, &'static str);

/// The entries that have one list of parameters.
struct Family<A: 'static> {
    entries: &'static [&'static [Kernel<A>]],
    ptx: Ptx,
    loaded: Mutex<HashMap<Name, Arc<Function<A>>>>,
}

pub(super) struct Kernels {
    rank: Arc<Rank>,
    /// The caller's block size, which may be above the entries' own bound.
    threads: Option<u32>,
    pulls: Family<(Pull,)>,
    pushes: Family<(Push,)>,
    parts: Family<(Parts, u64)>,
    norms: Family<(Norm,)>,
    scaled_sums: Family<(ScaledSum,)>,
}

impl Kernels {
    pub fn new(rank: Arc<Rank>, threads: Option<u32>) -> Self {
        fn family<A>(entries: &'static [&'static [Kernel<A>]], ptx: Ptx) -> Family<A> {
            Family { entries, ptx, loaded: Mutex::default() }
        }
        Self {
            rank,
            threads,
            pulls: family(entries::PULLS, READY_MADE_PTX),
            pushes: family(entries::PUSHES, READY_MADE_PTX),
            parts: family(entries::PARTS, READY_MADE_PTX),
            norms: family(&[rms_norm::ENTRIES], FUSED_PTX),
            scaled_sums: family(&[scaled_sum::ENTRIES], FUSED_PTX),
        }
    }

    pub fn pull(&self, reduction: Reduction, multimem: bool) -> Result<Arc<Function<(Pull,)>>> {
        self.get(&self.pulls, (if multimem { "multimem" } else { "pull" }, reduction.op.name(), reduction.element.name))
    }

    /// With no reduction, the exchange.
    pub fn push(&self, reduction: Option<Reduction>) -> Result<Arc<Function<(Push,)>>> {
        self.get(&self.pushes, reduction.map_or(("push", "copy", "u8"), |by| ("push", by.op.name(), by.element.name)))
    }

    pub fn copy(&self) -> Result<Arc<Function<(Parts, u64)>>> {
        self.get(&self.parts, ("parts", "copy", "u8"))
    }

    pub fn scale(&self, element: &'static str) -> Result<Arc<Function<(Parts, u64)>>> {
        self.get(&self.parts, ("parts", "scale", element))
    }

    pub fn divide(&self, element: &'static str) -> Result<Arc<Function<(Parts, u64)>>> {
        self.get(&self.parts, ("parts", "divide", element))
    }

    pub fn norm(&self, route: &'static str, aligned: bool, element: &'static str) -> Result<Arc<Function<(Norm,)>>> {
        self.load(&self.norms, (route, if aligned { "aligned_rms_norm" } else { "rms_norm" }, element), None)
    }

    pub fn scaled_sum(&self, from: &'static str, to: &'static str) -> Result<Arc<Function<(ScaledSum,)>>> {
        self.load(&self.scaled_sums, ("scaled_sum", from, to), None)
    }

    fn get<A: Args>(&self, family: &Family<A>, name: Name) -> Result<Arc<Function<A>>> {
        self.load(family, name, self.threads)
    }

    fn load<A: Args>(&self, family: &Family<A>, name: Name, threads: Option<u32>) -> Result<Arc<Function<A>>> {
        let mut loaded = lock(&family.loaded);
        if let Some(function) = loaded.get(&name) {
            return Ok(function.clone());
        }
        let (kind, op, element) = name;
        // Wrapping sums and products have the same bits whatever the sign, so they share kernels.
        let shared = if matches!(op, "sum" | "product" | "scale") { &element.replace('i', "u") } else { element };
        let entry = format!("symfuse_{kind}_{op}_{shared}");
        let kernel = entries::find(family.entries, &entry).ok_or_else(|| {
            Error::Unsupported(match (kind, op) {
                ("multimem", "sum") => format!("the switch cannot add {element}; use the LSA algorithm"),
                ("multimem", _) => "the switch only sums; use the LSA algorithm".to_owned(),
                _ => format!("there is no kernel `{entry}`; use a wider type"),
            })
        })?;
        let bound = threads.filter(|&threads| Some(threads) > kernel.max_threads());
        let function = Function::load_between_collectives(&self.rank, kernel, family.ptx, bound)?;
        Ok(loaded.entry(name).or_insert(Arc::new(function)).clone())
    }
}
