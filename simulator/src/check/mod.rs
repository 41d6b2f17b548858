//! Happens-before under PTX's memory model.
//!
//! Each actor has a [`View`] of what has happened before its next access. Syncs, streams and the host pass views on,
//! and so do flags, by [release and acquire](ordering). The [shadow] of each byte has the accesses that a later one
//! could race with.

mod history;
#[cfg(symfuse_sanitize)]
pub(crate) mod lines;
mod ordering;
mod shadow;

use core::num::NonZero;
use core::panic::Location;
use core::ptr::NonNull;

pub(crate) use history::{History, Joins};
pub(crate) use ordering::{Released, View};
pub(crate) use shadow::{Flag, Record, Shadow};

use crate::libraries::Library;
use crate::machine::STREAMS;

/// How an atomic access or a fence orders other accesses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "they are PTX's")]
#[repr(C)]
pub struct Order {
    pub acquires: bool,
    pub releases: bool,
}

/// The threads for which an access is atomic and ordered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs, reason = "they are PTX's")]
#[repr(u8)]
pub enum Scope {
    Block,
    Gpu,
    System,
}

impl Scope {
    pub(crate) const ALL: [Self; 3] = [Self::Block, Self::Gpu, Self::System];

    /// The scopes up to this one.
    pub(crate) fn and_narrower(self) -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().take(self as usize + 1)
    }
}

/// A thread, or a rank's host: its rank, stream, block and index, from the high bits down.
///
/// The launches of a stream have the same actors, which is sound because each follows the one before.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Actor(pub u64);

impl Actor {
    pub const BLOCK_BITS: u32 = 10;
    pub const STREAM_BITS: u32 = Self::BLOCK_BITS + 31;
    const RANK_BITS: u32 = Self::STREAM_BITS + 8;

    /// The block's first thread.
    pub fn new(rank: u32, stream: u32, block: u32) -> Self {
        Self(
            u64::from(rank) << Self::RANK_BITS
                | u64::from(stream) << Self::STREAM_BITS
                | u64::from(block) << Self::BLOCK_BITS,
        )
    }

    pub fn host(rank: u32) -> Self {
        Self::new(rank, STREAMS, 0)
    }

    pub fn with_thread(self, thread: u16) -> Self {
        Self(self.0 | u64::from(thread))
    }

    pub fn rank(self) -> u32 {
        (self.0 >> Self::RANK_BITS) as u32
    }

    pub fn stream(self) -> u32 {
        (self.0 >> Self::STREAM_BITS) as u8 as u32
    }

    pub fn block(self) -> u32 {
        (self.0 >> Self::BLOCK_BITS) as u32 & u32::MAX >> 1
    }

    pub fn is_host(self) -> bool {
        self.stream() == STREAMS
    }

    /// A number that it has in common with just the actors in its `scope`.
    pub fn domain(self, scope: Scope) -> u64 {
        (self.0 >> [Self::BLOCK_BITS, Self::RANK_BITS, 63][scope as usize]) << 2 | scope as u64
    }

    /// The narrowest scope that has both.
    pub fn distance(self, other: Self) -> Scope {
        Scope::ALL.into_iter().find(|&scope| self.domain(scope) == other.domain(scope)).unwrap_or(Scope::System)
    }
}

/// Where in the source an actor is.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Site {
    #[default]
    Unknown,
    Call(ByAddress),
    /// The return address of a raw access's hook.
    #[cfg(symfuse_sanitize)]
    Code(usize),
}

/// That of a `Location`, which may be a guest's. Comparing the text would be slow.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct ByAddress(pub NonZero<usize>);

impl ByAddress {
    pub fn of(location: &'static Location<'static>) -> Self {
        Self(NonNull::from(location).expose_provenance())
    }
}

impl Site {
    pub fn source(self) -> Option<(String, u32)> {
        match self {
            Self::Unknown => None,
            // SAFETY: it is a static `Location`, which the library that has it reads.
            Self::Call(ByAddress(address)) => Some(unsafe {
                Library::at(address.get()).map_or_else(
                    || {
                        let location = NonNull::<Location<'static>>::with_exposed_provenance(address).as_ref();
                        (location.file().to_owned(), location.line())
                    },
                    |guest| guest.source(address.get()),
                )
            }),
            #[cfg(symfuse_sanitize)]
            Self::Code(address) => lines::of(address),
        }
    }
}

/// What the accesses of a block's threads have in common, at one site and between two of its syncs or releases.
pub(crate) struct Step {
    pub block: Actor,
    pub time: u64,
    pub site: Site,
    pub kernel: Option<&'static str>,
    pub call: u32,
}
