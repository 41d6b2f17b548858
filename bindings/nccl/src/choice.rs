//! Which calls symfuse takes.
//!
//! Every rank must choose alike, so a choice rests only on what NCCL has them all pass alike. A rank's stream, its
//! alignment, its being in place and the rest of its group are no such things.

use std::sync::atomic::Ordering;

use symfuse_collectives::{Algorithm, BufferKind, Collective, Collectives, RawCall, ReduceOp};
use symfuse_host::{nccl_element, nccl_operator};
use symfuse_kernels::ElementType;

use crate::comm::{Comm, Rank};
use crate::lock::lock;
use crate::nccl::call::Call;
use crate::settings::settings;

pub enum Choice<'a> {
    Take(&'a Rank, RawCall),
    /// With the reason.
    PassOn(&'a str),
    /// It would go to NCCL for this reason, and its bits must not depend on its size.
    Refuse(&'a str),
}

pub fn choose<'a>(call: &Call, comm: Option<&'a Comm>) -> Choice<'a> {
    let must_take = settings().is_reproducible && call.collective.reduces();
    let decline = |reason| if must_take { Choice::Refuse(reason) } else { Choice::PassOn(reason) };
    // NCCL does nothing for it, so a rank may leave it out.
    if call.count == 0 {
        return Choice::PassOn("it is empty");
    }
    let Some(comm) = comm else { return decline("its communicator was not created through this library") };
    let outcome =
        if comm.is_in_background.load(Ordering::Acquire) { Some(comm.outcome.wait()) } else { comm.outcome.get() };
    let rank = match outcome.map(|outcome| &outcome.rank) {
        None => return decline("its communicator is not ready"),
        Some(Ok(_)) if comm.is_stopped() => return decline("its communicator was revoked, or aborted by a shrink"),
        Some(Ok(rank)) => rank,
        Some(Err(left)) if left.is_exempt => return Choice::PassOn(&left.reason),
        Some(Err(left)) => return decline(&left.reason),
    };
    if !(0..rank.comm.size() as i32).contains(&call.root) {
        return Choice::PassOn("its root is no rank");
    }
    match describe(call, comm, rank, must_take) {
        Ok(raw) => Choice::Take(rank, raw),
        Err(reason) => decline(reason),
    }
}

/// An error is the reason not to take it.
fn describe(call: &Call, comm: &Comm, rank: &Rank, must_take: bool) -> Result<RawCall, &'static str> {
    let (&Call { collective, send, recv, count, .. }, collectives) = (call, &rank.collectives);
    if call.config.is_some() {
        return Err("it has an ncclCollConfig_t");
    }
    let element = nccl_element(call.data_type).ok_or("symfuse does not know its type")?;
    let bytes = count.checked_mul(element.bytes()).ok_or("its count is too large")?;
    let (op, scalar) = match nccl_operator(call.op) {
        Some(op) => (op, None),
        None if !must_take => return Err("it is a pre-multiplied sum"),
        None => (ReduceOp::Sum, Some(*lock(&comm.scalars).get(&call.op).ok_or("its scalar is in device memory")?)),
    };
    // Ranks may copy the same bytes as different types, and from any address.
    let (element, count) = if collective.reduces() { (element, count) } else { (ElementType::U8, bytes) };
    let raw = RawCall { collective, send, recv, count, element, op, scalar, root: call.root as u32, is_staged: true };
    let is_usual = raw.reduction().is_none_or(|by| Collectives::USUAL.contains(&by));
    if !is_usual && !must_take {
        return Err("it is no sum or average of float32, float16 or bfloat16");
    }
    let kind =
        if is_usual && is_in_windows(&raw, bytes, comm, rank) { BufferKind::Symmetric } else { BufferKind::Plain };
    if !must_take && !collectives.beats_nccl(collective, kind, bytes) {
        return Err("NCCL is expected to be quicker at this size");
    }
    // The other algorithms gain nothing from a window, and without it they ask nothing of the peers' offsets.
    let pulls = || {
        collectives.plan_for(collective, kind, bytes, op, element).is_some_and(|plan| plan.algorithm == Algorithm::Pull)
    };
    Ok(RawCall { is_staged: kind == BufferKind::Plain || !pulls(), ..raw })
}

/// Whether NCCL's own kernels for windows would take it. Those need all ranks to pass the same parts of the same windows.
fn is_in_windows(raw: &RawCall, bytes: usize, comm: &Comm, rank: &Rank) -> bool {
    let has_such_kernels =
        matches!(raw.collective, Collective::AllReduce | Collective::AllGather | Collective::ReduceScatter);
    has_such_kernels && raw.op == ReduceOp::Sum && {
        let (windows, chunks) = (comm.settled_windows(), raw.collective.chunks(rank.comm.size()));
        [raw.send, raw.recv].into_iter().zip(chunks).all(|(start, chunks)| {
            let end = start.saturating_add((bytes as u64).saturating_mul(chunks.into()));
            windows.added.values().any(|window| window.start <= start && end <= window.end)
        })
    }
}
