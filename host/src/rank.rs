//! The state of one rank that all its owners share, and how ranks agree during set-up.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use symfuse_kernels::abi::Window;

use crate::health::Health;
use crate::messages::Messages;
use crate::rendezvous::{Rendezvous, Words};
use crate::{Error, Properties, Result, cpu, gpu};

pub(crate) enum Device {
    Gpu(gpu::Device),
    Cpu(cpu::Device),
}

/// Every buffer, device communicator and function holds its rank, so any order of drops is right.
pub(crate) struct Rank {
    pub device: Device,
    pub properties: Properties,
    /// `None` if the ranks are separate processes, which meet through NCCL.
    pub rendezvous: Option<Arc<Rendezvous>>,
    /// How many windows it has had. All ranks count alike.
    pub windows: AtomicU32,
    pub messages: Messages,
}

impl Rank {
    pub fn as_gpu(&self) -> Option<&gpu::Device> {
        match &self.device {
            Device::Gpu(gpu) => Some(gpu),
            Device::Cpu(_) => None,
        }
    }

    pub fn gpu(&self, feature: &str) -> Result<&gpu::Device> {
        self.as_gpu().ok_or_else(|| Error::Unsupported(format!("{feature} needs a GPU, and this is the CPU back end")))
    }

    pub fn health(&self) -> &Health {
        match &self.device {
            Device::Gpu(gpu) => gpu.health(),
            Device::Cpu(cpu) => cpu.health(),
        }
    }

    /// Fails if the rank has. It makes no driver call.
    pub fn check_health(&self) -> Result<()> {
        self.health().check()
    }

    /// Whether its stream has nothing left to run.
    pub fn is_idle(&self) -> bool {
        match &self.device {
            Device::Gpu(gpu) => gpu.is_idle(),
            Device::Cpu(cpu) => cpu.is_idle(),
        }
    }

    /// The address of its [`RankState`](symfuse_kernels::abi::RankState), which starts with its fault sink.
    pub fn state_address(&self) -> u64 {
        match &self.device {
            Device::Gpu(gpu) => gpu.state_address(),
            Device::Cpu(cpu) => cpu.state_address(),
        }
    }

    pub fn abort(&self) {
        self.health().fail(Error::Aborted { rank: self.properties.rank });
        self.rendezvous.iter().for_each(|rendezvous| rendezvous.set_absent(self.properties.rank, true));
    }

    /// A fault is the cause of whatever the wait reports.
    pub fn synchronize(&self) -> Result<()> {
        let waited = match &self.device {
            Device::Gpu(gpu) => gpu.synchronize(),
            Device::Cpu(cpu) => cpu.synchronize(),
        };
        self.check_health().and(waited)
    }

    pub fn require_device_api(&self) -> Result<()> {
        if self.properties.device_api { Ok(()) } else { Err(Error::NoDeviceApi) }
    }

    /// Opens a set-up call. When it returns, all ranks are in the same call with the same `value`
    /// of `what`, and none has a kernel running that a device-wide sync could wait for.
    /// The call must end with another meeting, or a quick rank's next kernel would break that.
    pub fn begin_set_up(&self, call: &'static str, what: &str, value: Result<u64>) -> Result<u64> {
        let value = self.agree(call, what, self.synchronize().and(value))?;
        if let Device::Gpu(gpu) = &self.device {
            gpu.release_retired();
        }
        Ok(value)
    }

    /// Fails on all ranks unless all have the same `value`.
    pub fn agree(&self, call: &'static str, what: &str, value: Result<u64>) -> Result<u64> {
        self.agree_in_runs_of(self.properties.size, call, what, value, &[])
    }

    /// The same for an index into `names`.
    pub fn agree_on_one_of(&self, call: &'static str, what: &str, index: usize, names: &[&str]) -> Result<()> {
        self.agree_in_runs_of(self.properties.size, call, what, Ok(index as u64), names).map(drop)
    }

    /// NCCL picks each rank's offset from what is free there, and a node's switch needs them equal.
    pub fn agree_on_multicast_offset(&self, call: &'static str, window: &Window) -> Result<()> {
        let what = "the multicast offset, which depends on the buffers dropped so far,";
        self.agree_in_runs_of(self.properties.lsa_size, call, what, Ok(window.multicast_offset_4k.into()), &[])
            .map(drop)
    }

    fn agree_in_runs_of(
        &self,
        ranks: u32,
        call: &'static str,
        what: &str,
        value: Result<u64>,
        names: &[&str],
    ) -> Result<u64> {
        let shown = |value: u64| names.get(value as usize).map_or_else(|| value.to_string(), ToString::to_string);
        let (values, first_of) = (self.gather(call, value)?, |rank: usize| rank - rank % ranks as usize);
        match (0..values.len()).find(|&rank| values[rank] != values[first_of(rank)]) {
            None => Ok(values[self.properties.rank as usize]),
            Some(other) => Err(Error::RanksDisagree(format!(
                "`{call}`: {what} is {} on rank {} and {} on rank {other}; it must be the same on all ranks",
                shown(values[first_of(other)]),
                first_of(other),
                shown(values[other]),
            ))),
        }
    }

    /// Fails on all ranks if `outcome` is a failure on any.
    pub fn all_succeed<T>(&self, call: &'static str, outcome: Result<T>) -> Result<T> {
        self.gather(call, outcome.as_ref().map(|_| 0).map_err(Clone::clone))?;
        outcome
    }

    /// Every rank's `value`. A rank that has failed still takes part, so that nobody waits for it.
    pub fn gather(&self, call: &'static str, value: Result<u64>) -> Result<Vec<u64>> {
        let call_id = u64::from(crc32fast::hash(call.as_bytes()));
        let words = [call_id, u64::from(value.is_err()), *value.as_ref().unwrap_or(&0)];
        let all = self.exchange(words, call);
        value?;
        (0..).zip(all?).map(|(rank, [their_call, failed, value])| {
            if their_call != call_id {
                let own = self.properties.rank;
                Err(Error::RanksDisagree(format!(
                    "rank {own} is in `{call}` and rank {rank} in another call; all ranks must make the same set-up \
                     calls in the same order"
                )))
            } else if failed != 0 {
                Err(Error::RankFailed { rank, call })
            } else {
                Ok(value)
            }
        }).collect()
    }

    fn exchange(&self, words: Words, call: &'static str) -> Result<Vec<Words>> {
        match &self.rendezvous {
            Some(rendezvous) => rendezvous.exchange(self.health(), words, call),
            None => self.gpu(call)?.exchange(words, self.properties.size, call),
        }
    }
}

/// What keeps a window or a device communicator alive.
#[expect(dead_code, reason = "held for their drops")]
pub(crate) enum Lease {
    Gpu(gpu::Lease),
    Cpu(Arc<cpu::Extent>),
}
