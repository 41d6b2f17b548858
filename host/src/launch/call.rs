//! A checked call, up to its launches.

use std::panic::{self, AssertUnwindSafe};

use super::launches::Running;
use crate::common::signature::Signed;
use crate::memory::tracking::{InUse, Tracking};
use crate::{Buffer, Error, Executor, Launches, Result, Side, Signature, Stream, require};

/// One rank's call with `N` buffers, from [`Executor::call`]. If it is dropped, it is [refused](Executor::refuse).
#[must_use = "a call that is not run is refused"]
pub struct Call<'a, const N: usize> {
    terms: Terms<'a>,
    buffers: [Buffer<'a>; N],
    has_run: bool,
}

#[derive(Clone, Copy)]
struct Terms<'a> {
    executor: &'a Executor,
    signed: Signed,
    stream: Option<Stream<'a>>,
    has_peers: bool,
    in_place_offset: Option<i64>,
    is_nccls: bool,
}

impl Executor {
    /// Describes a call. All ranks make the same calls in the same order, with the same `signature`.
    pub fn call<'a, S: Signature, const N: usize>(&'a self, signature: S, buffers: [Buffer<'a>; N]) -> Call<'a, N> {
        self.declare::<S>();
        let signed = Signed::new(&signature);
        let terms =
            Terms { executor: self, signed, stream: None, has_peers: true, in_place_offset: None, is_nccls: false };
        Call { terms, buffers, has_run: false }
    }
}

impl<'a, const N: usize> Call<'a, N> {
    /// Sends it to `stream`, which may be any of this rank's GPU but the per-thread one. `None` is the communicator's.
    pub fn on(mut self, stream: impl Into<Option<Stream<'a>>>) -> Self {
        self.terms.stream = stream.into();
        self
    }

    /// Makes it a call of this rank alone, whose kernels wait for no peer.
    pub fn alone(mut self) -> Self {
        self.terms.has_peers = false;
        self
    }

    /// Lets two buffers overlap if the later one starts exactly `offset` bytes after the earlier.
    pub fn in_place_at(mut self, offset: i64) -> Self {
        self.terms.in_place_offset = Some(offset);
        self
    }

    /// Says that NCCL gets its shared buffers. NCCL knows a window even if it is [staged](crate::SymView::staged).
    pub fn left_to_nccl(mut self) -> Self {
        self.terms.is_nccls = true;
        self
    }

    /// Makes the checks of [`run`](Self::run) ahead of it, and tells where the buffers are. It orders nothing.
    ///
    /// # Errors
    ///
    /// As there.
    pub fn check(&mut self) -> Result<[Side; N]> {
        let _context = self.terms.executor.rank.device.enter()?;
        self.terms.admit()?;
        let mut sides = [Side::default(); N];
        self.terms.acquire(&mut self.buffers, &mut sides, None)?;
        Ok(sides)
    }

    /// Checks the buffers and the stream, and has `enqueue` check the rest and make the launches. It only enqueues.
    ///
    /// # Errors
    ///
    /// If a buffer or the stream is another rank's or GPU's, a written buffer overlaps another, or this rank
    /// has failed; and the error of `enqueue`. Up to its first launch that, or a panic, refuses the call, and later it fails the rank.
    pub fn run(mut self, enqueue: impl FnOnce(Launches<'_>, [Side; N]) -> Result<()>) -> Result<()> {
        self.has_run = true;
        let mut enqueue = Some(enqueue);
        self.terms.run(&mut self.buffers, &mut [Side::default(); N], &mut |launches, sides| {
            enqueue.take().map_or(Ok(()), |enqueue| enqueue(launches, std::array::from_fn(|index| sides[index])))
        })
    }
}

impl<const N: usize> Drop for Call<'_, N> {
    fn drop(&mut self) {
        if self.terms.has_peers && !self.has_run {
            self.terms.executor.refuse(self.terms.stream);
        }
    }
}

impl Terms<'_> {
    fn admit(&self) -> Result<()> {
        self.executor.rank.admit(self.stream)
    }

    /// Fills `sides` in, and completes the signature.
    fn acquire<'b>(
        &'b self,
        buffers: &'b mut [Buffer<'_>],
        sides: &mut [Side],
        tracking: Option<&'b Tracking<'b>>,
    ) -> Result<(Signed, Vec<InUse<'b>>)> {
        let (mut signed, mut in_use) = (self.signed, Vec::new());
        for (index, buffer) in buffers.iter_mut().enumerate() {
            // An empty buffer is not touched, so it may be anywhere.
            let is_shared = buffer.is_shared.map(|is_shared| is_shared && !buffer.is_empty());
            let (side, guard) = buffer.acquire(&self.executor.rank, self.stream, tracking)?;
            in_use.extend(guard);
            sides[..index].iter().try_for_each(|earlier| self.keep_apart(earlier, &side))?;
            let location = side.place.location.filter(|_| self.is_nccls || side.place.is_symmetric());
            for is_stored in [false, true].into_iter().filter(|&is_stored| is_shared[usize::from(is_stored)]) {
                signed = signed.with_buffer(is_stored, location, side.bytes());
            }
            sides[index] = side;
        }
        Ok((signed, in_use))
    }

    fn keep_apart(&self, earlier: &Side, later: &Side) -> Result<()> {
        let distance = |[from, to]: [u64; 2]| Some(to.wrapping_sub(from) as i64);
        let is_in_place = distance([earlier.place.address, later.place.address]) == self.in_place_offset;
        for starts @ [first, second] in earlier.place.overlaps(earlier.bytes(), later.place, later.bytes()) {
            require!(
                !(earlier.is_written || later.is_written) || is_in_place && distance(starts) == self.in_place_offset,
                "`{}` at {first:#x} and `{}` at {second:#x} overlap; keep them apart{}",
                earlier.name,
                later.name,
                if self.in_place_offset.is_some() { ", or lay them out in place" } else { "" },
            );
        }
        Ok(())
    }

    fn run(
        &self,
        buffers: &mut [Buffer<'_>],
        sides: &mut [Side],
        enqueue: &mut dyn FnMut(Launches<'_>, &[Side]) -> Result<()>,
    ) -> Result<()> {
        let &Self { executor, stream, has_peers, .. } = self;
        executor.in_turn(stream, &mut || {
            let running = Running::new(executor, self.signed, stream, has_peers);
            let is_tracked = buffers.iter().any(Buffer::is_tracked);
            let tracking = || if is_tracked { Tracking::of(&executor.rank, stream, has_peers) } else { Ok(None) };
            let refuse = |error| running.close(Err(error), &[]);
            let tracking = self.admit().and_then(|()| tracking()).or_else(|error| refuse(error).map(|()| None))?;
            let (signed, _in_use) = match self.acquire(buffers, sides, tracking.as_ref()) {
                Ok(acquired) => acquired,
                Err(error) => return refuse(error),
            };
            // A program may catch the panic and go on, and its next call must not pair with the peers' last.
            let enqueued = panic::catch_unwind(AssertUnwindSafe(|| enqueue(running.launches(signed, sides), sides)));
            let enqueued = enqueued.unwrap_or_else(|cause| {
                let _ = running.close(Err(Error::InvalidArgument("a checked call has panicked".to_owned())), sides);
                panic::resume_unwind(cause)
            });
            running.close(enqueued.and_then(|()| running.conclude(sides)), sides)
        })
    }
}
