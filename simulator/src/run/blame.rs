//! Writes the reports: who did what where, and which step is likely to be missing.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::{State, Target};
use crate::check::{Actor, Record, Scope, Site};
use crate::machine::{Failure, Launch, Presence};
use crate::memory::Place;
use crate::report::{Party, Report, ReportKind};

fn party(actor: Actor, kernel: Option<&'static str>, site: Site, action: impl Into<String>) -> Party {
    let (thread, action) = (actor.0 as u32 % (1 << Actor::BLOCK_BITS), action.into());
    let stream = if actor.is_host() { 0 } else { actor.stream() };
    Party { rank: actor.rank(), stream, kernel, block: actor.block(), thread, action, source: site.source() }
}

fn party_of(record: &Record, action: impl Into<String>) -> Party {
    party(record.actor(), record.step.kernel, record.step.site, action)
}

fn action_of(record: &Record) -> String {
    let verb = if record.is_write() { "writes" } else { "reads" };
    record.scope().map_or_else(|| verb.to_owned(), |scope| format!("{verb} atomically, in `Scope::{scope:?}`"))
}

impl State {
    fn launch_of(&self, actor: Actor) -> Option<&Launch> {
        Some(self.gpus[actor.rank() as usize].streams.get(actor.stream() as usize)?.run.as_ref()?.launch())
    }

    fn report(&self, kind: ReportKind, subject: String, parties: Vec<Party>, mend: impl Into<String>) -> Report {
        Report { kind, subject, parties, mend: mend.into(), seed: self.machine.seed }
    }

    /// All ranks hear of it, since the one that finds it is an accident. Only the first mistake is one for sure.
    fn fail_all(&mut self, kind: ReportKind, subject: String, parties: Vec<Party>, mend: impl Into<String>) {
        if self.is_healthy() {
            self.machine.checks_races = false;
            let failure = Failure::Report(Arc::new(self.report(kind, subject, parties, mend)));
            self.machine.ranks.iter().for_each(|rank| rank.monitor.fail(failure.clone()));
        }
    }

    #[cold]
    pub(super) fn report_race(&mut self, target: Target, offset: u64, records @ [earlier, later]: [&Record; 2]) {
        if !self.is_healthy() {
            return;
        }
        let subject = match target {
            Target::Global(place) => self.describe(place, offset as i64, [later.actor(), earlier.actor()]),
            _ => self.block().shared.describe(offset),
        };
        let parties = records.map(|record| party_of(record, action_of(record)));
        self.fail_all(ReportKind::Race, subject, parties.into(), self.missing_step(earlier, later));
    }

    /// In the words of the first of `actors` whose kernel is running.
    fn describe<const N: usize>(&self, place: Place, offset: i64, actors: [Actor; N]) -> String {
        self.memory.describe(place, offset, actors.into_iter().find_map(|actor| self.launch_of(actor)))
    }

    fn missing_step(&self, earlier: &Record, later: &Record) -> String {
        let [first, second] = [earlier, later].map(Record::actor);
        let (scope, has_host) = (first.distance(second), first.is_host() || second.is_host());
        if let Some(narrower) = earlier.scope().min(later.scope()) {
            return if narrower < scope {
                format!("give both accesses `Scope::{scope:?}`, the narrowest that has both threads")
            } else {
                "atomic accesses to the same bytes must have one size".to_owned()
            };
        }
        let flags = (!second.is_host()).then(|| &self.blocks[self.threads[self.current].block].flags_seen);
        let mut flags = flags.into_iter().flatten().filter(|(flag, _)| flag.step.time >= earlier.step.time);
        let link = flags.rfind(|(flag, _)| flag.step.block == earlier.step.block);
        let at = |site: Site| site.source().map_or_else(String::new, |(file, line)| format!(" at {file}:{line}"));
        if let Some((flag, site)) = link.filter(|_| scope > Scope::Block) {
            return format!(
                "the flag that is written{} and read{} does not order them; it needs a release and an acquire in \
                 `Scope::{scope:?}`, with a group sync on each side for the block's other threads",
                at(flag.step.site),
                at(*site),
            );
        }
        match scope {
            Scope::Block => "put a sync between them, of a group that has both threads".to_owned(),
            Scope::Gpu if has_host => {
                "`join` the side stream before the host uses its buffers".to_owned()
            }
            Scope::Gpu if first.stream() != second.stream() => {
                "order the streams with `fork` and `join`, or the kernels with a signal".to_owned()
            }
            Scope::Gpu => "put `GridBarrier::sync` between them, or make both atomic".to_owned(),
            Scope::System if !has_host && first.block() != second.block() => {
                "put a signal or `GridBarrier::sync_ranks` between them; an `LsaBarrier` joins only one block of each rank"
                    .to_owned()
            }
            Scope::System => "put a barrier or a signal between them: a kernel needs one before its first access to a \
                peer's memory, and one that is not relaxed after its last"
                .to_owned(),
        }
    }

    #[cold]
    pub(super) fn report_shared_index(&mut self, what: &str, index: u32, records: [&Record; 2]) {
        let parties = records.map(|record| party_of(record, "opens it"));
        let mend = "give each group an index of its own, such as `block.index()`";
        self.fail_all(ReportKind::SharedIndex, format!("{what} index {index}"), parties.into(), mend);
    }

    #[cold]
    pub(super) fn report_early_access(&mut self, site: Site, address: u64) {
        let (actor, kernel, now) = (self.actor(), Some(self.block().kernel), self.thread().site);
        if let Some(place) = self.memory.place(address) {
            let subject = self.describe(place, place.offset as i64, [actor]) + ", with the stream's earlier kernels";
            let parties = vec![party(actor, kernel, site, "uses it"), party(actor, kernel, now, "awaits them")];
            self.fail_all(ReportKind::Race, subject, parties, "call `await_earlier_kernels` first");
        }
    }

    /// Gives the details of the fault that the current thread will raise for a byte that is `offset` after `base`.
    /// `slice` has an index and the length that it is beyond.
    #[cold]
    pub fn explain_overrun(&mut self, base: u64, offset: i64, action: &str, slice: Option<[u64; 2]>) {
        let (actor, address) = (self.actor(), base.wrapping_add_signed(offset));
        let (subject, mend) = match (self.block().shared.offset_of(base), self.memory.place(base)) {
            (Some(start), _) => (self.block().shared.describe(start.wrapping_add_signed(offset)), SHARED_MEND),
            (_, Some(place)) => (
                self.describe(place, (place.offset as i64).wrapping_add(offset), [actor]),
                match self.memory.reaches(actor.rank(), place) {
                    true => "check the index, the offset and the count against the buffer's length",
                    false => "a kernel reaches only its own rank's plain buffers, and its own node's windows",
                },
            ),
            _ => (format!("address {address:#x}, which is in no buffer"), "check the offset, the count and the peer"),
        };
        let subject =
            slice.map_or(subject.clone(), |[index, len]| format!("index {index} of a slice of {len}: {subject}"));
        let parties = vec![party(actor, Some(self.block().kernel), self.thread().site, action)];
        let report = self.report(ReportKind::OutOfBounds, subject, parties, mend);
        self.machine.ranks[actor.rank() as usize].monitor.explain(report);
    }

    /// Looks for a raw store past the shared memory of a block that has ended.
    pub(super) fn check_canary(&self, block: usize) {
        let block = &self.blocks[block];
        if let Some((thread, site)) = block.raw_shared
            && let Some(offset) = block.shared.overrun()
        {
            let action = "takes the raw pointer through which its block writes there";
            let parties = vec![party(block.actor.with_thread(thread), Some(block.kernel), site, action)];
            let report = self.report(ReportKind::OutOfBounds, block.shared.describe(offset), parties, SHARED_MEND);
            self.machine.ranks[block.actor.rank() as usize].monitor.fail(Failure::Report(Arc::new(report)));
        }
    }

    #[cold]
    pub(super) fn report_deadlock(&mut self) {
        // One thread speaks for all of its launch that wait at its line.
        let mut waiters = BTreeMap::new();
        for (_, thread) in &self.threads {
            let (Some(address), block) = (thread.polls.awaited, &self.blocks[thread.block]) else { continue };
            let own = (block.actor.with_thread(thread.index), block.kernel, thread.site, address, thread.block);
            let key = (block.actor.rank(), block.actor.stream(), thread.site.source());
            let (first, count) = waiters.entry(key).or_insert((own, 0));
            (*first, *count) = (if own.0 < first.0 { own } else { *first }, *count + 1);
        }
        let waits = waiters.into_values().map(|((actor, kernel, site, address, block), count)| {
            let shared = &self.blocks[block].shared;
            let awaited = match (shared.offset_of(address), self.memory.place(address)) {
                (Some(offset), _) => format!(" for {}", shared.describe(offset)),
                (_, Some(place)) => format!(" for {}", self.describe(place, place.offset as i64, [actor])),
                _ => String::new(),
            };
            let others = if count > 1 { format!(", as do {} more", count - 1) } else { String::new() };
            party(actor, Some(kernel), site, format!("waits{awaited}{others}"))
        });
        let idle = (0..).zip(&self.gpus).filter(|(_, gpu)| gpu.runs().next().is_none()).map(|(rank, gpu)| {
            let doing = if gpu.presence == Presence::Meeting { "waits in a set-up call" } else { "has returned" };
            party(Actor::host(rank), None, Site::Unknown, format!("has no kernel running, and {doing}"))
        });
        let parties = waits.chain(idle).collect();
        let mend = match self.gpus.iter().flat_map(|gpu| gpu.runs()).find(|run| run.started < run.launch().blocks()) {
            Some(run) => format!(
                "{} blocks of `{}` cannot start, as an H100 holds {} of them; blocks that wait for each other must \
                 all be resident",
                run.launch().blocks() - run.started,
                run.launch().name,
                run.launch().resident_blocks(),
            ),
            None => "every rank must make the same launches and reach the same barriers, and each wait needs a signal \
                that does not come after it"
                .to_owned(),
        };
        let subject = "everyone waits, and nobody can signal".to_owned();
        // A rank that stays away is what deadlines are for. So these pass at once, and the kernels fail as on a GPU.
        if self.skipped.is_zero() && self.gpus.iter().any(|gpu| gpu.runs().next().is_none()) {
            self.skipped = self.machine.timeout.min(Duration::from_nanos(u64::MAX / 2));
            let report = self.report(ReportKind::Deadlock, subject, parties, mend);
            return self.machine.ranks.iter().for_each(|rank| rank.monitor.explain(report.clone()));
        }
        self.fail_all(ReportKind::Deadlock, subject, parties, mend);
    }
}

const SHARED_MEND: &str = "launch with enough `Grid::shared_bytes`, and keep within them";
