//! A mixture of experts on a stream of the caller's choice.

use symfuse_host::cudarc::driver::CudaStream;
use symfuse_host::{Error, Stream};

use crate::Moe;

/// One rank's [`Moe`] on another stream.
#[derive(Clone, Copy, Debug)]
pub struct MoeCalls<'a> {
    pub(crate) moe: &'a Moe,
    pub(crate) stream: Option<Stream<'a>>,
}

impl Moe {
    /// The same calls on `stream`, in the order of all this rank's checked calls.
    pub fn on<'a>(&'a self, stream: &'a CudaStream) -> MoeCalls<'a> {
        self.on_stream(Some(Stream::Cudarc(stream)))
    }

    /// The same for a stream of any kind. `None` is the communicator's.
    pub fn on_stream<'a>(&'a self, stream: Option<Stream<'a>>) -> MoeCalls<'a> {
        MoeCalls { moe: self, stream }
    }
}

impl MoeCalls<'_> {
    /// Takes the place of a call that your own checks have refused, so that the peers do not pair theirs with this rank's
    /// next. It passes `error` on. A receive needs none, and can be made again.
    pub fn refuse(&self, error: Error) -> Error {
        self.moe.channel.executor.refuse(self.stream);
        error
    }
}
