//! A mixture of experts' round trip, beside FlashInfer's and beside the copy ceiling.

use std::collections::BTreeSet;

use symfuse_harness::{fitted, geometric_mean, least, markdown, spread};

use crate::cases::MoeContender::{self, *};
use crate::results::RoundTrip;

/// From here on a round trip is judged by its rate, and below by its time.
const MANY_TOKENS: usize = 2048;
const FLASHINFER: &[MoeContender] = &[Flashinfer, FlashinferEarly];
const OURS: [(&str, MoeContender); 2] = [("Plain", Plain), ("Windows", Windows)];

/// The ranks, and the tokens of each.
type Point = (u32, usize);

pub fn tables(trips: &[RoundTrip]) -> String {
    let ours = || trips.iter().filter(|trip| matches!(trip.contender, Plain | Windows));
    let points = BTreeSet::from_iter(ours().filter(|it| it.tokens < MANY_TOKENS).map(|it| (it.ranks, it.tokens)));
    over_flashinfer(trips, &points)
        + &spread(ours().map(|trip| trip.micros))
        + &times(trips, &points)
        + &rates(trips, ours().filter(|trip| trip.tokens >= MANY_TOKENS))
}

/// That of the best of `contenders` on its own grid, or NaN if none was measured.
fn time(trips: &[RoundTrip], point: Point, contenders: &[MoeContender]) -> f64 {
    let counts =
        |it: &&RoundTrip| (it.ranks, it.tokens) == point && it.blocks == 0 && contenders.contains(&it.contender);
    trips.iter().filter(counts).map(|trip| trip.micros.median).fold(f64::NAN, f64::min)
}

fn over_flashinfer(trips: &[RoundTrip], points: &BTreeSet<Point>) -> String {
    let shared = Vec::from_iter(points.iter().copied().filter(|&point| !time(trips, point, FLASHINFER).is_nan()));
    let rows = OURS.map(|(name, ours)| {
        let ratio = |&point: &Point| time(trips, point, FLASHINFER) / time(trips, point, &[ours]);
        let (mean, worst) = (geometric_mean(shared.iter().map(ratio)), least(shared.iter().map(ratio)));
        let at = shared.iter().find(|point| ratio(point) == worst).map(|(ranks, tokens)| format!("{ranks} × {tokens}"));
        (name.to_owned(), vec![format!("{mean:.3}"), format!("{worst:.3}"), at.unwrap_or_default()])
    });
    let head = ["Geometric mean", "Worst point", "At (ranks × tokens)"].map(str::to_owned);
    markdown("Dispatch and combine: FlashInfer's time at its best mode over ours, where it fits", "Rows", &head, &rows)
}

fn times(trips: &[RoundTrip], points: &BTreeSet<Point>) -> String {
    let (ranks, columns): (BTreeSet<u32>, BTreeSet<usize>) = points.iter().copied().unzip();
    let row = |ranks: u32| {
        let cell = |&tokens: &usize| {
            [FLASHINFER, &[Plain], &[Windows]].map(|best| fitted(time(trips, (ranks, tokens), best), 4)).join(" / ")
        };
        (ranks.to_string(), columns.iter().map(cell).collect())
    };
    let head = Vec::from_iter(columns.iter().map(usize::to_string));
    let title = "The round trip by each rank's tokens: µs of FlashInfer / symfuse on plain buffers / on windows";
    markdown(title, "Ranks", &head, &Vec::from_iter(ranks.into_iter().map(row)))
}

/// Each is set against the copy of its own run.
fn rates<'a>(trips: &[RoundTrip], large: impl Iterator<Item = &'a RoundTrip>) -> String {
    let row = |trip @ &RoundTrip { ranks, tokens, contender, blocks, .. }: &RoundTrip| {
        let copy = trips.iter().find(|copy| (copy.ranks, copy.contender) == (ranks, Copy));
        let (rate, ceiling) = (trip.gigabytes_per_second(), copy.map_or(f64::NAN, RoundTrip::gigabytes_per_second));
        let blocks = if blocks == 0 { "default".to_owned() } else { blocks.to_string() };
        let figures = [trip.micros.median, rate, ceiling, 100.0 * rate / ceiling].map(|figure| format!("{figure:.0}"));
        (format!("{ranks} × {tokens}"), [format!("{contender:?}"), blocks].into_iter().chain(figures).collect())
    };
    let head = ["Rows", "Blocks", "µs", "GB/s", "A copy's GB/s", "% of that"].map(str::to_owned);
    let title = "Long round trips: the bytes read and written, beside a copy's";
    markdown(title, "Ranks × tokens", &head, &Vec::from_iter(large.map(row)))
}
