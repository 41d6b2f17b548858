//! One rank's dispatch and combine for a [`Case`]: the buffers, the calls, and what those must leave.
//!
//! The experts' results are made up beforehand, so no step of the host comes between the two calls.

use symfuse::kernels::ElementType::{self, E4m3, F32, I32};
use symfuse::moe::{Layout, Moe, Received, Results, Routes, Tokens};
use symfuse::{F8E4M3, Result, bf16, f16};
use symfuse_support::moe::{Delivery, Route, Token, combine};

use super::case::{Case, Payload, Way, encode};
use super::memory::{Memory, Part, Region};

/// Evaluates `$body` with `$type` as the type of a part's elements.
macro_rules! typed {
    ($part:expr, $type:ident => $body:expr) => {
        typed!($part, $type => $body, F32: f32, F16: f16, Bf16: bf16, E4m3: F8E4M3)
    };
    ($part:expr, $type:ident => $body:expr, $($name:ident: $each:ty),*) => {
        match $part.element {
            $(ElementType::$name => {
                type $type = $each;
                $body
            })*
            other => unreachable!("no test has rows of {other:?}"),
        }
    };
}

#[derive(Clone)]
pub struct Layer<'a> {
    pub moe: &'a Moe,
    pub case: Case,
    pub layout: Layout,
    pub rank: usize,
    pub delivery: Delivery,
    pub tokens: Part,
    pub scales: Part,
    pub ids: Part,
    pub weights: Part,
    pub rows: Part,
    pub row_scales: Part,
    pub row_weights: Part,
    /// By rank the `row_ids`, and by expert the `origins`.
    pub labels: Part,
    pub counts: Part,
    pub offsets: Part,
    pub results: Part,
    pub output: Part,
}

impl<'a> Layer<'a> {
    /// Reserves the buffers, and puts the inputs into the model.
    pub fn plan(memory: &mut Memory<'_>, moe: &'a Moe, case: Case) -> Self {
        let (shape, layout, rank, routing) = (moe.shape(), moe.layout(), memory.comm.rank() as usize, &case.routing);
        let by_expert = |rank| routing.by_expert(rank, shape.max_tokens, case.alignment);
        let (delivery, rows, labels) = match layout {
            Layout::ByRank => {
                let delivery = routing.by_rank(rank, case.room.unwrap_or(shape.max_tokens));
                let (rows, labels) = (delivery.rows.len(), delivery.labels.len());
                (delivery, rows, labels)
            }
            Layout::ByExpert => {
                let most_needed = || (0..routing.ranks()).map(|rank| by_expert(rank).rows.len()).max().unwrap();
                let rows = case.room.unwrap_or(if case.way == Way::Windows { most_needed() } else { moe.max_rows() });
                (by_expert(rank), rows, rows)
            }
        };

        let (tokens, width) = (routing.tokens_of(rank).len(), case.width.unwrap_or(shape.hidden));
        let (sent, arrived) = match case.payload {
            Payload::Unchanged => (moe.element(), moe.element()),
            Payload::Quantise => (moe.element(), E4m3),
            Payload::Quantised | Payload::WithScales(_) => (E4m3, E4m3),
        };
        let (summed, summed_width) = case.results.unwrap_or((moe.element(), shape.hidden));
        let (own, shared) = (Region::Plain, if case.way == Way::Windows { Region::Window } else { Region::Plain });
        let mut reserve = |name, region, element, len| {
            let shift = if region == own && case.shift > 0 { case.shift + rank } else { case.shift };
            memory.reserve(name, region, element, len, shift)
        };
        let layer = Self {
            tokens: reserve("tokens", own, sent, tokens * width),
            scales: reserve("scales", own, F32, tokens * case.scales_in(width)),
            ids: reserve("ids", own, case.id_type, tokens * shape.top_k),
            weights: reserve("weights", own, F32, tokens * shape.top_k),
            rows: reserve("rows", shared, arrived, rows * width),
            row_scales: reserve("row_scales", shared, F32, rows * case.scales_in(width)),
            row_weights: reserve("row_weights", shared, F32, labels),
            labels: reserve("labels", shared, I32, labels),
            counts: reserve("counts", own, I32, delivery.counts.len()),
            offsets: reserve("offsets", own, I32, delivery.offsets.len()),
            results: reserve("results", shared, summed, rows * summed_width),
            output: reserve("output", own, summed, tokens * summed_width),
            moe,
            layout,
            rank,
            delivery,
            case,
        };
        layer.set_inputs(memory);
        layer
    }

    fn width(&self) -> usize {
        self.case.width.unwrap_or(self.moe.shape().hidden)
    }

    fn summed_width(&self) -> usize {
        self.case.results.map_or(self.moe.shape().hidden, |(_, width)| width)
    }

    fn filled_rows(&self) -> impl Iterator<Item = (usize, Token)> {
        self.delivery.rows.iter().enumerate().filter_map(|(row, token)| Some((row, (*token)?)))
    }

    fn result(&self, token: Token, pick: usize) -> Vec<f32> {
        self.case.result(token, pick, self.results.element, self.summed_width())
    }

    fn first_pick_on(&self, token: Token, rank: usize) -> usize {
        self.case.routing.routes(token).find(|route| route.owner == rank).unwrap().pick
    }

    fn set_inputs(&self, memory: &mut Memory<'_>) {
        let (routing, width, summed_width) = (&self.case.routing, self.width(), self.summed_width());
        for token in routing.tokens_of(self.rank) {
            let [sent, _] = self.case.token(token, self.tokens.element, width);
            memory.set(self.tokens, token.index * width, &sent.bytes);
            memory.set(self.scales, token.index * self.case.scales_in(width), &sent.scales);
        }
        memory.set_integers(self.ids, 0, routing.ids[self.rank].iter().map(|&id| id.into()));
        memory.set(self.weights, 0, &routing.weights[self.rank]);
        // A test may give too little room.
        for (row, token) in self.filled_rows().take_while(|(row, _)| row * summed_width < self.results.len) {
            let pick = match self.layout {
                Layout::ByRank => self.first_pick_on(token, self.rank),
                Layout::ByExpert => self.delivery.labels[row] as usize % routing.top_k,
            };
            memory.set(self.results, row * summed_width, &encode(self.results.element, &self.result(token, pick)));
        }
    }

    /// Brings the model to after the dispatch.
    pub fn expect_rows(&self, memory: &mut Memory<'_>) {
        let (Delivery { labels, weights, counts, offsets, .. }, width) = (&self.delivery, self.width());
        for (row, token) in self.filled_rows() {
            let [_, arrived] = self.case.token(token, self.tokens.element, width);
            memory.set(self.rows, row * width, &arrived.bytes);
            memory.set(self.row_scales, row * self.case.scales_in(width), &arrived.scales);
        }
        for (part, values) in [(self.labels, labels), (self.counts, counts), (self.offsets, offsets)] {
            memory.set(part, 0, values);
        }
        if self.case.has_weights {
            memory.set(self.row_weights, 0, weights);
        }
    }

    /// The same for a dispatch that has failed before it wrote a row.
    pub fn expect_no_rows(&self, memory: &mut Memory<'_>) {
        match self.layout {
            Layout::ByRank => memory.poison(self.labels),
            Layout::ByExpert => [self.counts, self.offsets].into_iter().for_each(|part| memory.poison(part)),
        }
    }

    /// Brings it to after the combine.
    pub fn expect_sums(&self, memory: &mut Memory<'_>) {
        let (routing, width) = (&self.case.routing, self.summed_width());
        for token in routing.tokens_of(self.rank) {
            let weighted = |route: Route| (route.pick, if self.case.has_weights { route.weight } else { 1.0 });
            let terms: Vec<_> = match self.layout {
                Layout::ByRank => {
                    routing.owners(token).iter().map(|&rank| (self.first_pick_on(token, rank), 1.0)).collect()
                }
                Layout::ByExpert => routing.routes(token).map(weighted).collect(),
            };
            let sums =
                combine::<f32>(width, terms.into_iter().map(|(pick, weight)| (self.result(token, pick), weight)));
            memory.set(self.output, token.index * width, &encode(self.output.element, &sums));
        }
    }

    pub fn tokens(&self) -> Tokens<'a> {
        let (tokens, scales) = (self.tokens, self.scales.input::<f32>());
        let tokens = typed!(tokens, T => match self.case.payload {
            Payload::Unchanged => Tokens::new(tokens.input::<T>()),
            Payload::Quantise => Tokens::quantise(tokens.input::<T>()),
            Payload::Quantised => Tokens::quantised(tokens.input::<T>(), scales),
            Payload::WithScales(count) => Tokens::with_scales(tokens.input::<T>(), scales, count),
        });
        self.case.width.into_iter().fold(tokens, Tokens::width)
    }

    pub fn routes(&self, has_weights: bool) -> Routes<'a> {
        let routes = typed!(self.ids, I => Routes::new(self.ids.input::<I>()), I32: i32, I64: i64);
        if has_weights { routes.weights(self.weights.input::<f32>()) } else { routes }
    }

    pub fn received(&self) -> Received<'a> {
        let [labels, counts, offsets] = [self.labels, self.counts, self.offsets].map(Part::output::<i32>);
        let received = typed!(self.rows, T => match self.layout {
            Layout::ByRank => Received::by_rank(self.rows.output::<T>(), labels),
            Layout::ByExpert => Received::by_expert(self.rows.output::<T>(), counts, offsets, labels),
        });
        let received =
            if self.case.has_weights { received.weights(self.row_weights.output::<f32>()) } else { received };
        if self.case.payload == Payload::Unchanged {
            received
        } else {
            received.scales(self.row_scales.output::<f32>())
        }
    }

    pub fn results(&self) -> Results<'a> {
        let [labels, offsets] = [self.labels, self.offsets].map(Part::input::<i32>);
        let results = typed!(self.results, T => match self.layout {
            Layout::ByRank => Results::by_rank(self.results.input::<T>(), labels),
            Layout::ByExpert => Results::by_expert(self.results.input::<T>(), offsets, labels),
        });
        self.case.results.into_iter().fold(results, |results, (_, width)| results.width(width))
    }

    pub fn send_tokens(&self) -> Result<()> {
        self.moe.send_tokens(self.tokens(), self.routes(self.case.has_weights))
    }

    pub fn receive_tokens(&self) -> Result<()> {
        self.moe.receive_tokens(self.received())
    }

    pub fn send_results(&self) -> Result<()> {
        self.moe.send_results(self.results())
    }

    pub fn receive_results(&self) -> Result<()> {
        typed!(self.output, T => self.moe.receive_results(self.routes_back(), self.output.output::<T>()))
    }

    fn routes_back(&self) -> Routes<'a> {
        self.routes(self.case.has_weights && self.layout == Layout::ByExpert)
    }

    pub fn dispatch(&self) -> Result<()> {
        match self.case.way {
            Way::Split => self.send_tokens().and_then(|()| self.receive_tokens()),
            _ => self.moe.dispatch(self.tokens(), self.routes(self.case.has_weights), self.received()),
        }
    }

    pub fn combine(&self) -> Result<()> {
        match self.case.way {
            Way::Split => self.send_results().and_then(|()| self.receive_results()),
            _ => {
                typed!(self.output, T => self.moe.combine(self.results(), self.routes_back(), self.output.output::<T>()))
            }
        }
    }

    pub fn round_trip(&self) -> Result<()> {
        self.dispatch().and_then(|()| self.combine())
    }

    pub fn expect_round_trip(&self, memory: &mut Memory<'_>) {
        self.expect_rows(memory);
        self.expect_sums(memory);
    }

    pub fn describe(&self) -> String {
        format!("{:?} of {:?} for {:?}, {}", self.layout, self.moe.element(), self.moe.shape(), self.case.describe())
    }

    /// Clears the memory for this one layer, and uploads that.
    pub fn alone(memory: &mut Memory<'_>, moe: &'a Moe, case: Case) -> Result<Self> {
        memory.clear();
        let layer = Self::plan(memory, moe, case);
        memory.upload().map(|()| layer)
    }

    /// Makes a round trip, and compares every byte with the reference.
    pub fn check(&self, memory: &mut Memory<'_>) -> Result<()> {
        self.round_trip()?;
        self.expect_round_trip(memory);
        memory.comm.synchronize()?;
        memory.assert_modelled(&self.describe())
    }
}

/// Checks each case by itself.
pub fn check_all(memory: &mut Memory<'_>, moe: &Moe, cases: impl IntoIterator<Item = Case>) -> Result<()> {
    cases.into_iter().try_for_each(|case| Layer::alone(memory, moe, case)?.check(memory))
}
