//! What was measured, as `results.json` holds it.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use symfuse_harness::timing::Micros;
use symfuse_support::operation::Kind;

use crate::cases::{Cell, Contender, Layer, LayerContender, Layout, Message, MoeContender, Primitive};

/// The format's. A file that states none has the first.
const VERSION: u64 = 1;

#[derive(Default, Serialize, Deserialize)]
pub struct Results {
    pub card: String,
    pub nccl: String,
    #[serde(rename = "blocks")]
    pub primitives: Vec<PrimitiveCall>,
    pub collectives: Vec<CollectiveCall>,
    /// The host's time to enqueue one call.
    pub enqueues: Vec<CollectiveCall>,
    pub ceilings: Vec<Ceiling>,
    pub first_call_seconds: Option<f64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub signals: Vec<SignalTrip>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub inference: Vec<LayerCall>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub moe: Vec<RoundTrip>,
}

/// A line that the program `moe` prints: a dispatch and a combine, or the copy.
#[derive(Serialize, Deserialize)]
pub struct RoundTrip {
    pub ranks: u32,
    /// On each rank.
    pub tokens: usize,
    pub contender: MoeContender,
    /// Zero if the contender has chosen.
    pub blocks: u32,
    /// Read plus written.
    pub bytes: u64,
    pub micros: Micros,
}

/// A line that the program `inference` prints.
#[derive(Serialize, Deserialize)]
pub struct LayerCall {
    #[serde(flatten)]
    pub layer: Layer,
    pub contender: LayerContender,
    /// Behind the kernel that writes its input, less that `producer`'s own time.
    pub micros: Micros,
    pub producer: f64,
    pub back_to_back: f64,
}

/// A signal's one-way time between two ranks, and that of the same exchange in C++.
#[derive(Serialize, Deserialize)]
pub struct SignalTrip {
    /// Otherwise it is added to.
    pub is_set: bool,
    pub symfuse: Micros,
    pub atomic_ref: Micros,
}

#[derive(Serialize, Deserialize)]
pub struct PrimitiveCall {
    pub cell: Cell,
    pub kernel: Primitive,
    /// Read plus written.
    pub bytes: u64,
    pub micros: Micros,
}

#[derive(Serialize, Deserialize)]
pub struct CollectiveCall {
    pub message: Message,
    pub contender: Contender,
    /// The algorithm, grid or environment.
    pub setting: String,
    pub micros: Micros,
}

/// The limits of the card, with this many ranks.
#[derive(Serialize, Deserialize)]
pub struct Ceiling {
    pub ranks: u32,
    /// The driver's copy of the largest message, for one rank.
    pub copy: Micros,
    /// An empty kernel on every rank.
    pub launch: Micros,
}

impl PrimitiveCall {
    pub fn gigabytes_per_second(&self) -> f64 {
        self.bytes as f64 / self.micros.median / 1e3
    }
}

impl RoundTrip {
    pub fn gigabytes_per_second(&self) -> f64 {
        self.bytes as f64 / self.micros.median / 1e3
    }
}

impl Results {
    pub fn from_json(text: &str) -> Result<Self> {
        let document: Value = serde_json::from_str(text)?;
        let version = document.get("version").cloned().unwrap_or(1.into());
        ensure!(version == VERSION, "its format has version {version}, and this program reads {VERSION}");
        Ok(serde_json::from_value(document)?)
    }

    pub fn to_json(&self) -> Result<String> {
        let mut document = serde_json::to_value(self)?;
        document["version"] = VERSION.into();
        Ok(format!("{document:#}"))
    }

    pub fn add(&mut self, other: Self) {
        (self.card, self.nccl) = (other.card, other.nccl);
        self.primitives.extend(other.primitives);
        self.collectives.extend(other.collectives);
        self.enqueues.extend(other.enqueues);
        self.ceilings.extend(other.ceilings);
        self.signals.extend(other.signals);
        self.inference.extend(other.inference);
        self.moe.extend(other.moe);
        self.first_call_seconds = self.first_call_seconds.or(other.first_call_seconds);
    }

    pub fn has(&self, layout: Layout) -> bool {
        self.primitives.iter().any(|call| call.cell.layout == layout)
    }

    /// The best GB/s of any of `kernels`, or NaN if none was measured.
    pub fn rate(&self, cell: Cell, kernels: &[Primitive]) -> f64 {
        let calls = self.primitives.iter().filter(|call| call.cell == cell && kernels.contains(&call.kernel));
        calls.map(PrimitiveCall::gigabytes_per_second).fold(f64::NAN, f64::max)
    }

    pub fn time(&self, message: Message, contender: Contender) -> f64 {
        best_time(&self.collectives, message, contender)
    }

    /// The calls of symfuse with its default options.
    pub fn ours(&self, op: Kind) -> impl Iterator<Item = &CollectiveCall> {
        self.collectives.iter().filter(move |call| (call.contender, call.message.op) == (Contender::Symfuse, op))
    }

    /// Those of their messages that `keep` takes.
    pub fn messages(&self, op: Kind, keep: impl Fn(&Message) -> bool) -> impl Iterator<Item = Message> {
        self.ours(op).map(|call| call.message).filter(keep)
    }
}

/// The time at the contender's best setting, or NaN if it was not measured.
pub fn best_time(calls: &[CollectiveCall], message: Message, contender: Contender) -> f64 {
    let counts = |timed| timed == contender || (timed, contender) == (Contender::NcclPlain, Contender::Nccl);
    let calls = calls.iter().filter(|call| call.message == message && counts(call.contender));
    calls.map(|call| call.micros.median).fold(f64::NAN, f64::min)
}
