//! What a mixture of experts' dispatch and combine must give. It shares no code with them.
//!
//! A received row is described by the token that fills it, so nothing here grows with the hidden size.

use std::ops::Range;

use fastrand::Rng;

use crate::reference::Scalar;

/// How many elements have one scale.
pub const SCALE_GROUP: usize = 128;
const LARGEST_E4M3: f32 = 448.0;

/// How tokens pick their experts. None picks one twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Pattern {
    /// Every expert is as likely as another.
    Uniform,
    /// The first eighth of the experts get about half of the routes.
    Skewed,
    /// Every route is dropped.
    Empty,
    /// All tokens pick the same expert, and drop their other routes.
    OneExpert,
}

impl Pattern {
    pub const ALL: [Self; 4] = [Self::Uniform, Self::Skewed, Self::Empty, Self::OneExpert];

    /// One token's ids. Picks beyond the number of experts are dropped.
    fn picks(self, experts: usize, top_k: usize, favourite: usize, rng: &mut Rng) -> Vec<i32> {
        let mut picks = Vec::with_capacity(top_k);
        let wanted = match self {
            Self::Uniform | Self::Skewed => top_k.min(experts),
            Self::Empty => 0,
            Self::OneExpert => 1,
        };
        while picks.len() < wanted {
            let expert = match self {
                Self::Skewed => (rng.f64().powi(3) * experts as f64) as usize,
                Self::OneExpert => favourite,
                _ => rng.usize(..experts),
            };
            if !picks.contains(&(expert as i32)) {
                picks.push(expert as i32);
            }
        }
        picks.resize(top_k, -1);
        rng.shuffle(&mut picks);
        picks
    }
}

/// A token of a rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token {
    pub rank: usize,
    pub index: usize,
}

/// What one rank receives.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Delivery {
    /// The token that fills each row, if one does. By expert it ends at the last offset.
    pub rows: Vec<Option<Token>>,
    /// By rank the `row_ids`, and by expert the `origins`.
    pub labels: Vec<i32>,
    /// One for each label.
    pub weights: Vec<f32>,
    /// By rank there are none of these two.
    pub counts: Vec<i32>,
    pub offsets: Vec<i32>,
}

/// A route that is not dropped.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Route {
    pub pick: usize,
    /// Counted over all ranks.
    pub expert: usize,
    /// The rank that has the expert.
    pub owner: usize,
    pub weight: f32,
}

/// The routes of all ranks.
#[derive(Clone, Debug)]
pub struct Routing {
    pub experts: usize,
    pub top_k: usize,
    /// Each rank's `[tokens, top_k]`.
    pub ids: Vec<Vec<i32>>,
    pub weights: Vec<Vec<f32>>,
}

impl Routing {
    /// `tokens` has each rank's number of them. The weights are between 1/16 and 1.
    pub fn random(pattern: Pattern, experts: usize, top_k: usize, tokens: &[usize], rng: &mut Rng) -> Self {
        let favourite = rng.usize(..experts);
        let mut ids_of =
            |&count: &usize| (0..count).flat_map(|_| pattern.picks(experts, top_k, favourite, rng)).collect();
        let ids: Vec<Vec<i32>> = tokens.iter().map(&mut ids_of).collect();
        let weights = ids.iter().map(|ids| ids.iter().map(|_| (1.0 + 15.0 * rng.f32()) / 16.0).collect()).collect();
        Self { experts, top_k, ids, weights }
    }

    /// Drops each route with this probability.
    #[must_use]
    pub fn dropping(mut self, share: f64, rng: &mut Rng) -> Self {
        self.ids.iter_mut().flatten().filter(|_| rng.f64() < share).for_each(|id| *id = -1);
        self
    }

    pub fn ranks(&self) -> usize {
        self.ids.len()
    }

    pub fn tokens_of(&self, rank: usize) -> impl ExactSizeIterator<Item = Token> + use<> {
        (0..self.ids[rank].len() / self.top_k).map(move |index| Token { rank, index })
    }

    pub fn experts_on(&self, rank: usize) -> Range<usize> {
        let first_on = |rank: usize| (rank * self.experts).div_ceil(self.ranks());
        first_on(rank)..first_on(rank + 1)
    }

    /// In the order of the token's picks, which is that of a combine's terms by expert.
    pub fn routes(&self, token: Token) -> impl Iterator<Item = Route> {
        (0..self.top_k).filter_map(move |pick| {
            let at = token.index * self.top_k + pick;
            let expert = usize::try_from(self.ids[token.rank][at]).ok()?;
            let owner = (0..self.ranks()).find(|&rank| self.experts_on(rank).contains(&expert))?;
            Some(Route { pick, expert, owner, weight: self.weights[token.rank][at] })
        })
    }

    /// The ranks that need the token, in the order of its first pick on each: that of a combine's terms by rank.
    pub fn owners(&self, token: Token) -> Vec<usize> {
        let mut owners = Vec::new();
        for Route { owner, .. } in self.routes(token) {
            if !owners.contains(&owner) {
                owners.push(owner);
            }
        }
        owners
    }

    /// The routes to `rank`, in the order of their ranks, tokens and picks.
    fn arrivals(&self, rank: usize) -> impl Iterator<Item = (Token, Route)> {
        let tokens = (0..self.ranks()).flat_map(|sender| self.tokens_of(sender));
        let routes = tokens.flat_map(|token| self.routes(token).map(move |route| (token, route)));
        routes.filter(move |(_, route)| route.owner == rank)
    }

    /// What `rank` gets in `capacity` rows for each rank.
    pub fn by_rank(&self, rank: usize, capacity: usize) -> Delivery {
        let (count, first) = (self.ranks() * capacity, self.experts_on(rank).start);
        let (mut rows, mut labels) = (vec![None; count], vec![-1; count * self.top_k]);
        let mut weights = vec![0.0; labels.len()];
        for (token, route) in self.arrivals(rank) {
            let row = token.rank * capacity + token.index;
            rows[row] = Some(token);
            labels[row * self.top_k + route.pick] = (route.expert - first) as i32;
            weights[row * self.top_k + route.pick] = route.weight;
        }
        Delivery { rows, labels, weights, ..Delivery::default() }
    }

    /// What `rank` gets where each expert's rows start at a multiple of `alignment`.
    pub fn by_expert(&self, rank: usize, max_tokens: usize, alignment: usize) -> Delivery {
        let own = self.experts_on(rank);
        let mut groups = vec![Vec::new(); own.len()];
        self.arrivals(rank).for_each(|(token, route)| groups[route.expert - own.start].push((token, route)));
        let mut delivery = Delivery { offsets: vec![0], ..Delivery::default() };
        for group in groups {
            delivery.counts.push(group.len() as i32);
            for (token, route) in group {
                delivery.rows.push(Some(token));
                delivery.labels.push(((token.rank * max_tokens + token.index) * self.top_k + route.pick) as i32);
                delivery.weights.push(route.weight);
            }
            let end = delivery.rows.len().next_multiple_of(alignment);
            delivery.rows.resize(end, None);
            delivery.labels.resize(end, -1);
            delivery.weights.resize(end, 0.0);
            delivery.offsets.push(end as i32);
        }
        delivery
    }
}

/// One token's row of a combine. A term is a result and its weight, which is 1 where there is none.
///
/// Each product and each sum is rounded to `f32`, and the total once more. No term gives zeros.
pub fn combine<T: Scalar + Into<f32>>(width: usize, terms: impl IntoIterator<Item = (impl AsRef<[T]>, f32)>) -> Vec<T> {
    let mut terms = terms.into_iter();
    let mut sums = match terms.next() {
        Some((first, weight)) => first.as_ref().iter().map(|&value| value.into() * weight).collect(),
        None => vec![0.0; width],
    };
    for (row, weight) in terms {
        sums.iter_mut().zip(row.as_ref()).for_each(|(sum, &value)| *sum += value.into() * weight);
    }
    sums.into_iter().map(|sum: f32| T::from_f64(sum.into())).collect()
}

/// One token's bits in e4m3, and its scales. Its values are finite.
pub fn quantise<T: Copy + Into<f32>>(token: &[T]) -> (Vec<u8>, Vec<f32>) {
    let (mut bits, mut scales) = (Vec::with_capacity(token.len()), Vec::new());
    for group in token.chunks(SCALE_GROUP) {
        let largest = group.iter().map(|&value| value.into().abs()).fold(0.0, f32::max);
        let scale = (largest / LARGEST_E4M3).max(f32::MIN_POSITIVE);
        let inverse = 1.0 / scale;
        bits.extend(group.iter().map(|&value| to_e4m3(value.into() * inverse)));
        scales.push(scale);
    }
    (bits, scales)
}

/// Rounds to the nearest, with ties to even, and saturates.
fn to_e4m3(value: f32) -> u8 {
    let magnitude = value.abs().min(LARGEST_E4M3);
    // Subnormals have the steps of the lowest binade, whose exponent is -6.
    let exponent = ((magnitude.to_bits() >> 23) as i32 - 127).max(-6);
    let steps = (magnitude * f32::from_bits(((127 + 3 - exponent) as u32) << 23)).round_ties_even() as i32;
    // From 8 steps on, the leading one carries into the exponent's field.
    ((exponent + 6) * 8 + steps) as u8 | u8::from(value.is_sign_negative()) << 7
}
