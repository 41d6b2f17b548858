//! Where the ranks of one process meet during set-up calls.

use std::sync::{Condvar, Mutex, PoisonError};

use symfuse_simulator::{Presence, Simulator};

use crate::common::health::Health;
use crate::common::threads::lock;
use crate::common::wait::{BETWEEN_LOOKS, Wait};
use crate::{Error, Result};

/// What each rank brings to a meeting.
pub(crate) type Words = [u64; 3];

pub(crate) struct Rendezvous {
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    arrived: Vec<Option<Words>>,
    /// Ranks that are known not to come, so that nobody waits out the timeout for them.
    absent: Vec<bool>,
    meetings: u64,
    last_meeting: Vec<Words>,
}

impl Rendezvous {
    pub fn new(ranks: usize) -> Self {
        let state = State { arrived: vec![None; ranks], absent: vec![false; ranks], meetings: 0, last_meeting: vec![] };
        Self { state: Mutex::new(state), changed: Condvar::new() }
    }

    /// Waits for all ranks, and returns what each brought.
    pub fn exchange(
        &self,
        health: &Health,
        simulator: Option<&Simulator>,
        words: Words,
        call: &'static str,
    ) -> Result<Vec<Words>> {
        let (rank, mut state) = (health.rank, lock(&self.state));
        let (meeting, mut wait) = (state.meetings, Wait::new(health.timeout));
        state.arrived[rank as usize] = Some(words);
        simulator.inspect(|simulator| simulator.set_presence(rank, Presence::Meeting));
        while state.meetings == meeting {
            let missing = || (0..state.arrived.len()).filter(|&other| state.arrived[other].is_none());
            let Some(culprit) = missing().find(|&other| state.absent[other]).or(missing().next()) else {
                state.last_meeting = state.arrived.iter_mut().filter_map(Option::take).collect();
                state.meetings += 1;
                simulator.inspect(|simulator| simulator.join_hosts());
                self.changed.notify_all();
                break;
            };
            let is_over = wait.is_over(format_args!("rank {rank}"), format_args!("rank {culprit} to join `{call}`"));
            let aborted = health.check().err().filter(|cause| matches!(cause, Error::Aborted { .. }));
            if state.absent[culprit] || is_over || aborted.is_some() {
                state.arrived[rank as usize] = None;
                simulator.inspect(|simulator| simulator.set_presence(rank, Presence::Running));
                return Err(aborted.unwrap_or(Error::RankMissing {
                    rank: culprit as u32,
                    call,
                    waited: wait.waited(),
                }));
            }
            state = self.changed.wait_timeout(state, BETWEEN_LOOKS).unwrap_or_else(PoisonError::into_inner).0;
        }
        // The next meeting cannot end without this rank, so this is still the one that it joined.
        Ok(state.last_meeting.clone())
    }

    pub fn set_absent(&self, rank: u32, absent: bool) {
        lock(&self.state).absent[rank as usize] = absent;
        self.changed.notify_all();
    }
}
