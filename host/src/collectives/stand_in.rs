//! What NCCL would do, on the CPU back end: each rank posts its blocks to those that need them.
//!
//! The contract is that of [the network](super::network).

use symfuse_kernels::entries::fold_on_host;

use super::ReduceOp;
use super::call::{Collective, Kind, Transfer};
use super::network::{Message, Scope};
use super::operand::Place;
use crate::rank::Rank;
use crate::{Properties, Result, cpu};

pub(super) unsafe fn collective(
    rank: &Rank,
    cpu: &cpu::Device,
    scope: Scope,
    collective: Collective,
    transfer: Transfer,
) -> Result<()> {
    let Properties { rank: own, size, lsa_size, .. } = rank.properties;
    let stride = if scope == Scope::Rail { lsa_size } else { 1 };
    let Transfer { send, recv, bytes, reduction, root, .. } = transfer;
    // The ranks that send, or that receive, each with its place among those that take part.
    let ranks = move |side: usize| {
        let all = (0..).zip((own % stride..size).step_by(stride as usize));
        all.filter(move |&(_, rank)| !collective.root_only()[side] || rank == root)
    };
    let fold = move |op: ReduceOp, element: &str, sources: &[Vec<u8>]| {
        fold_on_host(op.name(), element, sources).ok_or_else(|| format!("NCCL cannot reduce {element}"))
    };
    cpu.run(move |post, health| {
        let has_blocks = collective.blocks(size)[0] > 1;
        for (send, (index, peer)) in send.into_iter().cycle().zip(ranks(1)) {
            // SAFETY: see the module's contract.
            let mut block = unsafe { read(send.at(if has_blocks { index * bytes } else { 0 }), bytes) };
            if let Some((by, scalar)) = reduction.and_then(|by| Some((by, by.scalar?))) {
                let scalars = scalar.to_le_bytes()[..by.element.bytes].repeat(block.len() / by.element.bytes);
                block = fold(ReduceOp::Product, by.element.name, &[block, scalars])?;
            }
            post.send([own, peer], block);
        }
        let Some(recv) = recv else { return Ok(()) };
        let blocks = ranks(0).map(|(_, peer)| post.recv([peer, own], bytes, health)).collect::<Result<Vec<_>, _>>()?;
        let result = reduction.map_or_else(|| Ok(blocks.concat()), |by| fold(by.op, by.element.name, &blocks))?;
        // SAFETY: see the module's contract.
        unsafe { write(recv, &result) };
        Ok(())
    })
}

pub(super) unsafe fn exchange(rank: &Rank, cpu: &cpu::Device, messages: &[Message<'_>]) -> Result<()> {
    let own = rank.properties.rank;
    let mut messages: Vec<_> = messages.iter().map(|&(kind, transfer, _)| (kind, transfer)).collect();
    messages.sort_by_key(|&(kind, _)| kind == Kind::Recv);
    cpu.run(move |post, health| {
        for &(_, Transfer { send, recv, bytes, root: peer, .. }) in messages.iter().filter(|_| health.check().is_ok()) {
            // SAFETY: see the module's contract.
            unsafe {
                send.inspect(|&send| post.send([own, peer], read(send, bytes)));
                if let Some(recv) = recv {
                    write(recv, &post.recv([peer, own], bytes, health)?);
                }
            }
        }
        Ok(())
    })
}

unsafe fn read(place: Place, bytes: u64) -> Vec<u8> {
    // SAFETY: see the module's contract.
    unsafe { std::slice::from_raw_parts(place.address as *const u8, bytes as usize) }.to_vec()
}

unsafe fn write(place: Place, data: &[u8]) {
    // SAFETY: see the module's contract.
    unsafe { (place.address as *mut u8).copy_from_nonoverlapping(data.as_ptr(), data.len()) }
}
