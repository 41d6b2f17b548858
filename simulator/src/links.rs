//! Counts what a launch would ask of the links between GPUs.

/// What a launch moved to and from other ranks.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    /// The bytes loaded from them.
    pub loaded: u64,
    /// The bytes stored to them.
    pub stored: u64,
    /// The most one-way trips that any thread waited for, one after another.
    pub trips: u64,
}

/// A kind of access to memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Access {
    /// A load of data.
    Load,
    /// A load that waits for a peer's store.
    Poll,
    /// A load that only a long wait makes. It is not counted.
    Peek,
    /// Any store.
    Store,
}

impl Traffic {
    /// Counts an access of the thread that has come by `path`.
    pub(crate) fn count(&mut self, path: &mut Path, access: Access, bytes: u64, is_remote: bool) {
        self.follow(path, path.after(access, is_remote));
        match access {
            Access::Load | Access::Poll if is_remote => self.loaded += bytes,
            Access::Store if is_remote => self.stored += bytes,
            _ => {}
        }
    }

    pub(crate) fn follow(&mut self, path: &mut Path, next: Path) {
        (*path, self.trips) = (next, self.trips.max(next.trips));
    }
}

/// The trips behind one thread. Accesses in a row overlap, so only a change of kind adds any.
#[derive(Clone, Copy, Default)]
pub(crate) struct Path {
    pub trips: u64,
    /// Remote loads are under way, and the next store needs their values.
    loading: bool,
    /// It has sent something, and its next poll waits for the peers' counterpart.
    sent: bool,
    /// A fence would wait for remote stores to be acknowledged.
    unacknowledged: bool,
}

impl Path {
    fn after(mut self, access: Access, remote: bool) -> Self {
        match access {
            Access::Poll if !remote => self.trips += u64::from(core::mem::take(&mut self.sent)),
            Access::Load | Access::Poll => self.loading |= remote,
            Access::Peek => {}
            Access::Store => {
                self.trips += 2 * u64::from(core::mem::take(&mut self.loading));
                self.sent |= remote;
                self.unacknowledged |= remote;
            }
        }
        self
    }

    pub fn after_fence(self) -> Self {
        Self { trips: self.trips + 2 * u64::from(self.unacknowledged), unacknowledged: false, ..self }
    }

    /// After a sync, a group is as far behind as its slowest thread.
    pub fn joined(self, other: Self) -> Self {
        match self.trips.cmp(&other.trips) {
            core::cmp::Ordering::Less => other,
            core::cmp::Ordering::Greater => self,
            core::cmp::Ordering::Equal => Self {
                trips: self.trips,
                loading: self.loading || other.loading,
                sent: self.sent || other.sent,
                unacknowledged: self.unacknowledged || other.unacknowledged,
            },
        }
    }
}
