//! Reading cudarc's memory so that a later write waits for every reader.
//!
//! cudarc keeps one event for a buffer's last read, so of two reads on different streams a write waits
//! only for the later one. A read that is recorded as a write, a claim, waits for the read before it,
//! and every later use waits for it.
//!
//! Ranks that share a GPU may pass one slice to a call, and must not wait for each other's. So
//! there the first claims it, and the others wait only for what the first has waited for.

use std::mem;

use cudarc::driver::{CudaEvent, CudaStream, CudaView, CudaViewMut, SyncOnDrop, sys};

use super::Gpu;
use crate::Result;
use crate::common::threads::lock;

/// One for a call that some rank has yet to enqueue.
pub(super) struct Claim {
    /// The slice's read event and its allocation. Either alone may be a later slice's.
    slice: [u64; 2],
    member: usize,
    call: u64,
    is_readable: CudaEvent,
}

/// Tells the address. `stream` waits for the memory's other users, and its later users wait for `stream` once
/// the guard is dropped.
fn claim<'a, T>(view: CudaView<'a, T>, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
    // SAFETY: cudarc's two views have the same fields in the same order, but for a marker. Nothing is
    // written through this one: it only names the events, which are shared in both.
    unsafe { mem::transmute::<CudaView<'a, T>, CudaViewMut<'a, T>>(view) }.view_ptr_mut(stream)
}

impl Gpu {
    /// Orders a read on `stream`, which is a part of this rank's next call or of none.
    pub fn track_read<'a, T>(
        &'a self,
        view: CudaView<'a, T>,
        stream: &'a CudaStream,
        has_peers: bool,
    ) -> Result<(u64, SyncOnDrop<'a>)> {
        if self.sharing().ranks() == 1 || view.is_empty() {
            return Ok(claim(view, stream));
        }
        let (address, probe) = view.slice(..).view_ptr(self.idle_stream());
        let &SyncOnDrop::Record(Some((last_read, _))) = &*mem::ManuallyDrop::new(probe) else {
            return Ok(view.view_ptr(stream));
        };
        let mut slice = [last_read.cu_event() as u64, 0];
        // SAFETY: the answer is writable, and the size may be left out.
        unsafe { sys::cuMemGetAddressRange_v2(&raw mut slice[1], std::ptr::null_mut(), address) }.result()?;

        let (mut claims, call) = (lock(&self.clique.claims), self.sharing().next_call());
        claims.retain(|claim| self.clique.sharing.iter().any(|rank| rank.next_call() <= claim.call));
        let is_ahead = |claim: &&Claim| claim.member != self.index && claim.call >= call;
        if let Some(first) = claims.iter().filter(is_ahead).find(|claim| claim.slice == slice) {
            // Any write since then waits for a call that this rank has yet to join.
            stream.wait(&first.is_readable)?;
            return Ok((address, SyncOnDrop::Record(Some((last_read, stream)))));
        }
        if !has_peers {
            return Ok(view.view_ptr(stream));
        }
        let claimed = claim(view, stream);
        claims.push(Claim { slice, member: self.index, call, is_readable: stream.record_event(None)? });
        Ok(claimed)
    }

    /// Follows a call that was refused, for which no later write will wait.
    pub(super) fn withdraw_claims(&self) {
        let next = self.sharing().next_call();
        lock(&self.clique.claims).retain(|claim| claim.member != self.index || claim.call < next);
    }
}
