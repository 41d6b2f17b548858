//! How ranks agree during a set-up call.

use std::fmt;

use symfuse_kernels::abi::Window;

use super::rank::Rank;
use crate::{Error, Result};

/// A [set-up call](crate#set-up-calls) that all ranks are in, from
/// [`Communicator::begin_set_up`](crate::Communicator::begin_set_up).
///
/// Each method is a meeting of all ranks, and fails on all if one is missing or has failed. The call
/// ends with one, as a quick rank's next kernel could hold up a slow rank's allocation.
#[derive(Clone, Copy)]
pub struct SetUp<'a> {
    rank: &'a Rank,
    call: &'static str,
}

impl Rank {
    /// Goes on with a set-up call that has begun.
    pub fn set_up(&self, call: &'static str) -> SetUp<'_> {
        SetUp { rank: self, call }
    }

    /// When it returns, all ranks are in the same call with the same `value` of `what`, and none has a
    /// kernel running that a device-wide sync could wait for.
    pub fn begin_set_up(&self, call: &'static str, what: &str, value: Result<u64>) -> Result<SetUp<'_>> {
        self.set_up(call).agree(what, self.synchronize().and(value))?;
        self.device.release_retired();
        Ok(self.set_up(call))
    }
}

impl SetUp<'_> {
    /// Compares a number that the message calls `what`.
    ///
    /// # Errors
    ///
    /// Unless all ranks have the same `value`.
    pub fn agree(self, what: &str, value: Result<u64>) -> Result<u64> {
        self.agree_in_runs_of(self.rank.properties.size, what, value, &[])
    }

    /// Compares an index into `names`.
    ///
    /// # Errors
    ///
    /// Unless all ranks have the same.
    pub fn agree_on_one_of(self, what: &str, index: usize, names: &[&str]) -> Result<()> {
        self.agree_in_runs_of(self.rank.properties.size, what, Ok(index as u64), names).map(drop)
    }

    /// Passes `outcome` on.
    ///
    /// # Errors
    ///
    /// If it is a failure on any rank.
    pub fn all_succeed<T>(self, outcome: Result<T>) -> Result<T> {
        self.gather(outcome.as_ref().map(|_| 0).map_err(Clone::clone))?;
        outcome
    }

    /// Every rank's `value`.
    ///
    /// # Errors
    ///
    /// If it is a failure on any rank. That rank still takes part, so that nobody waits for it.
    pub fn gather(self, value: Result<u64>) -> Result<Vec<u64>> {
        let Self { rank: Rank { device, properties, rendezvous, .. }, call } = self;
        let (call_id, own) = (u64::from(crc32fast::hash(call.as_bytes())), properties.rank);
        let words = [call_id, u64::from(value.is_err()), *value.as_ref().unwrap_or(&0)];
        let all = match rendezvous {
            Some(rendezvous) => rendezvous.exchange(device.health(), device.simulator(), words, call),
            None => device.meet(words, properties.size, call),
        };
        value?;
        let read = |(rank, [their_call, failed, value]): (u32, [u64; 3])| match (their_call == call_id, failed) {
            (true, 0) => Ok(value),
            (true, _) => Err(Error::RankFailed { rank, call }),
            (false, _) => Err(Error::RanksDisagree(format!(
                "rank {own} is in `{call}` and rank {rank} in another call; all ranks must make the same set-up \
                 calls in the same order"
            ))),
        };
        (0..).zip(all?).map(read).collect()
    }

    /// NCCL picks each rank's offset from what is free there, and a node's switch needs them equal.
    pub(crate) fn agree_on_multicast_offset(self, window: &Window) -> Result<()> {
        let what = "the multicast offset, which depends on the buffers dropped so far,";
        self.agree_in_runs_of(self.rank.properties.lsa_size, what, Ok(window.multicast_offset_4k.into()), &[]).map(drop)
    }

    fn agree_in_runs_of(self, ranks: u32, what: &str, value: Result<u64>, names: &[&str]) -> Result<u64> {
        let shown = |value: u64| names.get(value as usize).map_or_else(|| value.to_string(), ToString::to_string);
        let (values, first_of) = (self.gather(value)?, |rank: usize| rank - rank % ranks as usize);
        match (0..values.len()).find(|&rank| values[rank] != values[first_of(rank)]) {
            None => Ok(values[self.rank.properties.rank as usize]),
            Some(other) => Err(Error::RanksDisagree(format!(
                "`{}`: {what} is {} on rank {} and {} on rank {other}; it must be the same on all ranks",
                self.call,
                shown(values[first_of(other)]),
                first_of(other),
                shown(values[other]),
            ))),
        }
    }
}

impl fmt::Debug for SetUp<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SetUp").field(&self.call).finish()
    }
}
