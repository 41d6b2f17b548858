//! The operations as methods. Each only describes its call.

use std::fmt;

use cudarc::driver::CudaStream;

use super::call::{Buffers, Call, Collective, Kind};
use super::group::Group;
use super::operator::Reduction;
use super::{Collectives, Input, Operator, Output};
use crate::element::ElementType;
use crate::gpu::Stream;
use crate::{Plain, Result};

/// One rank's [`Collectives`] on another stream, or in a [`group`](crate::group).
#[derive(Clone, Copy)]
pub struct Calls<'g, 'a> {
    pub(super) collectives: &'a Collectives,
    pub(super) stream: Option<Stream<'a>>,
    pub(super) group: Option<&'g Group<'a>>,
}

impl Collectives {
    /// The same operations on `stream`, which may be any of this rank's GPU but the per-thread one.
    ///
    /// A call there waits for the work that is queued on the communicator's stream. Later use of
    /// its buffers, on any stream, waits for it, and so do this rank's later calls and launches.
    pub fn on<'a>(&'a self, stream: &'a CudaStream) -> Calls<'a, 'a> {
        Calls { collectives: self, stream: Some(Stream::Cudarc(stream)), group: None }
    }

    fn submit<'a>(&'a self, call: Call<'a>) -> Result<()> {
        Calls { collectives: self, stream: None, group: None }.submit(call)
    }
}

impl<'a> Calls<'_, 'a> {
    /// See [`Collectives::on`].
    #[must_use]
    pub fn on(self, stream: &'a CudaStream) -> Self {
        Self { stream: Some(Stream::Cudarc(stream)), ..self }
    }

    pub(super) fn submit(&self, call: Call<'a>) -> Result<()> {
        let mut call = Call { stream: self.stream, ..call };
        let bytes = call.check(&self.collectives.rank);
        match self.group {
            Some(group) => group.defer(self.collectives, call, bytes),
            None => {
                let bytes = bytes.inspect_err(|_| self.collectives.refuse(call.is_message(), call.stream))?;
                self.collectives.run(&mut [(call, bytes)])
            }
        }
    }

    /// For a collective that has no [`Call`], or none yet.
    pub(super) fn telling_peers_of_a_refusal<R>(&self, outcome: Result<R>) -> Result<R> {
        outcome.inspect_err(|error| match self.group {
            Some(group) => group.refuse(self.collectives, self.stream, error),
            None => self.collectives.refuse_on(self.stream),
        })
    }
}

impl fmt::Debug for Calls<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Calls").field(self.collectives).finish()
    }
}

fn describe<'a, T: Plain>(kind: Kind, buffers: Buffers<'a>, reduction: Option<Reduction>, root: u32) -> Call<'a> {
    const { assert!(size_of::<T>() > 0, "an element needs a size") };
    Call { kind, buffers, element: ElementType::of_plain::<T>(), reduction, root, stream: None }
}

fn apart<'a, T>(send: Option<Input<'a, T>>, recv: Option<Output<'a, T>>) -> Buffers<'a> {
    Buffers::Apart([send.map(|send| send.0), recv.map(|recv| recv.0)])
}

fn in_place<T>(data: Output<'_, T>) -> Buffers<'_> {
    Buffers::InPlace(data.0)
}

/// Gives [`Collectives`] and [`Calls`] the same methods.
macro_rules! operations {
    ($($(#[$doc:meta])* fn $name:ident($($parameter:ident: $type:ty),*) = $kind:expr, $buffers:expr, $reduction:expr, $root:expr;)*) => {
        impl Collectives {$(
            $(#[$doc])*
            ///
            /// # Errors
            ///
            /// See [the checks](Self#checks).
            pub fn $name<'a, T: Plain>(&'a self, $($parameter: $type),*) -> Result<()> {
                self.submit(describe::<T>($kind, $buffers, $reduction, $root))
            }
        )*}

        impl<'a> Calls<'_, 'a> {$(
            #[doc = concat!("See [`Collectives::", stringify!($name), "`].")]
            ///
            /// # Errors
            ///
            /// See [the checks](Collectives#checks).
            pub fn $name<T: Plain>(&self, $($parameter: $type),*) -> Result<()> {
                self.submit(describe::<T>($kind, $buffers, $reduction, $root))
            }
        )*}
    };
}

operations! {
    /// Every rank's `recv` gets the reduction of all ranks' `send`.
    fn all_reduce(send: impl Into<Input<'a, T>>, recv: impl Into<Output<'a, T>>, op: impl Operator<T>) =
        Kind::Collective(Collective::AllReduce), apart(Some(send.into()), Some(recv.into())), Some(op.describe()), 0;

    /// Every rank's `data` becomes the reduction of all ranks'.
    fn all_reduce_in_place(data: impl Into<Output<'a, T>>, op: impl Operator<T>) =
        Kind::Collective(Collective::AllReduce), in_place(data.into()), Some(op.describe()), 0;

    /// Every rank's `recv` gets the root's `send`. The other ranks' `send` is ignored.
    fn broadcast(send: Option<Input<'a, T>>, recv: impl Into<Output<'a, T>>, root: u32) =
        Kind::Collective(Collective::Broadcast), apart(send, Some(recv.into())), None, root;

    /// Every rank's `data` becomes the root's.
    fn broadcast_in_place(data: impl Into<Output<'a, T>>, root: u32) =
        Kind::Collective(Collective::Broadcast), in_place(data.into()), None, root;

    /// The root's `recv` gets the reduction of all ranks' `send`. The other ranks' `recv` is ignored.
    fn reduce(send: impl Into<Input<'a, T>>, recv: Option<Output<'a, T>>, op: impl Operator<T>, root: u32) =
        Kind::Collective(Collective::Reduce), apart(Some(send.into()), recv), Some(op.describe()), root;

    /// The root's `data` becomes the reduction of all ranks'. The others' stays as it is.
    fn reduce_in_place(data: impl Into<Output<'a, T>>, op: impl Operator<T>, root: u32) =
        Kind::Collective(Collective::Reduce), in_place(data.into()), Some(op.describe()), root;

    /// Block `i` of every rank's `recv` gets rank `i`'s `send`.
    fn all_gather(send: impl Into<Input<'a, T>>, recv: impl Into<Output<'a, T>>) =
        Kind::Collective(Collective::AllGather), apart(Some(send.into()), Some(recv.into())), None, 0;

    /// Block `i` of every rank's `data` becomes that of rank `i`.
    fn all_gather_in_place(data: impl Into<Output<'a, T>>) =
        Kind::Collective(Collective::AllGather), in_place(data.into()), None, 0;

    /// Rank `i`'s `recv` gets the reduction of block `i` of all ranks' `send`.
    fn reduce_scatter(send: impl Into<Input<'a, T>>, recv: impl Into<Output<'a, T>>, op: impl Operator<T>) =
        Kind::Collective(Collective::ReduceScatter), apart(Some(send.into()), Some(recv.into())), Some(op.describe()), 0;

    /// Block `i` of rank `i`'s `data` becomes the reduction of that block of all ranks'. The other blocks stay as they are.
    fn reduce_scatter_in_place(data: impl Into<Output<'a, T>>, op: impl Operator<T>) =
        Kind::Collective(Collective::ReduceScatter), in_place(data.into()), Some(op.describe()), 0;

    /// Block `i` of rank `j`'s `recv` gets block `j` of rank `i`'s `send`.
    fn all_to_all(send: impl Into<Input<'a, T>>, recv: impl Into<Output<'a, T>>) =
        Kind::Collective(Collective::AllToAll), apart(Some(send.into()), Some(recv.into())), None, 0;

    /// Block `i` of the root's `recv` gets rank `i`'s `send`. The other ranks' `recv` is ignored.
    fn gather(send: impl Into<Input<'a, T>>, recv: Option<Output<'a, T>>, root: u32) =
        Kind::Collective(Collective::Gather), apart(Some(send.into()), recv), None, root;

    /// Block `i` of the root's `data` becomes that of rank `i`.
    fn gather_in_place(data: impl Into<Output<'a, T>>, root: u32) =
        Kind::Collective(Collective::Gather), in_place(data.into()), None, root;

    /// Rank `i`'s `recv` gets block `i` of the root's `send`. The other ranks' `send` is ignored.
    fn scatter(send: Option<Input<'a, T>>, recv: impl Into<Output<'a, T>>, root: u32) =
        Kind::Collective(Collective::Scatter), apart(send, Some(recv.into())), None, root;

    /// Block `i` of rank `i`'s `data` becomes that of the root.
    fn scatter_in_place(data: impl Into<Output<'a, T>>, root: u32) =
        Kind::Collective(Collective::Scatter), in_place(data.into()), None, root;

    /// Sends to `peer`, which receives as many elements. A send ends only with its receive, so a
    /// rank that does both puts them in a [`group`](crate::group). On a GPU, NCCL does it.
    fn send(send: impl Into<Input<'a, T>>, peer: u32) = Kind::Send, apart(Some(send.into()), None), None, peer;

    /// Receives what `peer` sends.
    fn recv(recv: impl Into<Output<'a, T>>, peer: u32) = Kind::Recv, apart(None, Some(recv.into())), None, peer;
}
