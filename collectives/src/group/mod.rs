//! Calls that are enqueued together.

mod batch;
mod lanes;

use std::cell::{Cell, RefCell};
use std::{fmt, ptr};

use batch::{Batch, Recorded};
use lanes::Lanes;
use symfuse_host::{Call, Error, Result, Stream};

use crate::Collectives;
use crate::plain::schedule::Schedule;

/// Collects the calls that `record` makes, for any number of ranks, and enqueues them when it ends.
///
/// The collectives of one rank or stream keep their order. A rank's sends and receives run side by side, after its
/// collectives. One thread can drive several ranks, even through calls that wait on the host for their peers. The
/// buffers stay borrowed until the end.
///
/// ```
/// # use {symfuse_collectives::*, symfuse_host::*};
/// let world = World::cpu(3, &Options::new())?;
/// let mut ranks = world.each(|comm| {
///     let (mut send, recv) = (comm.alloc(1)?, comm.alloc::<u32>(1)?);
///     send.write(&[comm.rank()])?;
///     Ok((Collectives::new(comm, &CollectiveOptions::new())?, send, recv))
/// })?;
/// group(|group| {
///     (0..).zip(&mut ranks).try_for_each(|(rank, (collectives, send, recv))| {
///         group.of(collectives).send(&*send, (rank + 1) % 3)?;
///         group.of(collectives).recv(recv, (rank + 2) % 3)
///     })
/// })?;
/// assert_eq!(ranks[0].2.read()?, [2]);
/// # Ok::<(), Error>(())
/// ```
///
/// ```compile_fail,E0502
/// # use {symfuse_collectives::*, symfuse_host::*};
/// fn read_too_soon(collectives: &Collectives, data: &mut SymBuffer<f32>) -> Result<()> {
///     group(|group| {
///         group.of(collectives).all_reduce_in_place(&mut *data, Sum)?;
///         data.read().map(drop)
///     })
/// }
/// ```
///
/// # Errors
///
/// The error of `record`, or of any call's [checks](Collectives#checks). Nothing is enqueued then, and each
/// of its calls counts as refused.
#[doc(alias = "ncclGroupStart", alias = "ncclGroupEnd")]
pub fn group<'a, R>(record: impl FnOnce(&Group<'a>) -> Result<R>) -> Result<R> {
    let group = Group { ranks: RefCell::default(), calls: Cell::new(0), refused: RefCell::default() };
    let recorded = record(&group).and_then(|recorded| group.refused.take().map_or(Ok(recorded), Err));
    let mut lanes = Lanes::new(group.ranks.into_inner());
    match recorded.and_then(|recorded| lanes.prepare().map(|()| recorded)) {
        Ok(recorded) => lanes.run().map(|()| recorded),
        Err(error) => {
            lanes.refuse();
            Err(error)
        }
    }
}

/// The calls so far of a [`group`].
pub struct Group<'a> {
    ranks: RefCell<Vec<Batch<'a>>>,
    calls: Cell<usize>,
    /// Peers would wait for a call that is left out, so a refusal counts even if `record` ignores it.
    refused: RefCell<Option<Error>>,
}

impl<'a> Group<'a> {
    pub(crate) fn add(&self, on: &'a Collectives, add: impl FnOnce(&mut Batch<'a>)) -> Result<()> {
        let (mut ranks, rank) = (self.ranks.borrow_mut(), on.properties.rank);
        let known = ranks.iter().position(|batch| ptr::eq(batch.on, on));
        let is_second = known.is_none() && ranks.iter().any(|batch| batch.on.executor.is_of_same_rank(&on.executor));
        add(match known {
            Some(index) => &mut ranks[index],
            None => ranks.push_mut(Batch::new(on)),
        });
        let two = || Error::InvalidArgument(format!("the group has two `Collectives` of rank {rank}; use one of them"));
        if is_second { Err(self.refuse(two())) } else { Ok(()) }
    }

    pub(crate) fn add_call(
        &self,
        on: &'a Collectives,
        stream: Option<Stream<'a>>,
        schedule: Schedule,
        call: Call<'a, 2>,
    ) -> Result<()> {
        let number = self.calls.replace(self.calls.get() + 1);
        self.add(on, |batch| batch.calls.push_back(Recorded { number, stream, schedule, call }))
    }

    pub(crate) fn refuse(&self, error: Error) -> Error {
        self.refused.borrow_mut().get_or_insert(error.clone());
        error
    }
}

impl fmt::Debug for Group<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").finish_non_exhaustive()
    }
}
