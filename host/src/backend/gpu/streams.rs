//! Which streams a rank's calls may go to, and their order there.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use cudarc::driver::{CudaStream, result, sys};

use super::Gpu;
use super::cuda::capture::{Open, Relaxed};
use super::cuda::graph::Graph;
use super::cuda::stream::{PER_THREAD, green_part};
use crate::backend::rank::{OwnedStream, Recording, Streams};
use crate::backend::stream::Entered;
use crate::common::threads::lock;
use crate::{Error, Result, Stream, require};

impl Gpu {
    pub fn stream(&self) -> Arc<CudaStream> {
        lock(&self.member().order).stream()
    }

    /// The rank's own stream, once it waits for the calls made on others.
    pub fn settled_stream(&self) -> Result<Arc<CudaStream>> {
        lock(&self.member().order).settled_stream()
    }

    pub fn set_stream(&self, stream: Arc<CudaStream>) -> Result<()> {
        self.check_cudarc_stream(&stream)?;
        lock(&self.member().order).set_stream(stream)
    }

    pub fn idle_stream(&self) -> &CudaStream {
        &self.member().idle_stream
    }

    /// Lends `stream`, or the rank's own.
    pub(super) fn on<R>(&self, stream: Option<Stream<'_>>, work: impl FnOnce(Stream<'_>) -> R) -> R {
        match stream {
            Some(stream) => work(stream),
            None => work(Stream::from(&self.stream())),
        }
    }

    pub fn check_cudarc_stream(&self, stream: &CudaStream) -> Result<()> {
        require!(
            !Stream::Cudarc(stream).is_per_thread(),
            "the per-thread stream is a different one on each thread; use `new_stream`"
        );
        require!(
            !stream.cu_stream().is_null() || stream.context().cu_ctx() == self.context().cu_ctx(),
            "the default stream is not of the primary context of GPU {}; use `new_stream`",
            self.context().ordinal(),
        );
        self.partition(Stream::Cudarc(stream)).and_then(|_| self.sharing().check_stream(Stream::Cudarc(stream)))
    }

    /// How many multiprocessors the stream has, if it is a green context's. It fails unless that or
    /// the stream shares the memory and the modules of the rank's context.
    pub fn partition(&self, stream: Stream<'_>) -> Result<Option<u32>> {
        let (context, own) = (stream.context()?, self.context());
        if context == own.cu_ctx() {
            return Ok(None);
        }
        let part = green_part(context)?.filter(|&(device, _)| device == own.cu_device());
        part.map(|(_, multiprocessors)| Some(multiprocessors)).ok_or_else(|| {
            Error::InvalidArgument(format!(
                "the stream is not of the primary context of GPU {}, where this rank runs, nor of a green context \
                 there; create it there",
                own.ordinal(),
            ))
        })
    }
}

impl OwnedStream for Arc<CudaStream> {
    fn stream(&self) -> Stream<'_> {
        self.into()
    }
}

impl Streams for Gpu {
    fn new_stream(&self) -> Result<Box<dyn OwnedStream>> {
        let (_context, _mode) = (self.enter()?, Relaxed::begin()?);
        Ok(Box::new(self.context().new_stream()?))
    }

    fn settle(&self) -> Result<()> {
        self.settled_stream().map(drop)
    }

    fn enter(&self) -> Result<Entered> {
        let mut entered = Entered::anywhere()?;
        entered.0.take_if(|callers| *callers == self.context().cu_ctx());
        entered.0.map_or(Ok(()), |_| self.context().bind_to_thread())?;
        Ok(entered)
    }

    fn check_thread(&self) -> Result<()> {
        require!(
            self.member().options.is_in_place_of_nccl() || !self.member().connection.nccl.is_in_group(),
            "this call is between ncclGroupStart and ncclGroupEnd, where it would run ahead of NCCL's calls; make it \
             outside, or in a `group` or symfuseGroupStart that ends after NCCL's"
        );
        Ok(())
    }

    /// Waiting for the rank's own stream would draw another into its capture.
    fn check_stream(&self, stream: Stream<'_>) -> Result<()> {
        let Stream::Cudarc(cudarc) = stream else {
            return self.partition(stream).and_then(|_| self.sharing().check_stream(stream));
        };
        self.check_cudarc_stream(cudarc)?;
        require!(
            !Stream::from(&self.stream()).is_capturing()? || stream.is_capturing()?,
            "the communicator's stream is being captured and this one is not; leave out `on`"
        );
        Ok(())
    }

    /// The default streams are those of the current context. So where that is a green one, this orders
    /// its stream with the rank's of the same handle, to which `call` goes.
    fn around_call(&self, stream: Option<Stream<'_>>, call: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        let Some(stream @ Stream::Raw(..=PER_THREAD)) = stream else { return call() };
        let (own, callers) = (self.context(), result::ctx::get_current()?);
        let part = callers.filter(|&callers| callers != own.cu_ctx()).map(green_part).transpose()?.flatten();
        if part.is_none_or(|(device, _)| device != own.cu_device()) {
            return call();
        }
        let event = self.enter().and_then(|_context| Ok(own.new_event(None)?))?;
        let called = stream.record(&event).and_then(|()| {
            let _context = self.enter()?;
            stream.wait(&event)?;
            call().and(stream.record(&event))
        });
        let outcome = called.and(stream.wait(&event));
        // Its drop makes its own context current.
        Entered::anywhere().map(|_context| drop(event)).and(outcome)
    }

    fn follow_calls(&self, stream: Option<Stream<'_>>) -> Result<()> {
        lock(&self.member().order).before(stream)
    }

    fn precede_calls(&self, stream: Option<Stream<'_>>) -> Result<()> {
        lock(&self.member().order).after(stream)
    }

    fn begin_call(&self) {
        self.sharing().begin_call();
    }

    fn end_call(&self, has_begun: bool) {
        if has_begun { self.sharing().end_call() } else { self.withdraw_claims() }
    }

    fn join_streams(&self, [waiter, awaited]: [Option<Stream<'_>>; 2]) -> Result<()> {
        self.on(waiter, |waiter| self.on(awaited, |awaited| waiter.join(awaited, self.context())))
    }

    fn capture(&self, record: Box<dyn FnOnce() -> Result<()> + '_>) -> Result<Box<dyn Recording>> {
        let (stream, order) = (self.stream(), || lock(&self.member().order));
        let graph = Graph::capture(&stream, || {
            order().own_capture = Open::on(Stream::from(&stream))?.map(|open| open.id);
            record()
        });
        order().own_capture = None;
        Ok(Box::new((graph?, self.clone())))
    }

    fn is_idle(&self) -> bool {
        let (stream, _mode) = (self.settled_stream(), Relaxed::begin());
        stream.is_ok_and(|stream| {
            // SAFETY: the stream is live. Asking after one that is being captured would end the capture.
            Stream::from(&stream).is_capturing().is_ok_and(|is_capturing| !is_capturing)
                && unsafe { sys::cuStreamQuery(stream.cu_stream()) } != sys::CUresult::CUDA_ERROR_NOT_READY
        })
    }

    fn synchronize(&self) -> Result<()> {
        let _mode = Relaxed::begin()?;
        self.member().await_unwatched_nccl()?;
        Ok(self.settled_stream()?.synchronize()?)
    }

    fn quiesce(&self) -> Result<()> {
        self.member().quiesce()
    }
}

impl Recording for (Graph, Gpu) {
    fn replay(&mut self) -> Result<()> {
        let (graph, gpu) = self;
        let (member, _context) = (gpu.member(), gpu.enter()?);
        gpu.sharing().overlap.has_room_for_any();
        member
            .has_unwatched_nccl
            .fetch_or(member.has_captured_unwatched_nccl.load(Ordering::Relaxed), Ordering::Relaxed);
        gpu.follow_calls(None)?;
        graph.launch(&gpu.stream()).and(gpu.precede_calls(None))
    }
}
