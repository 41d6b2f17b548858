//! What the simulator says of a mistake.

use core::fmt;

/// A mistake in a kernel, which a GPU need not have shown. Its text has all of it.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// Which mistake it is.
    pub kind: ReportKind,
    /// Where it is: a buffer and an offset, or a barrier's index.
    pub subject: String,
    /// The accesses, the earlier one first; or in a deadlock, who waits.
    pub parties: Vec<Party>,
    /// The step that is likely to be missing.
    pub mend: String,
    /// That of the order in which the blocks and threads ran.
    pub seed: u64,
}

/// The mistakes that a [`Report`] tells of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReportKind {
    /// Nothing orders two accesses to one byte, one of which writes it.
    Race,
    /// Two groups of one rank use one index of a barrier or a mailbox.
    SharedIndex,
    /// An access is outside its buffer.
    OutOfBounds,
    /// Everyone waits, and nobody can signal.
    Deadlock,
}

/// One who has a part in a [`Report`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Party {
    /// Its rank.
    pub rank: u32,
    /// Its stream, where 0 is the communicator's.
    pub stream: u32,
    /// Its kernel, or `None` for the host.
    pub kernel: Option<&'static str>,
    /// Its block's index.
    pub block: u32,
    /// Its index in the block.
    pub thread: u32,
    /// What it did, such as `reads`.
    pub action: String,
    /// The file and the line, if they are known.
    pub source: Option<(String, u32)>,
}

impl fmt::Display for Party {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rank, stream, kernel, block, thread, action, source } = self;
        match (kernel, stream) {
            (None, _) => write!(f, "the host of rank {rank}")?,
            (Some(kernel), 0) => write!(f, "rank {rank}, block {block}, thread {thread} of `{kernel}`")?,
            (Some(kernel), _) => {
                write!(f, "rank {rank}, block {block}, thread {thread} of `{kernel}` on side stream {stream}")?;
            }
        }
        write!(f, " {action}")?;
        source.iter().try_for_each(|(file, line)| write!(f, ", at {file}:{line}"))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind {
            ReportKind::Race => "a race on",
            ReportKind::SharedIndex => "two groups of one rank use",
            ReportKind::OutOfBounds => "out of bounds:",
            ReportKind::Deadlock => "a deadlock:",
        };
        writeln!(f, "{kind} {}", self.subject)?;
        self.parties.iter().try_for_each(|party| writeln!(f, "  {party}"))?;
        write!(f, "  mend: {}\n  seed: SYMFUSE_SEED={}", self.mend, self.seed)
    }
}

/// The text too, so that it can be read where `main` or a test returns it.
impl fmt::Debug for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
