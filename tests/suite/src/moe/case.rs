//! What a test of a layer varies, and the values that follow from it. Every rank can work out every other's.

use fastrand::Rng;
use symfuse::kernels::ElementType;
use symfuse::moe::{Layout, Shape};
use symfuse::{bf16, f16};
use symfuse_support::moe::{Pattern, Routing, SCALE_GROUP, Token, quantise};

pub const LAYOUTS: [Layout; 2] = [Layout::ByRank, Layout::ByExpert];
pub const WAYS: [Way; 3] = [Way::Windows, Way::Plain, Way::Split];
pub const ELEMENTS: [ElementType; 3] = [ElementType::F32, ElementType::F16, ElementType::Bf16];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// The rows and the results are in a window, so by rank they move directly.
    Windows,
    Plain,
    /// Plain buffers, with a call for each half.
    Split,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Payload {
    Unchanged,
    Quantise,
    Quantised,
    /// Quantised, with this many scales for each token.
    WithScales(usize),
}

#[derive(Clone, Debug)]
pub struct Case {
    pub routing: Routing,
    pub way: Way,
    pub payload: Payload,
    /// That of the tokens, in place of `hidden`.
    pub width: Option<usize>,
    /// The results' type and width, in place of the options'.
    pub results: Option<(ElementType, usize)>,
    /// The rows for each rank, or by expert in all, in place of the most.
    pub room: Option<usize>,
    /// That of the options.
    pub alignment: usize,
    pub id_type: ElementType,
    pub has_weights: bool,
    /// How many elements every buffer is out of line. Plain ones are by one more on each rank.
    pub shift: usize,
    /// Every element of the result for a token's pick, in place of random ones.
    pub term: Option<fn(Token, usize) -> f32>,
    pub seed: u64,
}

/// A token's elements and scales.
pub struct Row {
    pub bytes: Vec<u8>,
    pub scales: Vec<u8>,
}

impl Case {
    /// `tokens` has each rank's number of them.
    pub fn new(shape: Shape, tokens: &[usize], pattern: Pattern, way: Way, seed: u64) -> Self {
        Self {
            routing: Routing::random(pattern, shape.experts, shape.top_k, tokens, &mut Rng::with_seed(seed)),
            way,
            payload: Payload::Unchanged,
            width: None,
            results: None,
            room: None,
            alignment: 1,
            id_type: ElementType::I32,
            has_weights: true,
            shift: 0,
            term: None,
            seed,
        }
    }

    /// Uniform routes, of which one in five is dropped.
    pub fn usual(shape: Shape, tokens: &[usize], way: Way, seed: u64) -> Self {
        let case = Self::new(shape, tokens, Pattern::Uniform, way, seed);
        Self { routing: case.routing.dropping(0.2, &mut Rng::with_seed(!seed)), ..case }
    }

    fn rng_for(&self, token: Token, stream: usize) -> Rng {
        Rng::with_seed(self.seed << 40 ^ (token.rank << 32 | token.index << 8 | stream) as u64).fork()
    }

    pub fn scales_in(&self, width: usize) -> usize {
        match self.payload {
            Payload::Unchanged => 0,
            Payload::Quantise | Payload::Quantised => width.div_ceil(SCALE_GROUP),
            Payload::WithScales(count) => count,
        }
    }

    /// A token of `width` elements as it is sent, and as it arrives. Unless it is to be quantised it has any bits, NaNs' too.
    pub fn token(&self, token: Token, element: ElementType, width: usize) -> [Row; 2] {
        let mut rng = self.rng_for(token, 0);
        if self.payload != Payload::Quantise {
            let mut random = |count: usize| Vec::from_iter((0..count).map(|_| rng.u8(..)));
            let (bytes, scales) = (random(width * element.bytes()), random(4 * self.scales_in(width)));
            return [Row { bytes: bytes.clone(), scales: scales.clone() }, Row { bytes, scales }];
        }
        // Two of these have the least scale, and a group's values reach down to e4m3's subnormals.
        let sizes =
            Vec::from_iter((0..self.scales_in(width)).map(|_| [0.0, 1e-37, 1e-3, 1.0, 7.0, 3e4][rng.usize(..6)]));
        let mut value =
            |index: usize| (2.0 * rng.f32() - 1.0) * sizes[index / SCALE_GROUP] / (1 << rng.u32(..18)) as f32;
        let values = Vec::from_iter((0..width).map(|index| rounded(element, value(index))));
        let (bytes, scales) = quantise(&values);
        [
            Row { bytes: encode(element, &values), scales: Vec::new() },
            Row { bytes, scales: encode(ElementType::F32, &scales) },
        ]
    }

    /// What the experts make of a token's `pick`. By rank that is its first pick on their rank.
    pub fn result(&self, token: Token, pick: usize, element: ElementType, width: usize) -> Vec<f32> {
        let mut rng = self.rng_for(token, 1 + pick);
        let mut value = || self.term.map_or_else(|| 4.0 * rng.f32() - 2.0, |term| term(token, pick));
        (0..width).map(|_| rounded(element, value())).collect()
    }

    /// All but the routes, for a message.
    pub fn describe(&self) -> String {
        let Self { way, payload, width, results, room, id_type, has_weights, shift, seed, .. } = self;
        let tokens = Vec::from_iter((0..self.routing.ranks()).map(|rank| self.routing.tokens_of(rank).len()));
        format!(
            "{way:?} with {tokens:?} tokens, {payload:?}, width {width:?}, results {results:?}, room {room:?}, \
             {id_type:?} ids, weights {has_weights}, shift {shift}, seed {seed}"
        )
    }
}

fn rounded(element: ElementType, value: f32) -> f32 {
    match element {
        ElementType::F16 => f16::from_f32(value).to_f32(),
        ElementType::Bf16 => bf16::from_f32(value).to_f32(),
        _ => value,
    }
}

/// Rounds each value once.
pub fn encode(element: ElementType, values: &[f32]) -> Vec<u8> {
    match element {
        ElementType::F16 => values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect(),
        ElementType::Bf16 => values.iter().flat_map(|&value| bf16::from_f32(value).to_le_bytes()).collect(),
        _ => bytemuck::cast_slice(values).to_vec(),
    }
}
