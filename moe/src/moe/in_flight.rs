//! The inbox holds one call's rows, from their sending to their receipt.

use symfuse_host::{Error, Result};

use crate::moe::exchange::Exchange;

/// What has been sent and not yet received.
#[derive(Default)]
pub struct InFlight(Option<Exchange>);

fn half(verb: &str, is_combine: bool) -> String {
    format!("`{verb}_{}`", if is_combine { "results" } else { "tokens" })
}

impl InFlight {
    pub fn require_none(&self) -> Result<()> {
        let Some(sent) = self.0 else { return Ok(()) };
        let [send, receive] = ["send", "receive"].map(|verb| half(verb, sent.is_combine != 0));
        Err(Error::InvalidArgument(format!(
            "what {send} has sent is still in the inbox; call {receive} first, or give each overlapping batch a `Moe` of its own"
        )))
    }

    /// What has been sent, for its second half.
    pub fn sent(&self, is_combine: bool) -> Result<Exchange> {
        let [send, receive] = ["send", "receive"].map(|verb| half(verb, is_combine));
        let sent = self.0.filter(|sent| (sent.is_combine != 0) == is_combine);
        sent.ok_or_else(|| {
            Error::InvalidArgument(format!("there is nothing for {receive} to receive; call {send} first"))
        })
    }

    /// Follows a call that was enqueued.
    pub fn note(&mut self, exchange: Exchange, is_received: bool) {
        self.0 = (!is_received).then_some(exchange);
    }
}
