//! Collectives that are described at run time, as NCCL's C functions describe them.

use symfuse_host::{Buffer, Error, Input, Output, Plain, Reduction, Result};
use symfuse_kernels::{ElementType, ReduceOp};

use crate::plain::request::{Buffers, Request};
use crate::{Calls, Collective};

/// A plain collective on raw addresses, for [`Calls::raw`]. In-place layouts are NCCL's.
#[derive(Clone, Copy, Debug)]
pub struct RawCall {
    /// The operation.
    pub collective: Collective,
    /// The address of the input. It is ignored on a rank that sends nothing.
    pub send: u64,
    /// The address of the output. It is ignored on a rank that receives nothing.
    pub recv: u64,
    /// The elements in one chunk.
    pub count: usize,
    /// Their type.
    pub element: ElementType,
    /// It is ignored unless the operation reduces.
    pub op: ReduceOp,
    /// The bits of the scalar of a [`PreMulSum`](crate::PreMulSum), for which `op` is a sum.
    pub scalar: Option<u64>,
    /// Zero if the operation has none.
    pub root: u32,
    /// Whether to treat the buffers as plain even in a window. Within a node, an all-to-all may then be in place, and the
    /// smaller buffer of an all-gather or a reduce-scatter may be any chunk of the larger.
    pub is_staged: bool,
}

impl RawCall {
    /// `None` if the operation only copies.
    pub fn reduction(&self) -> Option<Reduction> {
        self.collective.reduces().then_some(Reduction { op: self.op, element: self.element, scalar: self.scalar })
    }

    /// A push and a ring each load a slice of all chunks before they store that slice.
    fn overlap(&self) -> Option<i64> {
        let (offset, bytes) =
            (self.recv.wrapping_sub(self.send) as i64, self.count.saturating_mul(self.element.bytes()));
        let is_harmless = match self.collective {
            Collective::AllToAll => offset == 0,
            Collective::AllGather | Collective::ReduceScatter => offset.unsigned_abs().is_multiple_of(bytes as u64),
            _ => false,
        };
        (self.is_staged && is_harmless).then_some(offset)
    }

    /// Only the size of `T` counts.
    unsafe fn buffers<'a, T: Plain>(&self, ranks: u32) -> [Option<Buffer<'a>>; 2] {
        let [sent, received] = self.collective.chunks(ranks).map(|chunks| chunks as usize * self.count);
        // SAFETY: the caller's contract.
        let (send, recv) =
            unsafe { (Input::<T>::from_raw(self.send, sent), Output::<T>::from_raw(self.recv, received)) };
        [send.named("send"), recv.named("recv")].map(|side| Some(if self.is_staged { side.staged() } else { side }))
    }
}

impl Calls<'_, '_> {
    /// Makes `call` as the method of its operation would.
    ///
    /// # Errors
    ///
    /// See [the checks](crate::Collectives#checks).
    ///
    /// # Safety
    ///
    /// As for [`Input::from_raw`], for the chunks that the operation has on each side.
    pub unsafe fn raw(&self, call: RawCall) -> Result<()> {
        let (RawCall { collective, count, element, root, .. }, ranks) = (call, self.collectives.properties.size);
        if count.checked_mul(ranks as usize).is_none() {
            let why = "`send` would end beyond the address space; check the count";
            return Err(self.refuse(Error::InvalidArgument(why.to_owned())));
        }
        // SAFETY: the same contract.
        let buffers = Buffers::Apart(unsafe {
            match element.bytes() {
                1 => call.buffers::<u8>(ranks),
                2 => call.buffers::<u16>(ranks),
                4 => call.buffers::<u32>(ranks),
                _ => call.buffers::<u64>(ranks),
            }
        });
        let (item_bytes, reduction, overlap) = (element.bytes(), call.reduction(), call.overlap());
        self.submit(Request { collective, buffers, element: Some(element), item_bytes, reduction, root, overlap })
    }
}
