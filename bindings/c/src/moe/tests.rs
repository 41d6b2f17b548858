//! The calls on ranks of the CPU back end.

use std::ptr::{null, null_mut};

use symfuse_collectives::CollectiveOptions;
use symfuse_host::{Communicator, Options, Result, SymBuffer, World, on_threads};

use super::all_to_all::*;
use super::arguments::{MoeRoutes, MoeRows, MoeTokens};
use super::calls::*;
use super::handle::*;
use crate::comm::{Comm, Rank, symfuseCommDestroy, symfuseCommGetAsyncError};
use crate::group::{symfuseGroupEnd, symfuseGroupStart};
use crate::status::Status;
use crate::tests::{INVALID_USAGE, RANKS, SUCCESS, assert_refused, filled, last_error, on_each_rank};

const UINT8: i32 = 1;
const INT32: i32 = 2;
const INT64: i32 = 4;
const FLOAT32: i32 = 7;
/// The rows that a rank has.
const ROOM: usize = 4;

/// Each rank has one expert.
const OPTIONS: MoeOptions = MoeOptions {
    size: size_of::<MoeOptions>(),
    max_tokens: 1,
    hidden: 4,
    experts: RANKS,
    top_k: 2,
    alignment: 0,
    data_type: FLOAT32,
    layout: MoeLayoutCode::MoeByExpert as u32,
    blocks: 0,
    max_blocks: 1,
    block_threads: 32,
    reserved: 0,
};

#[track_caller]
fn assert_made(status: Status) {
    assert_eq!(status, SUCCESS, "{}", last_error());
}

/// Ranks 0 and 1 have a token each, which picks the next rank's expert and the last's. Rank 2 has none, and passes null.
struct Layer {
    moe: Moe,
    tokens: MoeTokens,
    routes: MoeRoutes,
    rows: MoeRows,
    /// The token, its weights, the rows, their weights, their scales and the output.
    floats: [SymBuffer<f32>; 6],
    /// The ids, the origins, the counts and the offsets.
    integers: [SymBuffer<i32>; 4],
}

impl Layer {
    fn new(comm: &Communicator, handle: Comm) -> Result<Self> {
        let (own, mut moe) = (comm.rank(), null_mut());
        // SAFETY: the rank is live.
        assert_made(unsafe { symfuseMoeCreate(&raw mut moe, handle, &OPTIONS) });
        let floats = [&[1.0 + own as f32; 4][..], &[0.5, 2.0], &[9.0; 4 * ROOM], &[9.0; ROOM], &[9.0; ROOM], &[9.0; 4]];
        let floats = floats.map(|values| filled(comm, values).unwrap());
        let integers =
            [&[own as i32 + 1, 2][..], &[9; ROOM], &[9], &[9; 2]].map(|values| filled(comm, values).unwrap());
        let [data, ids, weights] =
            [floats[0].1, integers[0].1, floats[1].1].map(|address| if own < 2 { address } else { null_mut() });
        let (count, weights, size) = (usize::from(own < 2), weights.cast(), size_of::<MoeRoutes>());
        Ok(Self {
            moe,
            tokens: MoeTokens { size: size_of::<MoeTokens>(), data, data_type: FLOAT32, ..MoeTokens::default() },
            routes: MoeRoutes { size, tokens: count, ids, weights, id_type: INT32, has_weights: 1 },
            rows: MoeRows {
                size: size_of::<MoeRows>(),
                rows: ROOM,
                data: floats[2].1,
                weights: floats[3].1.cast(),
                origins: integers[1].1.cast(),
                counts: integers[2].1.cast(),
                offsets: integers[3].1.cast(),
                data_type: FLOAT32,
                has_weights: 1,
                ..MoeRows::default()
            },
            floats: floats.map(|(buffer, _)| buffer),
            integers: integers.map(|(buffer, _)| buffer),
        })
    }

    fn dispatch(&self, tokens: MoeTokens, routes: MoeRoutes, rows: MoeRows) -> Status {
        // SAFETY: the buffers have these lengths and outlive the call, or else it is refused.
        unsafe { symfuseMoeDispatch(&raw const tokens, &raw const routes, &raw const rows, self.moe, null_mut()) }
    }
}

impl Drop for Layer {
    fn drop(&mut self) {
        // SAFETY: it is live, and is not used again.
        unsafe { symfuseMoeDestroy(self.moe) };
    }
}

#[test]
fn a_round_trip_is_right_whole_and_split() {
    on_each_rank(|comm, handle| {
        let (mut layer, own, stream) = (Layer::new(comm, handle)?, comm.rank() as usize, null_mut());
        let (Layer { moe, tokens, routes, rows, .. }, output) = (&layer, layer.floats[5].sym_ptr().local().cast());
        let (moe, tokens, routes, rows) = (*moe, *tokens, *routes, *rows);
        for is_split in [false, true] {
            // SAFETY: the buffers have these lengths, and outlive the calls.
            unsafe {
                if is_split {
                    assert_made(symfuseMoeSendTokens(&raw const tokens, &raw const routes, moe, stream));
                    // A refused receive can be made again, and is nothing to the peers.
                    (own == 0).then(|| assert_refused(symfuseMoeReceiveTokens(null(), moe, stream), "is null"));
                    assert_made(symfuseMoeReceiveTokens(&raw const rows, moe, stream));
                    assert_made(symfuseMoeSendResults(&raw const rows, moe, stream));
                    assert_made(symfuseMoeReceiveResults(&raw const routes, output, 0, FLOAT32, moe, stream));
                } else {
                    assert_made(layer.dispatch(tokens, routes, rows));
                    assert_made(symfuseMoeCombine(&raw const rows, &raw const routes, output, moe, stream));
                }
            }
            assert_eq!(layer.integers[1].read()?, [[9; 4], [0, 9, 9, 9], [1, 2, 3, 9]][own]);
            assert_eq!(layer.integers[2].read()?, [[0, 1, 3][own]]);
            assert_eq!(layer.floats[3].read()?, [[9.0; 4], [0.5, 9.0, 9.0, 9.0], [2.0, 0.5, 2.0, 9.0]][own]);
            assert_eq!(layer.floats[5].read()?, [[2.5, 5.0, 9.0][own]; 4]);
            layer.floats[2].write(&[9.0; 4 * ROOM])?;
            layer.floats[5].write(&[9.0; 4])?;
        }
        Ok(())
    });
}

#[test]
fn tokens_of_another_type_and_width_travel_with_their_scales() {
    on_each_rank(|comm, handle| {
        let layer = Layer::new(comm, handle)?;
        let (scales, row_scales) = (layer.routes.weights, layer.floats[4].sym_ptr().local());
        // A row is the eight bytes of two floats.
        let tokens = MoeTokens { data_type: UINT8, width: 8, scales, scales_per_token: 1, ..layer.tokens };
        let rows = MoeRows { data_type: UINT8, width: 8, scales: row_scales, scales_per_row: 1, ..layer.rows };
        assert_made(layer.dispatch(tokens, layer.routes, rows));
        if comm.rank() == 2 {
            assert_eq!(layer.floats[2].read()?[..8], [1.0, 1.0, 2.0, 2.0, 2.0, 2.0, 9.0, 9.0]);
            assert_eq!(layer.floats[4].read()?, [0.5, 0.5, 0.5, 9.0]);
        }
        comm.synchronize()
    });
}

#[test]
fn bad_arguments_are_refused_and_the_ranks_go_on() {
    on_each_rank(|comm, handle| {
        let layer = Layer::new(comm, handle)?;
        let (tokens, routes, rows) = (layer.tokens, layer.routes, layer.rows);
        for (tokens, words) in [
            (MoeTokens { size: 8, ..tokens }, "SYMFUSE_MOE_TOKENS_INITIALIZER"),
            (MoeTokens { data_type: 12, ..tokens }, "`dataType` is 12"),
            (MoeTokens { quantise: 2, ..tokens }, "`tokens->quantise` is 2"),
            (MoeTokens { quantise: 1, scales_per_token: 1, ..tokens }, "quantised already"),
            (MoeTokens { scales: rows.weights, ..tokens }, "`tokens->scales` is set"),
            (MoeTokens { width: usize::MAX, ..tokens }, "raise `hidden`"),
            (MoeTokens { quantise: 1, ..tokens }, "arrive as e4m3"),
        ] {
            assert_refused(layer.dispatch(tokens, routes, rows), words);
        }
        for (routes, words) in [
            (MoeRoutes { id_type: FLOAT32, ..routes }, "`routes->idType` is 7"),
            (MoeRoutes { weights: rows.weights, has_weights: 0, ..routes }, "`routes->weights` is set"),
            (MoeRoutes { tokens: usize::MAX, ..routes }, "beyond the address space"),
        ] {
            assert_refused(layer.dispatch(tokens, routes, rows), words);
        }
        for (rows, words) in [
            (MoeRows { size: 0, ..rows }, "`received->size` is 0"),
            (MoeRows { origins: null_mut(), ..rows }, "`origins` is null"),
            (MoeRows { has_weights: 0, ..rows }, "`received->weights` is set"),
            (MoeRows { width: 2, ..rows }, "`origins` has 4 elements"),
        ] {
            assert_refused(layer.dispatch(tokens, routes, rows), words);
        }
        // SAFETY: the call is refused before it touches anything, and the group is empty.
        unsafe {
            assert_refused(symfuseMoeSendResults(&raw const rows, null_mut(), null_mut()), "`moe` is null");
            assert_eq!([symfuseGroupStart(), layer.dispatch(tokens, routes, rows)], [SUCCESS, INVALID_USAGE]);
            assert!(symfuseGroupEnd() == INVALID_USAGE && last_error().contains("cannot be part of a group"));
        }
        assert_eq!((layer.floats[2].read()?, layer.integers[2].read()?), (vec![9.0; 4 * ROOM], vec![9]));
        assert_made(layer.dispatch(tokens, routes, rows));
        comm.synchronize()
    });
}

#[test]
fn a_peers_call_does_not_pair_with_the_one_after_a_refusal() {
    let ran = on_threads(World::cpu(RANKS, &Options::new()).unwrap().into_ranks(), |comm| {
        let mut rank = Rank::new(comm, &CollectiveOptions::new())?;
        let handle = &raw mut rank;
        // SAFETY: the rank outlives the calls.
        let comm = unsafe { &(*handle).comm };
        let layer = Layer::new(comm, handle)?;
        if comm.rank() == 0 {
            assert_refused(layer.dispatch(MoeTokens::default(), layer.routes, layer.rows), "INITIALIZER");
        }
        layer.dispatch(layer.tokens, layer.routes, layer.rows);
        // SAFETY: the same.
        Ok(comm.synchronize().is_err() && unsafe { symfuseCommGetAsyncError(handle) } != SUCCESS)
    });
    assert_eq!(ran.unwrap(), [true; RANKS]);
}

#[test]
fn one_ranks_bad_options_refuse_every_ranks_set_up() {
    on_each_rank(|comm, handle| {
        for (bad, words) in [
            (MoeOptions { size: 0, ..OPTIONS }, "SYMFUSE_MOE_OPTIONS_INITIALIZER"),
            (MoeOptions { layout: 2, ..OPTIONS }, "`options->layout` is 2"),
            (MoeOptions { reserved: 1, ..OPTIONS }, "`options->reserved` is 1"),
            (MoeOptions { top_k: 0, ..OPTIONS }, "`top_k` is 0"),
            (MoeOptions { block_threads: 33, ..OPTIONS }, "`block_threads` is 33"),
        ] {
            let (mut moe, is_at_fault) = (null_mut(), comm.rank() == 1);
            let options = if is_at_fault { bad } else { OPTIONS };
            // SAFETY: the rank is live.
            let status = unsafe { symfuseMoeCreate(&raw mut moe, handle, &raw const options) };
            assert!(status != SUCCESS && moe.is_null());
            assert!(last_error().contains(if is_at_fault { words } else { "rank 1" }), "{}", last_error());
        }
        Ok(())
    });
}

#[test]
fn one_thread_creates_all_handles_and_they_may_outlive_their_ranks() {
    let ranks = on_threads(World::cpu(2, &Options::new()).unwrap().into_ranks(), |comm| {
        Rank::new(comm, &CollectiveOptions::new())
    });
    let comms = Vec::from_iter(ranks.unwrap().into_iter().map(|rank| Box::into_raw(Box::new(rank))));
    let (mut moes, options) = ([null_mut(); 2], MoeOptions { max_tokens: 3, alignment: 4, ..OPTIONS });
    let [mut first, mut count, mut rows, mut bytes] = [0; 4];
    // SAFETY: the arrays have two elements, and nothing is used after its own destruction.
    unsafe {
        for (comms, ranks) in [([comms[1], comms[0]], 2), ([comms[0], comms[1]], 1)] {
            assert_refused(symfuseMoeCreateAll(moes.as_mut_ptr(), comms.as_ptr(), ranks, &OPTIONS), "in order");
        }
        assert_made(symfuseMoeCreateAll(moes.as_mut_ptr(), comms.as_ptr(), 2, &raw const options));
        assert_made(symfuseMoeGetLocalExperts(moes[1], &raw mut first, &raw mut count));
        assert_made(symfuseMoeGetRows(moes[1], 3, &raw mut rows));
        assert_made(symfuseMoeGetScratchBytes(moes[1], &raw mut bytes));
        assert!([first, count, rows] == [2, 1, 8] && bytes > 0);
        assert_refused(symfuseMoeGetRows(moes[1], 3, null_mut()), "`rows` is null");

        assert_eq!([symfuseMoeDestroy(moes[0]), symfuseMoeDestroy(null_mut())], [SUCCESS; 2]);
        comms.iter().for_each(|&comm| assert_made(symfuseCommDestroy(comm)));
        assert_refused(symfuseMoeGetRows(moes[1], 3, &raw mut rows), "has been destroyed");
        assert_made(symfuseMoeDestroy(moes[1]));
    }
}

#[test]
fn the_all_to_all_packs_what_the_counts_say() {
    on_each_rank(|comm, handle| {
        let (own, mut inbox) = (comm.rank() as u16, null_mut());
        let options = InboxOptions { size: size_of::<InboxOptions>(), max_bytes: 4, ..InboxOptions::default() };
        let (send, send_counts) = (filled(comm, &[0, 1, 2].map(|row| 10 * own + row))?, filled(comm, &[1i64, 0, 2])?);
        let (recv, counts) = (filled(comm, &[99u16; 6])?, filled(comm, &[9i32; RANKS])?);
        // SAFETY: the buffers have these lengths, and outlive the calls.
        unsafe {
            assert_made(symfuseInboxCreate(&raw mut inbox, handle, &raw const options));
            let run = |row_bytes, code| {
                symfuseAlltoAllv(
                    send.1,
                    3,
                    send_counts.1,
                    recv.1,
                    6,
                    counts.1.cast(),
                    row_bytes,
                    code,
                    inbox,
                    null_mut(),
                )
            };
            assert_refused(run(2, FLOAT32), "`countType` is 7");
            assert_refused(run(0, INT64), "a row has 0 bytes");
            assert_made(run(2, INT64));
            assert_eq!(recv.0.read()?, [[0, 10, 20, 99, 99, 99], [99; 6], [1, 2, 11, 12, 21, 22]][usize::from(own)]);
            assert_eq!(counts.0.read()?, [[1, 0, 2][usize::from(own)]; RANKS]);
            assert_made(symfuseInboxDestroy(inbox));
        }
        Ok(())
    });
}
