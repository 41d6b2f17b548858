//! Loading kernels, which waits for all that run on the GPU: on a shared one, the other ranks' too.

use std::sync::atomic::Ordering;
use std::sync::{Arc, MutexGuard};
use std::thread;
use std::time::{Duration, Instant};

use super::member::{EntryKey, Member};
use super::{Device, Entry};
use crate::error::require;
use crate::ptx::uses_variables;
use crate::sync::lock;
use crate::{Error, Ptx, Result};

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
        let mut entries = lock(&self.clique.entries);
        let key = |owner| self.key(ptx, name, bound, owner);
        if !entries.contains_key(&key(self.index)) {
            let module = ptx.extract(self.member().info.compute_capability, name, bound)?;
            let _held = admit()?;
            // Without variables one copy serves all. Several would push each other out of the instruction caches.
            let shared = (!uses_variables(&module))
                .then(|| Entry::load(self.member(), module.clone(), name, false))
                .transpose()?
                .map(Arc::new);
            for (index, member) in self.neighbours() {
                let own = || Entry::load(member, module.clone(), name, true).map(Arc::new);
                entries.insert(key(index), shared.clone().map_or_else(own, Ok)?);
            }
        }
        Ok(entries[&key(self.index)].clone())
    }

    /// Loading waits for the GPU's running kernels. So unless the entry is there already, this waits
    /// until the GPU's other ranks have enqueued the collectives that this one's are waiting for.
    pub fn load_between_collectives(
        &self,
        ptx: Ptx,
        name: &'static str,
        bound: Option<u32>,
        timeout: Duration,
    ) -> Result<Arc<Entry>> {
        let (count, start) = (|member: &Member| member.collectives.load(Ordering::Acquire), Instant::now());
        while !lock(&self.clique.entries).contains_key(&self.key(ptx, name, bound, self.index))
            && let Some((rank, _)) = self.neighbours().find(|(_, member)| count(member) < count(self.member()))
        {
            self.check_health()?;
            require!(
                start.elapsed() < timeout,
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
