//! Calls that are enqueued together.

use std::cell::RefCell;
use std::fmt;
use std::ptr;
use std::sync::Arc;

use super::call::Call;
use super::{Calls, Collectives};
use crate::error::require;
use crate::gpu::Stream;
use crate::sync::on_threads;
use crate::{Error, Result};

/// Collects the calls that `record` makes, for any number of ranks, and enqueues them when it ends.
///
/// A rank's sends and receives then run side by side, after its collectives, and one thread can
/// drive several ranks through calls that wait on the host. The buffers stay borrowed until the end.
///
/// ```
/// # use symfuse_host::*;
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
/// # use symfuse_host::*;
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
    let group = Group { ranks: RefCell::default(), calls: RefCell::default(), refused: RefCell::default() };
    let recorded = record(&group).and_then(|recorded| group.refused.take().map_or(Ok(recorded), Err));
    let mut ranks = group.ranks.into_inner();
    let prepared = recorded.and_then(|recorded| {
        // Loading waits for running kernels, so all of it comes before the first launch.
        ranks.iter_mut().try_for_each(|(collectives, calls)| collectives.prepare(calls)).map(|()| recorded)
    });
    let dropped = group.calls.into_inner();
    let recorded =
        prepared.inspect_err(|_| dropped.iter().for_each(|&(on, is_message, stream)| on.refuse(is_message, stream)))?;
    if ranks.len() > 1 && ranks.iter().any(|(collectives, calls)| collectives.waits_on_host(calls)) {
        on_threads(ranks, |(collectives, mut calls)| collectives.run(&mut calls))?;
    } else {
        // The later ranks go on whatever happens, or the earlier ones would wait for them.
        ranks.into_iter().map(|(collectives, mut calls)| collectives.run(&mut calls)).fold(Ok(()), Result::and)?;
    }
    Ok(recorded)
}

/// Each checked call, with the bytes in its blocks.
type Deferred<'a> = Vec<(Call<'a>, u64)>;

/// The calls so far of a [`group`].
pub struct Group<'a> {
    ranks: RefCell<Vec<(&'a Collectives, Deferred<'a>)>>,
    /// Each call, checked or not: whether it is a message, and its stream. If the group is refused, so is each of them.
    calls: RefCell<Vec<(&'a Collectives, bool, Option<Stream<'a>>)>>,
    /// Peers would wait for a call that is left out, so a refusal counts even if `record` ignores it.
    refused: RefCell<Option<Error>>,
}

impl<'a> Group<'a> {
    /// One rank's operations, as part of this group.
    pub fn of<'g>(&'g self, collectives: &'a Collectives) -> Calls<'g, 'a> {
        Calls { collectives, stream: None, group: Some(self) }
    }

    pub(super) fn defer(&self, collectives: &'a Collectives, call: Call<'a>, bytes: Result<u64>) -> Result<()> {
        let (mut ranks, rank) = (self.ranks.borrow_mut(), &collectives.rank);
        self.calls.borrow_mut().push((collectives, call.is_message(), call.stream));
        let deferred = bytes.and_then(|bytes| {
            let Some((known, calls)) = ranks.iter_mut().find(|(known, _)| Arc::ptr_eq(&known.rank, rank)) else {
                ranks.push((collectives, vec![(call, bytes)]));
                return Ok(());
            };
            let rank = rank.properties.rank;
            require!(ptr::eq(*known, collectives), "the group has two `Collectives` of rank {rank}; use one of them");
            calls.push((call, bytes));
            Ok(())
        });
        deferred.inspect_err(|error| self.remember(error))
    }

    pub(super) fn refuse(&self, collectives: &'a Collectives, stream: Option<Stream<'a>>, error: &Error) {
        self.calls.borrow_mut().push((collectives, false, stream));
        self.remember(error);
    }

    pub(super) fn cannot_hold(&self, call: &str) -> Result<()> {
        let error = Error::Unsupported(format!("`{call}` cannot be part of a group; call it before or after"));
        self.remember(&error);
        Err(error)
    }

    fn remember(&self, error: &Error) {
        self.refused.borrow_mut().get_or_insert(error.clone());
    }
}

impl fmt::Debug for Group<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").finish_non_exhaustive()
    }
}
