//! Sends and receives between simulated ranks. Unlike NCCL's, a send ends without its receive.

use std::collections::{HashMap, VecDeque};
use std::sync::{Condvar, Mutex, PoisonError};

use crate::health::Health;
use crate::sync::lock;
use crate::wait::{BETWEEN_LOOKS, Wait};

#[derive(Default)]
pub struct Post {
    /// By sender and receiver.
    messages: Mutex<HashMap<[u32; 2], VecDeque<Vec<u8>>>>,
    delivered: Condvar,
}

impl Post {
    pub fn send(&self, route: [u32; 2], message: Vec<u8>) {
        lock(&self.messages).entry(route).or_default().push_back(message);
        self.delivered.notify_all();
    }

    pub fn recv(&self, route @ [sender, receiver]: [u32; 2], bytes: u64, health: &Health) -> Result<Vec<u8>, String> {
        let (wait, mut messages) = (Wait::new(health.timeout), lock(&self.messages));
        while messages.get(&route).is_none_or(VecDeque::is_empty)
            && wait.waited() < health.timeout
            && health.check().is_ok()
        {
            messages = self.delivered.wait_timeout(messages, BETWEEN_LOOKS).unwrap_or_else(PoisonError::into_inner).0;
            health.tell_long_wait(wait.waited(), sender);
        }
        match messages.get_mut(&route).and_then(VecDeque::pop_front) {
            Some(message) if message.len() as u64 == bytes => Ok(message),
            Some(message) => Err(format!(
                "rank {sender} sent {} bytes and rank {receiver} receives {bytes}; they must match",
                message.len()
            )),
            None => Err(format!("rank {sender} sent rank {receiver} nothing in time; give every receive its send")),
        }
    }
}
