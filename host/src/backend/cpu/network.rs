//! The emulated NCCL: each rank posts its chunks to those that need them. Unlike NCCL's, a send
//! ends without its receive.

use std::collections::{HashMap, VecDeque};
use std::slice;
use std::sync::{Condvar, Mutex, PoisonError};

use symfuse_kernels::ReduceOp;

use crate::common::health::Health;
use crate::common::threads::lock;
use crate::common::wait::{BETWEEN_LOOKS, Wait};
use crate::{Properties, Reduction, Transfer};

#[derive(Default)]
pub struct Inboxes {
    /// By sender and receiver.
    chunks: Mutex<HashMap<[u32; 2], VecDeque<Vec<u8>>>>,
    delivered: Condvar,
}

impl Inboxes {
    /// # Safety
    ///
    /// The transfers' buffers have their lengths.
    pub unsafe fn run(&self, transfers: &[Transfer], own: &Properties, health: &Health) -> Result<(), String> {
        // A rank that has failed still takes part in the others' transfers, which tell them so.
        let transfers = || transfers.iter().filter(|transfer| !transfer.is_message() || health.check().is_ok());
        for (transfer, send) in transfers().filter_map(|transfer| Some((transfer, transfer.send?))) {
            for (index, peer) in ranks(transfer, own, transfer.receiver) {
                let start = send + if transfer.scatters { index * transfer.bytes } else { 0 };
                // SAFETY: the same contract.
                let chunk = unsafe { bytes_at(start, transfer.bytes as usize) }.to_vec();
                lock(&self.chunks).entry([own.rank, peer]).or_default().push_back(scaled(chunk, transfer.reduction));
                self.delivered.notify_all();
            }
        }
        for (transfer, recv) in transfers().filter_map(|transfer| Some((transfer, transfer.recv?))) {
            let senders = ranks(transfer, own, transfer.sender);
            let chunks = senders.map(|(_, peer)| self.receive([peer, own.rank], transfer.bytes, health));
            let chunks = chunks.collect::<Result<Vec<_>, _>>()?;
            let result = transfer.reduction.map_or_else(|| chunks.concat(), |by| by.op.fold_bytes(by.element, &chunks));
            // SAFETY: the same contract.
            unsafe { (recv as *mut u8).copy_from_nonoverlapping(result.as_ptr(), result.len()) };
        }
        Ok(())
    }

    fn receive(&self, route @ [sender, receiver]: [u32; 2], bytes: u64, health: &Health) -> Result<Vec<u8>, String> {
        let (wait, mut chunks) = (Wait::new(health.timeout), lock(&self.chunks));
        while chunks.get(&route).is_none_or(VecDeque::is_empty)
            && wait.waited() < health.timeout
            && health.check().is_ok()
        {
            chunks = self.delivered.wait_timeout(chunks, BETWEEN_LOOKS).unwrap_or_else(PoisonError::into_inner).0;
            health.tell_long_wait(wait.waited(), sender);
        }
        match chunks.get_mut(&route).and_then(VecDeque::pop_front) {
            Some(chunk) if chunk.len() as u64 == bytes => Ok(chunk),
            Some(chunk) => Err(format!(
                "rank {sender} sent {} bytes and rank {receiver} receives {bytes}; they must match",
                chunk.len()
            )),
            None => Err(format!("rank {sender} sent rank {receiver} nothing in time; give every receive its send")),
        }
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
