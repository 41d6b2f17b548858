//! Whether a rank's sends and receives still pair up with its peers'.
//!
//! Nothing travels with a message to tell which it is. So after a refused one, a peer would take the
//! next for it, and the rank makes no more until all ranks have compared their accounts.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use crate::{Result, Transfer, require};

#[derive(Default)]
pub(crate) struct Messages {
    /// The hashes of its sends less those of its receives. Over all ranks that is zero when all have paired up.
    balance: AtomicU32,
    is_in_doubt: AtomicBool,
}

impl Messages {
    pub fn count(&self, &Transfer { sender, receiver, send, bytes, .. }: &Transfer) {
        let [from, to] = [sender, receiver].map(|rank| rank.unwrap_or_default().into());
        let hash = crc32fast::hash(bytemuck::bytes_of(&[from, to, bytes]));
        self.balance.fetch_add(if send.is_some() { hash } else { hash.wrapping_neg() }, Ordering::Relaxed);
    }

    pub fn refuse(&self) {
        self.is_in_doubt.store(true, Ordering::Relaxed);
    }

    pub fn check(&self) -> Result<()> {
        require!(
            !self.is_in_doubt.load(Ordering::Relaxed),
            "an earlier `send` or `recv` of this rank was refused, and a peer could take this one for it; call \
             `host_barrier` on all ranks, at a point where every message has been received"
        );
        Ok(())
    }

    /// `gather` tells every rank's value.
    pub fn settle(&self, gather: impl FnOnce(u64) -> Result<Vec<u64>>) -> Result<()> {
        if gather(self.balance.load(Ordering::Relaxed).into())?.into_iter().sum::<u64>() as u32 == 0 {
            self.is_in_doubt.store(false, Ordering::Relaxed);
        }
        Ok(())
    }
}
