//! A collective's arguments, and their checks.

use std::cmp::Ordering;

use symfuse_host::{Buffer, Call, Reduction, Result, Stream, require};
use symfuse_kernels::ElementType;

use super::schedule::Schedule;
use super::signature::PlainSignature;
use crate::{Collective, Collectives};

pub enum Buffers<'a> {
    /// `send` and `recv`.
    Apart([Option<Buffer<'a>>; 2]),
    /// The larger side, of which the smaller one is this rank's chunk.
    InPlace(Buffer<'a>),
}

pub struct Request<'a> {
    pub collective: Collective,
    pub buffers: Buffers<'a>,
    /// `None` for a type that can only be copied.
    pub element: Option<ElementType>,
    pub item_bytes: usize,
    pub reduction: Option<Reduction>,
    pub root: u32,
    /// How far `recv` starts after `send`, if our kernels can take that in place of the usual in-place layout.
    pub overlap: Option<i64>,
}

impl<'a> Request<'a> {
    /// Checks all but the addresses, and plans the call.
    pub fn schedule(self, on: &'a Collectives, stream: Option<Stream<'a>>) -> Result<(Schedule, Call<'a, 2>)> {
        let Self { collective, buffers, element, item_bytes, reduction, root, overlap } = self;
        let (own, ranks) = (on.properties.rank, on.properties.size);
        require!(root < ranks, "`root` is {root} and there are {ranks} ranks, numbered from 0");
        let (chunks, [is_loaded, is_stored]) = (collective.chunks(ranks), collective.shared_sides());
        let uses = collective.root_only().map(|root_only| !root_only || own == root);
        let is_in_place = matches!(buffers, Buffers::InPlace(_));
        let (items, [send, recv]) = match buffers {
            Buffers::InPlace(data) => (items_in_chunk(&data, chunks[0].max(chunks[1]))?, [data, Buffer::default()]),
            Buffers::Apart(buffers) => check_apart(buffers, chunks, uses, own)?,
        };
        reduction.filter(|_| on.uses_nccl()).map(|by| on.executor.check_reduction(by)).transpose()?;

        let bytes = items.saturating_mul(item_bytes);
        // In place, the side with one chunk starts this far into the other.
        let offset =
            |side: usize| if chunks[side] < chunks[1 - side] { (own as usize).wrapping_mul(bytes) as u64 } else { 0 };
        let (bytes, offsets) = (bytes as u64, [0, 1].map(offset));
        let schedule = Schedule { collective, bytes, reduction, root, uses, offsets, is_in_place };
        let signature = PlainSignature::new(&schedule, on.algorithm, element, send.is_symmetric());

        // The root's chunk of a raw buffer may be in place, and then the other ranks cannot tell where it is.
        let is_rooted = matches!(collective, Collective::Gather | Collective::Scatter);
        let [send, recv] =
            [send, recv].map(|side| if is_rooted && !side.is_symmetric() { side.staged() } else { side });
        let send = if is_loaded { send.loaded_by_peers() } else { send };
        let buffers = match (is_stored, is_in_place) {
            (true, true) => [send.stored_by_peers(), recv],
            (true, false) => [send, recv.stored_by_peers()],
            (false, _) => [send, recv],
        };
        let mut call = on.executor.call(signature, buffers).on(stream);
        let usual = (collective != Collective::AllToAll).then_some(offsets[1].wrapping_sub(offsets[0]) as i64);
        if let Some(offset) = overlap.filter(|_| !on.uses_nccl()).or(usual) {
            call = call.in_place_at(offset);
        }
        Ok((schedule, if on.lsa_for(collective).is_some() { call } else { call.left_to_nccl() }))
    }
}

fn items_in_chunk(buffer: &Buffer<'_>, chunks: u32) -> Result<usize> {
    let (name, len) = (buffer.name(), buffer.len());
    require!(
        len.is_multiple_of(chunks as usize),
        "`{name}` has {len} elements; that must be a multiple of the {chunks} ranks"
    );
    Ok(len / chunks as usize)
}

/// Leaves out a buffer that this rank has no use for.
fn check_apart(
    mut buffers: [Option<Buffer<'_>>; 2],
    chunks: [u32; 2],
    uses: [bool; 2],
    own: u32,
) -> Result<(usize, [Buffer<'_>; 2])> {
    for (side, name) in ["send", "recv"].into_iter().enumerate() {
        buffers[side].take_if(|_| !uses[side]);
        require!(
            buffers[side].is_some() == uses[side],
            "`{name}` is `None` on rank {own}, which is the root and needs it"
        );
    }
    if let [Some(send), Some(recv)] = &buffers {
        let (from, to, ranks) = (send.len(), recv.len(), chunks[0].max(chunks[1]));
        let mend = || match chunks[0].cmp(&chunks[1]) {
            Ordering::Equal => "; they must match".to_owned(),
            Ordering::Less => format!(", with {ranks} ranks; `recv` must have as many for each rank"),
            Ordering::Greater => format!(", with {ranks} ranks; `send` must have as many for each rank"),
        };
        require!(
            from as u128 * u128::from(chunks[1]) == to as u128 * u128::from(chunks[0]),
            "`send` has {from} elements and `recv` has {to}{}",
            mend()
        );
    }
    let (buffers, side) = (buffers.map(Option::unwrap_or_default), usize::from(!uses[0]));
    Ok((items_in_chunk(&buffers[side], chunks[side])?, buffers))
}
