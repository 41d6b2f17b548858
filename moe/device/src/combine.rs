//! Summing each token's results.

use bytemuck::{Pod, Zeroable};
use symfuse_kernels::*;

use crate::link::Link;
use crate::routes::{Route, Routes};
use crate::slots::Results;
use crate::strip::{STEP, Strip};
use crate::work::{Distinct, Piece, even_length, lane, pieces};

/// The parameters of a sum.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Combine {
    /// The way to the peers.
    pub link: Link,
    /// What is summed.
    pub from: Results,
    /// This rank's tokens' picks.
    pub routes: Routes,
    /// The address of their sums.
    pub output: u64,
}

impl Combine {
    /// `sum` gets each of this warp's pieces, of up to `longest`, with its sources and this lane's weight.
    #[inline(always)]
    unsafe fn run(
        &self,
        comm: &DevComm,
        longest: u32,
        sum: impl Fn(Results, Piece, Distinct, f32),
    ) -> Result<(), Timeout> {
        let (Self { link, routes, .. }, row_bytes) = (self, self.from.row_bytes);
        // The last rows come first, as they are the likeliest to be in a cache still.
        let mut pieces = pieces(routes.tokens, row_bytes, even_length(routes.tokens, row_bytes).min(longest))
            .map(|piece| Piece { row: routes.tokens - 1 - piece.row, ..piece });
        // SAFETY: see the crate's contract. The peers' windows are read only between the two phases.
        unsafe {
            let fetch = |piece: Piece| (piece, routes.of_token(piece.row));
            let route = |(piece, route): (Piece, Route)| self.sources(comm, route).map(|it| (piece, it, route.weight));
            let mut first = None;
            let mut barrier = PhaseBarrier::open_if(comm, link.barrier, || {
                first = pieces.next().map(fetch);
                // With no closing phase, a block would not hear that another has found a bad id.
                if link.is_direct() { Ok(()) } else { routes.check_all(comm) }
            })?;
            let from = self.from.in_bank(*link, barrier.last_bank());

            link.begin_meeting(&mut barrier);
            let mut routed = first.map(route);
            link.end_meeting(&mut barrier)?;

            while let Some(Ok((piece, sources, weight))) = routed {
                keep_rolled();
                let next = pieces.next().map(fetch);
                sum(from, piece, sources, weight);
                routed = next.map(route);
            }
            if !link.is_direct() {
                return Ok(());
            }
            // This fails if any warp has rejected a route.
            barrier.arrive();
            barrier.wait_relaxed()
        }
    }

    /// Checks a token's routes, and gives the ranks or the picks that have its results. The whole warp makes the call.
    #[inline(always)]
    unsafe fn sources(&self, comm: &DevComm, route: Route) -> Result<Distinct, Timeout> {
        let (routes, ranks) = (&self.routes, comm.lsa_team().size());
        let source = |expert| if routes.is_by_expert != 0 { lane() } else { routes.experts.owner(expert, ranks) };
        // SAFETY: the same contract.
        unsafe {
            WholeWarp::this().all_ok(routes.check(comm, route)).map(|()| Distinct::of(route.expert().map(source)))
        }
    }

    /// Adds up a piece's results in the order of its token's picks, with the loads of up to `SOURCES` in flight. Lane `k` has
    /// the `weight` of pick `k`.
    #[inline(always)]
    unsafe fn sum<T: Element<Wide = f32>, const N: usize, const SOURCES: usize, const WHOLE: bool>(
        &self,
        comm: &DevComm,
        from: Results,
        piece: Piece,
        mut sources: Distinct,
        weight: f32,
    ) {
        let (own, count) = (comm.lsa_team().rank(), piece.bytes / size_of::<T>() as u32);
        let is_weighted = !self.routes.weights.is_empty();
        let slot = |source| if self.link.is_direct() { [source, own, piece.row] } else { [own, source, piece.row] };
        // SAFETY: the whole warp is here, and the sources have been checked.
        unsafe {
            // Adding to -0 keeps every bit.
            let mut sums = [[if sources.lanes == 0 { 0.0 } else { -0.0 }; FRAGMENT_LEN]; N];
            while sources.lanes != 0 {
                keep_rolled();
                let (mut terms, mut picks) = ([Strip::<T, N, WHOLE>::zeros(); SOURCES], 0u32);
                unrolled!(term < SOURCES => {
                    let Some((source, pick)) = sources.next() else { return };
                    let place = from.place_on(comm, slot(source), piece);
                    (terms[term], picks) = (Strip::load(place.cast(), count), picks | 1 << pick);
                });
                unrolled!(term < SOURCES => {
                    if picks == 0 {
                        return;
                    }
                    let weight = WholeWarp::this().broadcast(weight, picks.trailing_zeros());
                    picks &= picks - 1;
                    unrolled!(step < N => {
                        if step as u32 * STEP < count {
                            let mut values = terms[term].0[step].widen();
                            if is_weighted {
                                unrolled!(index < FRAGMENT_LEN => { values[index] *= weight });
                            }
                            unrolled!(index < FRAGMENT_LEN => { sums[step][index] += values[index] });
                        }
                    });
                });
            }
            let mut rounded = Strip::<T, N, WHOLE>::zeros();
            unrolled!(step < N => { rounded.0[step] = Fragment::narrow(sums[step]) });
            rounded.store(piece.in_row(self.output as *const T, piece.row, from.row_bytes), count);
        }
    }
}

kernel! {
    /// Sums each token's results. From the inbox, it waits for nobody. A lane holds `N` fragments of each of `SOURCES`: long
    /// pieces move more, and short ones with many sources make a short call wait for its loads only once.
    #[instances(
        (f16, 4, 2, true), (bf16, 4, 2, true), (f32, 2, 2, true),
        (f16, 2, 5, true), (bf16, 2, 5, true),
        (f16, 1, 1, false), (bf16, 1, 1, false), (f32, 1, 1, false),
    )]
    #[max_threads(crate::THREADS)]
    pub unsafe fn symfuse_moe_combine<T: Element<Wide = f32>, const N: usize, const SOURCES: usize, const WHOLE: bool>(
        comm: DevComm, call: Combine,
    ) -> Result<(), Timeout> {
        use_all_registers();
        // SAFETY: see the crate's contract.
        unsafe {
            call.run(&comm, (N * size_of::<T>()) as u32 * STEP, |from, piece, sources, weight| {
                call.sum::<T, N, SOURCES, WHOLE>(&comm, from, piece, sources, weight);
            })
        }
    }
}
