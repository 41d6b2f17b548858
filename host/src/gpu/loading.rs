//! Loading kernels, which waits for all that run on the GPU: on a shared one, the other ranks' too.

use std::sync::atomic::Ordering;
use std::sync::{Arc, MutexGuard};
use std::thread;
use std::time::Duration;

use super::clique::EntryKey;
use super::member::Member;
use super::{Device, Entry, Stream};
use crate::error::require;
use crate::ptx::{Platform, uses_variables};
use crate::sync::lock;
use crate::wait::Wait;
use crate::{Error, Ptx, Result, driver_version};

impl Device {
    /// Loads an entry for this rank, and for the others on its GPU: by the time that they ask,
    /// this rank's kernel may be waiting for them, and loading would wait for it.
    pub fn load(&self, ptx: Ptx, name: &'static str, bound: Option<u32>) -> Result<Arc<Entry>> {
        self.load_after(ptx, name, bound, || Ok(()))
    }

    /// `admit` runs only if there is something to load, and what it returns is held meanwhile.
    fn load_after<G>(
        &self,
        ptx: Ptx,
        name: &'static str,
        bound: Option<u32>,
        admit: impl FnOnce() -> Result<G>,
    ) -> Result<Arc<Entry>> {
        let (own, key) = (self.member(), |owner| self.key(ptx, name, bound, owner));
        self.clique.entries.get_or_load(own.context.ordinal(), &key(self.index), || {
            let (compute_capability, nccl) = (own.info.compute_capability, own.connection.nccl.version);
            let module = ptx.extract(Platform { compute_capability, driver: driver_version()?, nccl }, name, bound)?;
            let _held = admit()?;
            // Without variables one copy serves all. Several would push each other out of the instruction caches.
            let shared = (!uses_variables(&module)).then(|| Entry::load(own, module.clone(), name, false));
            let shared = shared.transpose()?.map(Arc::new);
            let entries = self.neighbours().map(|(index, member)| {
                let its_own = || Entry::load(member, module.clone(), name, true).map(Arc::new);
                Ok((key(index), shared.clone().map_or_else(its_own, Ok)?))
            });
            entries.collect()
        })
    }

    /// Loading waits for the GPU's running kernels. So unless the entry is there already, this waits
    /// until the GPU's other ranks have enqueued the collectives that this one's are waiting for.
    pub fn load_between_collectives(&self, ptx: Ptx, name: &'static str, bound: Option<u32>) -> Result<Arc<Entry>> {
        let (count, mut wait) =
            (|member: &Member| member.collectives.load(Ordering::Acquire), Wait::new(self.health().timeout));
        while !self.clique.entries.has(self.context().ordinal(), &self.key(ptx, name, bound, self.index))
            && let Some((rank, behind)) = self.neighbours().find(|(_, member)| count(member) < count(self.member()))
        {
            if behind.health.has_broken() || behind.health.has_left.load(Ordering::Relaxed) {
                self.health().fail_for(behind.health.rank);
            }
            self.health().check()?;
            require!(
                !wait.is_over(format_args!("loading `{name}`"), format_args!("rank {rank}")),
                "a kernel cannot be loaded while rank {rank}, on the same GPU, is behind with its collectives; \
                 make each call for all ranks before the next, or put them in a `group`"
            );
            thread::sleep(Duration::from_micros(100));
        }
        self.load_after(ptx, name, bound, || self.hold_neighbours(name))
    }

    /// Keeps them from beginning this rank's next collective. One that has begun it without loading
    /// `name` is in another call, and its kernel would hold the loading up until its deadline.
    fn hold_neighbours(&self, name: &str) -> Result<Vec<MutexGuard<'_, u64>>> {
        let own = *lock(&self.member().collectives_begun);
        let held = self.neighbours().map(|(rank, member)| {
            let begun = lock(&member.collectives_begun);
            Some(begun).filter(|begun| **begun <= own).ok_or_else(|| {
                Error::RanksDisagree(format!(
                    "this call needs the kernel `{name}` and that of rank {rank} did not; all ranks must make the same calls"
                ))
            })
        });
        held.collect()
    }

    /// Counts the launches of one collective.
    pub fn in_collective(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<()> {
        *lock(&self.member().collectives_begun) += 1;
        let enqueued = enqueue();
        self.member().collectives.fetch_add(1, Ordering::Release);
        enqueued
    }

    /// Notes that stage 1 or 2 of a collective is enqueued, and waits for the GPU's other ranks if the call `is_new`.
    ///
    /// NCCL's first launch of a kernel may wait for the GPU, with the driver's lock held. So no kernel of
    /// an earlier or a later stage may be waiting for a neighbour's launch then. The watchdog gives the deadline.
    pub fn end_stage(&self, stage: u64, is_new: bool, stream: Option<Stream<'_>>) -> Result<()> {
        let own = self.member().collectives.load(Ordering::Relaxed) << 2 | stage;
        self.member().stage.store(own, Ordering::Release);
        let is_behind = |(_, member): (_, &Member)| member.stage.load(Ordering::Acquire) < own;
        if is_new && !stream.unwrap_or(Stream::Cudarc(&self.stream())).is_capturing()? {
            while self.neighbours().any(is_behind) {
                self.health().check()?;
                thread::sleep(Duration::from_micros(100));
            }
        }
        Ok(())
    }

    fn key(&self, ptx: Ptx, name: &'static str, bound: Option<u32>, member: usize) -> EntryKey {
        EntryKey { ptx: ptx.identity(), name, bound, member }
    }

    /// The members on this rank's GPU, itself included.
    fn neighbours(&self) -> impl Iterator<Item = (usize, &Member)> {
        self.clique
            .members
            .iter()
            .enumerate()
            .filter(|(_, member)| member.context.ordinal() == self.context().ordinal())
    }
}
