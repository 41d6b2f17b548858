//! The operations as methods. Each only describes its call.

use std::any::TypeId;

use symfuse_host::{Input, Output, Plain, Reduction, Result};
use symfuse_kernels::{Element, ElementType, F8E4M3, F8E5M2, bf16, f16};

use crate::Collective::*;
use crate::calls::operations;
use crate::plain::request::{Buffers, Request};
use crate::{Collective, Operator};

/// `None` for a type that is no [`Element`].
fn element_type<T: 'static>() -> Option<ElementType> {
    macro_rules! among {
        ($($type:ty),*) => { None$(.or((TypeId::of::<T>() == TypeId::of::<$type>()).then_some(<$type>::TYPE)))* };
    }
    among!(f32, bf16, f16, f64, F8E4M3, F8E5M2, i8, u8, i16, u16, i32, u32, i64, u64)
}

fn request<T: Plain>(
    collective: Collective,
    buffers: Buffers<'_>,
    reduction: Option<Reduction>,
    root: u32,
) -> Request<'_> {
    Request {
        collective,
        buffers,
        element: element_type::<T>(),
        item_bytes: size_of::<T>(),
        reduction,
        root,
        overlap: None,
    }
}

fn apart<'a, T: Plain>(send: Option<Input<'a, T>>, recv: Option<Output<'a, T>>) -> Buffers<'a> {
    Buffers::Apart([send.map(|send| send.named("send")), recv.map(|recv| recv.named("recv"))])
}

fn in_place<T: Plain>(data: Output<'_, T>) -> Buffers<'_> {
    Buffers::InPlace(data.named("data"))
}

operations! {
    /// Every rank's `recv` gets the reduction of all ranks' `send`.
    fn all_reduce[T: Plain](send: impl Into<Input<'a, T>>, recv: impl Into<Output<'a, T>>, op: impl Operator<T>) =
        |calls| calls.submit(request::<T>(AllReduce, apart(Some(send.into()), Some(recv.into())), Some(op.describe()), 0));

    /// Every rank's `data` becomes the reduction of all ranks'.
    fn all_reduce_in_place[T: Plain](data: impl Into<Output<'a, T>>, op: impl Operator<T>) =
        |calls| calls.submit(request::<T>(AllReduce, in_place(data.into()), Some(op.describe()), 0));

    /// Every rank's `recv` gets the root's `send`. The other ranks' `send` is ignored.
    fn broadcast[T: Plain](send: Option<Input<'a, T>>, recv: impl Into<Output<'a, T>>, root: u32) =
        |calls| calls.submit(request::<T>(Broadcast, apart(send, Some(recv.into())), None, root));

    /// Every rank's `data` becomes the root's.
    fn broadcast_in_place[T: Plain](data: impl Into<Output<'a, T>>, root: u32) =
        |calls| calls.submit(request::<T>(Broadcast, in_place(data.into()), None, root));

    /// The root's `recv` gets the reduction of all ranks' `send`. The other ranks' `recv` is ignored.
    fn reduce[T: Plain](send: impl Into<Input<'a, T>>, recv: Option<Output<'a, T>>, op: impl Operator<T>, root: u32) =
        |calls| calls.submit(request::<T>(Reduce, apart(Some(send.into()), recv), Some(op.describe()), root));

    /// The root's `data` becomes the reduction of all ranks'. The others' stays as it is.
    fn reduce_in_place[T: Plain](data: impl Into<Output<'a, T>>, op: impl Operator<T>, root: u32) =
        |calls| calls.submit(request::<T>(Reduce, in_place(data.into()), Some(op.describe()), root));

    /// Chunk `i` of every rank's `recv` gets rank `i`'s `send`.
    fn all_gather[T: Plain](send: impl Into<Input<'a, T>>, recv: impl Into<Output<'a, T>>) =
        |calls| calls.submit(request::<T>(AllGather, apart(Some(send.into()), Some(recv.into())), None, 0));

    /// Chunk `i` of every rank's `data` becomes that of rank `i`.
    fn all_gather_in_place[T: Plain](data: impl Into<Output<'a, T>>) =
        |calls| calls.submit(request::<T>(AllGather, in_place(data.into()), None, 0));

    /// Rank `i`'s `recv` gets the reduction of chunk `i` of all ranks' `send`.
    fn reduce_scatter[T: Plain](send: impl Into<Input<'a, T>>, recv: impl Into<Output<'a, T>>, op: impl Operator<T>) =
        |calls| calls.submit(request::<T>(ReduceScatter, apart(Some(send.into()), Some(recv.into())), Some(op.describe()), 0));

    /// Chunk `i` of rank `i`'s `data` becomes the reduction of that chunk of all ranks'. The other chunks stay as they are.
    fn reduce_scatter_in_place[T: Plain](data: impl Into<Output<'a, T>>, op: impl Operator<T>) =
        |calls| calls.submit(request::<T>(ReduceScatter, in_place(data.into()), Some(op.describe()), 0));

    /// Chunk `i` of rank `j`'s `recv` gets chunk `j` of rank `i`'s `send`.
    fn all_to_all[T: Plain](send: impl Into<Input<'a, T>>, recv: impl Into<Output<'a, T>>) =
        |calls| calls.submit(request::<T>(AllToAll, apart(Some(send.into()), Some(recv.into())), None, 0));

    /// Chunk `i` of the root's `recv` gets rank `i`'s `send`. The other ranks' `recv` is ignored.
    fn gather[T: Plain](send: impl Into<Input<'a, T>>, recv: Option<Output<'a, T>>, root: u32) =
        |calls| calls.submit(request::<T>(Gather, apart(Some(send.into()), recv), None, root));

    /// Chunk `i` of the root's `data` becomes that of rank `i`.
    fn gather_in_place[T: Plain](data: impl Into<Output<'a, T>>, root: u32) =
        |calls| calls.submit(request::<T>(Gather, in_place(data.into()), None, root));

    /// Rank `i`'s `recv` gets chunk `i` of the root's `send`. The other ranks' `send` is ignored.
    fn scatter[T: Plain](send: Option<Input<'a, T>>, recv: impl Into<Output<'a, T>>, root: u32) =
        |calls| calls.submit(request::<T>(Scatter, apart(send, Some(recv.into())), None, root));

    /// Chunk `i` of rank `i`'s `data` becomes that of the root.
    fn scatter_in_place[T: Plain](data: impl Into<Output<'a, T>>, root: u32) =
        |calls| calls.submit(request::<T>(Scatter, in_place(data.into()), None, root));

    /// Sends to `peer`, which receives as many elements. A send ends only with its receive, so a
    /// rank that does both puts them in a [`group`](crate::group). On a GPU, NCCL does it.
    fn send[T: Plain](send: impl Into<Input<'a, T>>, peer: u32) = |calls| calls.post(send.into().named("send"), peer);

    /// Receives what `peer` sends.
    fn recv[T: Plain](recv: impl Into<Output<'a, T>>, peer: u32) = |calls| calls.post(recv.into().named("recv"), peer);
}
