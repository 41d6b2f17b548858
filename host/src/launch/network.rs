//! An executor's own work through NCCL: messages between two ranks, and connecting the rail.

use std::iter;

use symfuse_kernels::abi::{self, Step};
use symfuse_kernels::{ElementType, ReduceOp};

use crate::memory::tracking::{InUse, Tracking};
use crate::{Buffer, Executor, Reduction, Result, Stream, Transfer, require};

/// An [`Input`](crate::Input) to send to `peer`, or an [`Output`](crate::Output) to receive from it.
#[derive(Debug)]
pub struct Message<'a> {
    /// The peer's has as many bytes.
    pub buffer: Buffer<'a>,
    /// A rank, which may be this one.
    pub peer: u32,
    /// `None` is the communicator's.
    pub stream: Option<Stream<'a>>,
}

impl Executor {
    /// Makes the checks of [`exchange`](Self::exchange) ahead of it, and orders nothing.
    ///
    /// # Errors
    ///
    /// As there. The message must then be [refused](Self::refuse_message).
    pub fn check_message(&self, message: &mut Message<'_>) -> Result<()> {
        let _context = self.rank.device.enter()?;
        self.admit(message).and_then(|()| self.acquire(message, None)).map(drop)
    }

    /// Nothing travels with a message to tell which it is. So after one is refused, the rank's later ones are too,
    /// until a [`host_barrier`](crate::Communicator::host_barrier) finds that all have been received.
    pub fn refuse_message(&self) {
        self.rank.messages.refuse();
    }

    /// Has NCCL run `messages` side by side. They are not compared with the peers', as that would need an
    /// order which a peer that groups its messages differently cannot follow.
    ///
    /// # Errors
    ///
    /// If a peer is no rank, a buffer or a stream is another rank's or GPU's, an earlier message was refused, or
    /// this rank has failed.
    pub fn exchange<'a>(&self, messages: &mut [Message<'a>]) -> Result<()> {
        let (rank, Some(first)) = (&self.rank, messages.first().map(|message| message.stream)) else { return Ok(()) };
        let outcome = self.in_turn(first, &mut || {
            let tracking = |message: &Message<'a>| {
                self.admit(message)?;
                if message.buffer.is_tracked() { Tracking::of(rank, message.stream, false) } else { Ok(None) }
            };
            let trackings = messages.iter().map(tracking).collect::<Result<Vec<_>>>()?;
            let acquired =
                iter::zip(&mut *messages, &trackings).map(|(message, with)| self.acquire(message, with.as_ref()));
            let (transfers, _in_use): (Vec<_>, Vec<_>) = acquired.collect::<Result<_>>()?;
            transfers.iter().try_for_each(|&(_, stream)| rank.device.follow_calls(stream))?;
            // SAFETY: the buffers are checked, and their memory is released only after the streams' work.
            let enqueued = unsafe { self.enqueue(&transfers, first) };
            enqueued.and(transfers.iter().try_for_each(|&(_, stream)| rank.device.precede_calls(stream)))
        });
        outcome.inspect_err(|_| self.refuse_message())
    }

    fn admit(&self, &Message { peer, stream, .. }: &Message<'_>) -> Result<()> {
        let (rank, ranks) = (&self.rank, self.rank.properties.size);
        require!(peer < ranks, "`peer` is {peer} and there are {ranks} ranks, numbered from 0");
        rank.admit(stream).and_then(|()| rank.messages.check())
    }

    fn acquire<'a: 'b, 'b>(
        &'b self,
        Message { buffer, peer, stream }: &'b mut Message<'a>,
        tracking: Option<&'b Tracking<'b>>,
    ) -> Result<(Enqueued<'a>, Option<InUse<'b>>)> {
        let ((side, in_use), own) = (buffer.acquire(&self.rank, *stream, tracking)?, self.rank.properties.rank);
        let (address, bytes) = (Some(side.place.address), side.bytes());
        let ([sender, receiver], [send, recv]) = if side.is_written {
            ([*peer, own].map(Some), [None, address])
        } else {
            ([own, *peer].map(Some), [address, None])
        };
        Ok(((Transfer { sender, receiver, send, recv, bytes, ..Transfer::default() }, *stream), in_use))
    }

    /// The node's call check tells a receiver that a sender has given up, and may have passed on anything.
    unsafe fn enqueue(&self, transfers: &[Enqueued<'_>], first: Option<Stream<'_>>) -> Result<()> {
        let (device, control) = (&self.rank.device, &self.control);
        transfers.iter().for_each(|(transfer, _)| self.rank.messages.count(transfer));
        let to = |output| abi::Signature { hash: 1, output, ..abi::Signature::default() };
        let receives = transfers.iter().filter_map(|&(Transfer { recv, bytes, .. }, stream)| {
            Some((to(abi::Output { address: recv?, bytes, keeps_own_part: 0 }), stream))
        });
        let only_sends = receives.clone().next().is_none().then_some((to(abi::Output::default()), first));
        // SAFETY: the same contract.
        unsafe {
            if self.options.unchecked_nccl {
                device.leave_unwatched();
                return device.transfer(transfers);
            }
            control.launch(&control.bare, Step::BEGIN, abi::Signature::default(), first)?;
            let end = |(signature, stream)| control.launch(self.checker_in_node(), Step::END, signature, stream);
            device.transfer(transfers).and(receives.chain(only_sends).try_for_each(end))
        }
    }

    /// NCCL connects ranks in the first call of each of its algorithms, and may wait for the GPU then, while
    /// a peer's kernel waits there for this rank's next. So the set-up makes calls of every size that NCCL
    /// might treat differently.
    pub(super) fn connect_rail(&self) -> Result<()> {
        let (properties, device) = (&self.rank.properties, &self.rank.device);
        let nodes = properties.size / properties.lsa_size;
        if !self.options.through_nccl || self.staging.is_none() || [nodes, properties.lsa_size].contains(&1) {
            return Ok(());
        }
        let ([send, recv], sum) =
            (self.slots().map(|slot| Some(slot.address)), Some(Reduction::new(ReduceOp::Sum, ElementType::U8)));
        device.leave_unwatched();
        for bytes in iter::successors(Some(self.piece_bytes(nodes)), |&bytes| (bytes >= 8).then_some(bytes / 8)) {
            for (scatters, reduction) in [(false, sum), (true, sum), (false, None)] {
                let transfer =
                    Transfer { scatters, reduction, send, recv, bytes, on_rail: true, ..Transfer::default() };
                // SAFETY: a slot holds a chunk for each node, and all ranks are here.
                unsafe { device.transfer(&[(transfer, None)]) }?;
            }
        }
        self.rank.synchronize()
    }
}

type Enqueued<'a> = (Transfer, Option<Stream<'a>>);
