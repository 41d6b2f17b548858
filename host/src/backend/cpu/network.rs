//! The emulated NCCL: a kernel of one thread, which posts its rank's chunks to those that need them. Unlike NCCL's,
//! a send ends without its receive.

use std::slice;

use symfuse_kernels::ReduceOp;
use symfuse_simulator::{Failure, Launch, Monitor as _, thread};

use super::Cpu;
use crate::backend::rank::{Device, Network};
use crate::common::health::Health;
use crate::common::wait::Wait;
use crate::{Properties, Reduction, Result, Stream, Transfer};

impl Network for Cpu {
    unsafe fn transfer(&self, transfers: &[(Transfer, Option<Stream<'_>>)]) -> Result<()> {
        let (monitor, properties) = (self.monitor.clone(), self.properties()?);
        let transfers = Vec::from_iter(transfers.iter().map(|&(transfer, _)| transfer));
        let body = move || {
            // SAFETY: the same contract.
            let outcome = unsafe { run(&transfers, &properties, &monitor.health) };
            outcome.unwrap_or_else(|failure| monitor.fail(Failure::Other(failure)));
        };
        self.launch_on(None, Launch::of_one_thread("NCCL", Box::new(body)));
        Ok(())
    }
}

/// # Safety
///
/// The transfers' buffers have their lengths.
unsafe fn run(transfers: &[Transfer], own: &Properties, health: &Health) -> Result<(), String> {
    // A rank that has failed still takes part in the others' transfers, which tell them so.
    let transfers = || transfers.iter().filter(|transfer| !transfer.is_message() || health.check().is_ok());
    for (transfer, send) in transfers().filter_map(|transfer| Some((transfer, transfer.send?))) {
        for (index, peer) in ranks(transfer, own, transfer.receiver) {
            let start = send + if transfer.scatters { index * transfer.bytes } else { 0 };
            thread::admit(start, transfer.bytes, false);
            // SAFETY: the same contract.
            let chunk = unsafe { bytes_at(start, transfer.bytes as usize) }.to_vec();
            thread::send(peer, scaled(chunk, transfer.reduction));
        }
    }
    for (transfer, recv) in transfers().filter_map(|transfer| Some((transfer, transfer.recv?))) {
        let chunks = ranks(transfer, own, transfer.sender).map(|(_, peer)| receive(peer, transfer.bytes, health));
        let chunks = chunks.collect::<Result<Vec<_>, _>>()?;
        let result = transfer.reduction.map_or_else(|| chunks.concat(), |by| by.op.fold_bytes(by.element, &chunks));
        thread::admit(recv, result.len() as u64, true);
        // SAFETY: the same contract.
        unsafe { (recv as *mut u8).copy_from_nonoverlapping(result.as_ptr(), result.len()) };
    }
    Ok(())
}

fn receive(sender: u32, bytes: u64, health: &Health) -> Result<Vec<u8>, String> {
    let (wait, receiver) = (Wait::new(health.timeout), health.rank);
    loop {
        match thread::receive(sender) {
            Some(chunk) if chunk.len() as u64 == bytes => return Ok(chunk),
            Some(chunk) => {
                let sent = chunk.len();
                return Err(format!(
                    "rank {sender} sent {sent} bytes and rank {receiver} receives {bytes}; they must match"
                ));
            }
            None if wait.waited() >= health.timeout || health.check().is_err() => {
                return Err(format!("rank {sender} sent rank {receiver} nothing in time; give every receive its send"));
            }
            None => health.tell_long_wait(wait.waited(), sender),
        }
        thread::relax();
    }
}

/// The ranks that take part, or the `only` one of them, each with its place among them all.
fn ranks(transfer: &Transfer, own: &Properties, only: Option<u32>) -> impl Iterator<Item = (u64, u32)> {
    let stride = if transfer.on_rail { own.lsa_size } else { 1 };
    let all = (0..).zip((own.rank % stride..own.size).step_by(stride as usize));
    all.filter(move |&(_, rank)| only.is_none_or(|only| rank == only))
}

/// # Safety
///
/// The range can be read. If it is empty its address may be null.
unsafe fn bytes_at<'a>(address: u64, len: usize) -> &'a [u8] {
    // SAFETY: the same contract.
    unsafe { slice::from_raw_parts(address.max(1) as *const u8, len) }
}

fn scaled(chunk: Vec<u8>, reduction: Option<Reduction>) -> Vec<u8> {
    let Some(Reduction { element, scalar: Some(scalar), .. }) = reduction else { return chunk };
    let scalars = scalar.to_le_bytes()[..element.bytes()].repeat(chunk.len() / element.bytes());
    ReduceOp::Product.fold_bytes(element, &[chunk, scalars])
}
