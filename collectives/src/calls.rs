//! Where a rank's calls go: to a stream, or into a group.

use std::fmt;

use symfuse_host::cudarc::driver::CudaStream;
use symfuse_host::{Buffer, Error, Message, Result, Stream};

use crate::plain::request::Request;
use crate::{Collectives, Group};

/// One rank's [`Collectives`] on another stream, or in a [`group`](crate::group).
#[derive(Clone, Copy)]
pub struct Calls<'g, 'a> {
    pub(crate) collectives: &'a Collectives,
    pub(crate) stream: Option<Stream<'a>>,
    pub(crate) group: Option<&'g Group<'a>>,
}

impl Collectives {
    /// The same operations on `stream`, which may be any of this rank's GPU but the per-thread one.
    ///
    /// A call there waits for the work that is queued on the communicator's stream. Later use of
    /// its buffers, on any stream, waits for it, and so do this rank's later calls and launches.
    pub fn on<'a>(&'a self, stream: &'a CudaStream) -> Calls<'a, 'a> {
        self.on_stream(Some(Stream::Cudarc(stream)))
    }

    /// The same for a stream of any kind. `None` is the communicator's.
    pub fn on_stream<'a>(&'a self, stream: Option<Stream<'a>>) -> Calls<'a, 'a> {
        Calls { collectives: self, stream, group: None }
    }
}

impl<'a> Group<'a> {
    /// One rank's operations, as part of this group.
    pub fn of<'g>(&'g self, collectives: &'a Collectives) -> Calls<'g, 'a> {
        Calls { collectives, stream: None, group: Some(self) }
    }
}

impl<'a> Calls<'_, 'a> {
    /// See [`Collectives::on`].
    #[must_use]
    pub fn on(self, stream: &'a CudaStream) -> Self {
        self.on_stream(Some(Stream::Cudarc(stream)))
    }

    /// See [`Collectives::on_stream`].
    #[must_use]
    pub fn on_stream(self, stream: Option<Stream<'a>>) -> Self {
        Self { stream, ..self }
    }

    /// Takes the place of a collective that your own checks have refused, so that the peers do not
    /// pair theirs with this rank's next. It passes `error` on.
    pub fn refuse(&self, error: Error) -> Error {
        let Some(group) = self.group else {
            self.collectives.executor.refuse(self.stream);
            return error;
        };
        let error = group.refuse(error);
        group.add(self.collectives, |batch| batch.refused.push(self.stream)).err().unwrap_or(error)
    }

    pub(crate) fn submit(&self, request: Request<'a>) -> Result<()> {
        let (schedule, call) = request.schedule(self.collectives, self.stream).map_err(|error| self.refuse(error))?;
        match self.group {
            Some(group) => group.add_call(self.collectives, self.stream, schedule, call),
            None => schedule.run(self.collectives, call),
        }
    }

    pub(crate) fn post(&self, buffer: Buffer<'a>, peer: u32) -> Result<()> {
        let message = Message { buffer, peer, stream: self.stream };
        match self.group {
            Some(group) => group.add(self.collectives, |batch| batch.messages.push(message)),
            None => self.collectives.executor.exchange(&mut [message]),
        }
    }
}

impl fmt::Debug for Calls<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Calls").field(self.collectives).finish()
    }
}

/// Gives [`Collectives`] and [`Calls`] the same methods.
macro_rules! operations {
    ($($(#[$doc:meta])* fn $name:ident[$($generics:tt)*]($($parameter:ident: $type:ty),*) = |$calls:ident| $body:expr;)*) => {
        impl $crate::Collectives {$(
            $(#[$doc])*
            ///
            /// # Errors
            ///
            /// See [the checks](Self#checks).
            pub fn $name<'a, $($generics)*>(&'a self, $($parameter: $type),*) -> Result<()> {
                self.on_stream(None).$name($($parameter),*)
            }
        )*}

        impl<'a> $crate::Calls<'_, 'a> {$(
            #[doc = concat!("See [`Collectives::", stringify!($name), "`](crate::Collectives::", stringify!($name), ").")]
            ///
            /// # Errors
            ///
            /// As there.
            pub fn $name<$($generics)*>(&self, $($parameter: $type),*) -> Result<()> {
                let $calls = self;
                $body
            }
        )*}
    };
}

pub(crate) use operations;
