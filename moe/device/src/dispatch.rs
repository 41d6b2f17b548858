//! Sending tokens to the ranks that have their experts.

use bytemuck::{Pod, Zeroable};
use symfuse_kernels::*;

use crate::labels::{labels, send_count, send_places};
use crate::link::Link;
use crate::quantise::{SCALE_GROUP, quantise};
use crate::routes::{Route, Routes};
use crate::slots::Slots;
use crate::strip::{STEP, Strip, column};
use crate::work::{Distinct, Piece, copy_scales, pieces};

/// The fragments that a lane has of a piece which is copied, and of one which is quantised.
const COPIED: usize = 4;
const QUANTISED: usize = 2;

/// The parameters of a dispatch.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Dispatch {
    /// The way to the peers.
    pub link: Link,
    /// The address of this rank's tokens.
    pub rows: u64,
    /// Their scales, if they are quantised already.
    pub scales: Slice<f32>,
    /// Their picks.
    pub routes: Routes,
    /// Where they go.
    pub to: Slots,
}

impl Dispatch {
    /// `load` brings a piece of up to `length` into registers, and `store` sends that to some ranks.
    #[inline(always)]
    unsafe fn run<S>(
        &self,
        comm: &DevComm,
        length: u32,
        load: impl Fn(Piece) -> S,
        store: impl Fn(&Slots, Piece, S, Distinct),
    ) -> Result<(), Timeout> {
        let (Self { link, routes, .. }, mut pieces) = (self, pieces(self.routes.tokens, self.to.row_bytes, length));
        // SAFETY: see the crate's contract. A slot has one sender, and its owner has left it: by the opening phase if it
        // is the caller's, and by the last call's if it is in the next bank.
        unsafe {
            let fetch = |piece: Piece| (piece, routes.of_token(piece.row), load(piece));
            let route = |(piece, route, strip)| (piece, self.owners(comm, route), strip);
            let mut first = None;
            let mut barrier = PhaseBarrier::open_if(comm, link.barrier, || {
                first = pieces.next().map(fetch);
                routes.check_all(comm)
            })?;
            let to = self.to.in_bank(*link, barrier.next_bank());

            // The first piece and label are routed while the arrivals travel. The caller's spare slots get labels too.
            link.begin_meeting(&mut barrier);
            let slots = if link.is_direct() { to.capacity } else { routes.tokens };
            let (mut routed, mut labels) = (first.map(route), labels(comm, routes, &to, slots).peekable());
            labels.peek();
            link.end_meeting(&mut barrier)?;

            while let Some((piece, owners, strip)) = routed {
                keep_rolled();
                let next = pieces.next().map(fetch);
                store(&to, piece, strip, owners);
                routed = next.map(route);
            }
            for label in labels {
                label.send(comm, &to);
            }
            if !self.scales.is_empty() {
                self.send_scales(comm, &to);
            }
            if !link.is_direct() {
                send_count(comm, routes, &to);
            }
            if routes.is_by_expert != 0 {
                send_places(comm, routes, &to);
            }
            link.end_sending(barrier)
        }
    }

    /// The ranks that need a token, from its lanes' routes. The whole warp makes the call.
    #[inline(always)]
    unsafe fn owners(&self, comm: &DevComm, route: Route) -> Distinct {
        let owner = route.expert().map(|expert| self.routes.experts.owner(expert, comm.lsa_team().size()));
        // SAFETY: the same contract.
        unsafe { Distinct::of(owner) }
    }

    /// Those of tokens that are quantised already.
    #[inline(always)]
    unsafe fn send_scales(&self, comm: &DevComm, to: &Slots) {
        for Piece { row, .. } in pieces(self.routes.tokens, 1, 1) {
            // SAFETY: as in `run`.
            unsafe {
                for (rank, _) in self.owners(comm, self.routes.of_token(row)) {
                    copy_scales(self.scales, row, to.scales.peer_slice(comm, rank), to.slot(comm, row), to.row_scales);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn copy<T: Element, const WHOLE: bool>(&self, comm: &DevComm) -> Result<(), Timeout> {
        let from = |piece: Piece| piece.in_row(self.rows as *const T, piece.row, self.to.row_bytes);
        let count = |piece: Piece| piece.bytes / size_of::<T>() as u32;
        // SAFETY: see the crate's contract.
        unsafe {
            let load = |piece| Strip::<T, COPIED, WHOLE>::load(from(piece), count(piece));
            self.run(comm, (COPIED * size_of::<T>()) as u32 * STEP, load, |to, piece, strip, owners| {
                for (rank, _) in owners {
                    strip.store(to.place_on(comm, rank, piece).cast(), count(piece));
                }
            })
        }
    }

    /// An element becomes a byte, so a piece's bytes count its elements.
    #[inline(always)]
    unsafe fn quantise<T: Element<Wide = f32>>(&self, comm: &DevComm) -> Result<(), Timeout> {
        let Slots { row_bytes, row_scales, .. } = self.to;
        let first = |Piece { row, start, .. }| row as usize * row_bytes as usize + start as usize;
        // SAFETY: see the crate's contract.
        unsafe {
            let load =
                |piece| Strip::<T, QUANTISED, false>::load((self.rows as *const T).add(first(piece)), piece.bytes);
            self.run(comm, QUANTISED as u32 * STEP, load, |to, piece, strip, owners| {
                let (rounded, scales) = quantise(strip);
                let first_scale = u64::from(to.slot(comm, piece.row)) * u64::from(row_scales);
                for (rank, _) in owners {
                    rounded.store(to.place_on(comm, rank, piece).cast(), pinned(piece.bytes));
                    unrolled!(step < QUANTISED => {
                        if column(step) < piece.bytes && column(step).is_multiple_of(SCALE_GROUP) {
                            let group = u64::from((piece.start + column(step)) / SCALE_GROUP);
                            to.scales.peer_slice(comm, rank).write_unchecked(first_scale + group, scales[step]);
                        }
                    });
                }
            })
        }
    }
}

kernel! {
    /// Sends each token as it is: as `u16` if all rows are `WHOLE` packs of 16 bytes, and otherwise as bytes.
    #[instances((u16, true), (u8, false))]
    #[max_threads(crate::THREADS)]
    pub unsafe fn symfuse_moe_dispatch<T: Element, const WHOLE: bool>(
        comm: DevComm, call: Dispatch,
    ) -> Result<(), Timeout> {
        use_all_registers();
        // SAFETY: see the crate's contract.
        unsafe { call.copy::<T, WHOLE>(&comm) }
    }

    /// Sends each token as e4m3, with a scale for each [`SCALE_GROUP`] elements.
    #[instances(f32, f16, bf16)]
    #[max_threads(crate::THREADS)]
    pub unsafe fn symfuse_moe_quantise<T: Element<Wide = f32>>(comm: DevComm, call: Dispatch) -> Result<(), Timeout> {
        use_all_registers();
        // SAFETY: see the crate's contract.
        unsafe { call.quantise::<T>(&comm) }
    }
}
