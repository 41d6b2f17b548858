//! What the CPU back end reports, and what it must let run. The kernels are closures.

mod bounds;
mod litmus;
mod races;
mod waits;

use std::ops::Range;
use std::time::Duration;

use symfuse::kernels::{DevComm, SymPtr, Timeout, kernel};
use symfuse::{
    Communicator, DeviceCommunicator, Function, Grid, Options, Report, ReportKind, Requirements, SideStream, SymBuffer,
    World,
};

use crate::common::harness::{LSA_PTX, Suite};

pub fn register(suite: &mut Suite) {
    bounds::register(suite);
    litmus::register(suite);
    races::register(suite);
    waits::register(suite);
}

const SEEDS: Range<u64> = 0..24;
/// The elements of each window.
const LEN: u32 = 4096;

/// A kernel's parameters.
#[derive(Clone, Copy)]
struct Gpu {
    comm: DevComm,
    data: SymPtr<u32>,
    flags: SymPtr<u32>,
    rank: u32,
}

type Body<'a> = &'a (dyn Fn(Gpu) -> Result<(), Timeout> + Sync);

kernel! {
    unsafe fn call(comm: DevComm, data: SymPtr<u32>, flags: SymPtr<u32>, body: u64) -> Result<(), Timeout> {
        // SAFETY: the host waits for the kernel while the closure lives.
        unsafe { (*(body as *const Body<'_>))(Gpu { comm, data, flags, rank: comm.lsa_team().rank() }) }
    }
}

struct Host {
    data: SymBuffer<u32>,
    flags: SymBuffer<u32>,
    dev_comm: DeviceCommunicator,
    function: Function<(SymPtr<u32>, SymPtr<u32>, u64)>,
}

impl Host {
    fn new(comm: &Communicator) -> symfuse::Result<Self> {
        let requirements = Requirements::new(8).mailbox_threads(32).board_slots(16).grid_barrier(true).multimem(true);
        let (data, flags) = (comm.alloc(LEN as usize)?, comm.alloc(LEN as usize)?);
        Ok(Self { data, flags, dev_comm: comm.device_communicator(requirements)?, function: comm.load(call, LSA_PTX)? })
    }

    /// The closure outlives the world's kernels, as [`with_hosts`] waits for them.
    fn launch(&self, side: Option<&SideStream>, grid: Grid, body: &Body<'_>) -> symfuse::Result<()> {
        let (grid, args) = (grid.barriers(1), (self.data.sym_ptr(), self.flags.sym_ptr(), &raw const *body as u64));
        // SAFETY: the simulator, which is under test, catches the mistakes.
        unsafe {
            match side {
                Some(side) => self.function.launch_beside(side, &self.dev_comm, grid, args),
                None => self.function.launch(&self.dev_comm, grid, args),
            }
        }
    }
}

/// No set-up call comes between `work` and the end.
fn with_hosts<R: Send>(
    options: Options,
    ranks: usize,
    work: impl Fn(&Communicator, &mut Host) -> symfuse::Result<R> + Sync,
) -> symfuse::Result<Vec<R>> {
    World::cpu(ranks, &options)?.each(|comm| {
        let outcome = work(comm, &mut Host::new(comm)?);
        comm.synchronize().and(outcome)
    })
}

/// A wait that ends only by this deadline would fail its test.
fn seeded(seed: u64) -> Options {
    Options::new().seed(seed).timeout(Duration::from_secs(60))
}

/// Each rank's host writes its data, launches `body`, and reads the data.
fn simulate(seed: u64, ranks: usize, grid: Grid, body: Body<'_>) -> symfuse::Result<Vec<Vec<u32>>> {
    with_hosts(seeded(seed), ranks, |_, host| {
        host.data.write(&[0; LEN as usize])?; // host writes
        host.launch(None, grid, &body)?;
        host.data.read() // host reads
    })
}

/// The comment at the end of each party's line, sorted.
fn comments(report: &Report) -> Vec<String> {
    let files = [
        ("mod.rs", include_str!("mod.rs")),
        ("bounds.rs", include_str!("bounds.rs")),
        ("litmus.rs", include_str!("litmus.rs")),
        ("races.rs", include_str!("races.rs")),
        ("waits.rs", include_str!("waits.rs")),
    ];
    let comment = |(file, line): &(String, u32)| {
        let (_, text) = files.iter().find(|(name, _)| file.ends_with(&format!("simulator/{name}")))?;
        Some(text.lines().nth(*line as usize - 1)?.split_once(" // ")?.1.to_owned())
    };
    let mut comments =
        Vec::from_iter(report.parties.iter().map(|party| party.source.as_ref().and_then(comment).unwrap_or_default()));
    comments.sort();
    comments
}

/// On every seed `run` gives a report of `kind` with `words`, whose lines end in the comments of one of `lines`.
#[track_caller]
fn assert_reported<R>(kind: ReportKind, lines: &[&[&str]], words: &[&str], run: impl Fn(u64) -> symfuse::Result<R>) {
    for seed in if kind == ReportKind::Deadlock { 0..3 } else { SEEDS } {
        let Err(error) = run(seed) else { panic!("seed {seed} gave no error") };
        let (report, text) = (error.report().unwrap_or_else(|| panic!("seed {seed}: {error}")), error.to_string());
        let has_words = words.iter().chain([&&*format!("SYMFUSE_SEED={seed}")]).all(|word| text.contains(word));
        let found = comments(report);
        assert!(report.kind == kind && has_words && lines.iter().any(|lines| found == *lines), "{found:?} in: {text}");
    }
}

#[track_caller]
fn assert_clean<R>(run: impl Fn(u64) -> symfuse::Result<R>) {
    SEEDS.for_each(|seed| _ = run(seed).unwrap_or_else(|error| panic!("{error}")));
}
