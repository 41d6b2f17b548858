//! Runs each test on each target, and provides its worlds.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::process::ExitCode;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use libtest_mimic::{Arguments, Completion, Trial};
use symfuse::{Error, Options, Ptx, World, include_ptx};

/// Its kernels are those whose registers and code size are limited.
pub static BENCHMARK_PTX: Ptx = include_ptx!("benchmarks");
pub static FUSION_PTX: Ptx = include_ptx!("fusion");
pub static LSA_PTX: Ptx = include_ptx!("lsa");
pub static TOOLBOX_PTX: Ptx = include_ptx!("toolbox");
pub static MULTIMEM_PTX: Ptx = include_ptx!("multimem");
/// Only the multimem instructions are replaced, by loops over the ranks.
pub static EMULATED_PTX: Ptx = include_ptx!("emulated");
pub static CHECKED_PTX: Ptx = include_ptx!("checked");
pub static EXPERIMENTAL_PTX: Ptx = include_ptx!("experimental");

/// Why a test did not pass.
pub enum Stop {
    Skipped(String),
    Failed(String),
}

impl<E: std::error::Error> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Failed(error.to_string())
    }
}

pub type Outcome<T = ()> = Result<T, Stop>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Target {
    Cpu,
    /// The ranks are dealt out to all GPUs in turn, with the switch emulated.
    Gpu,
    /// The same on GPU 0 alone, for what needs ranks that share a GPU or a context.
    OneGpu,
    /// One rank per GPU, with a real switch.
    Multicast,
}

pub const BOTH: &[Target] = &[Target::Cpu, Target::Gpu];
pub const WITH_SWITCH: &[Target] = &[Target::Cpu, Target::Gpu, Target::Multicast];
pub const CPU: &[Target] = &[Target::Cpu];
pub const GPU: &[Target] = &[Target::Gpu];
pub const ONE_GPU: &[Target] = &[Target::OneGpu];

/// NCCL takes seconds to start, so tests that leave a world healthy share it.
static WORLDS: Mutex<BTreeMap<(Target, usize), Arc<World>>> = Mutex::new(BTreeMap::new());

impl Target {
    /// A world of `ranks`. With a real switch there is one rank per GPU, and `ranks` is a minimum.
    pub fn world(self, ranks: usize) -> Outcome<Arc<World>> {
        let mut worlds = WORLDS.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(world) = worlds.get(&(self, ranks)).filter(|world| world.each(|comm| comm.synchronize()).is_ok()) {
            return Ok(world.clone());
        }
        let world = Arc::new(self.new_world(ranks, Duration::from_secs(if self == Self::Cpu { 60 } else { 10 }))?);
        worlds.insert((self, ranks), world.clone());
        Ok(world)
    }

    /// One that looks for no races, for sweeps of arithmetic over protocols that other tests check.
    pub fn world_for_bits(self, ranks: usize) -> Outcome<Arc<World>> {
        match self {
            Self::Cpu => Ok(Arc::new(self.world_with(ranks, &Options::new().check_races(false))?)),
            _ => self.world(ranks),
        }
    }

    pub fn new_world(self, ranks: usize, timeout: Duration) -> Outcome<World> {
        self.world_with(ranks, &Options::new().timeout(timeout))
    }

    pub fn world_with(self, ranks: usize, options: &Options) -> Outcome<World> {
        let world = match self {
            Self::Cpu => World::cpu(ranks, options),
            Self::Gpu => World::gpu(&(0..ranks).map(device_of).collect::<Outcome<Vec<_>>>()?, options),
            Self::OneGpu => World::gpu(&vec![0; ranks], options),
            Self::Multicast => {
                let gpus = skip_without_gpu(symfuse::gpus())?;
                // Some tests split the ranks in two.
                let needed = ranks.next_multiple_of(2);
                if gpus.len() < needed || !gpus.iter().all(|gpu| gpu.multicast) {
                    return Err(Stop::Skipped(format!("needs {needed} GPUs with multicast")));
                }
                World::gpu(&(0..gpus.len().min(8) & !1).collect::<Vec<_>>(), options)
            }
        };
        skip_without_gpu(world)
    }

    pub fn multimem_ptx(self) -> Ptx {
        if self == Self::Multicast { MULTIMEM_PTX } else { EMULATED_PTX }
    }

    /// Whether the host is asked for a multicast group. The emulating GPU build makes up its own.
    pub fn has_switch(self) -> bool {
        matches!(self, Self::Cpu | Self::Multicast)
    }
}

pub fn device_of(rank: usize) -> Outcome<usize> {
    Ok(rank % skip_without_gpu(symfuse::gpus())?.len())
}

pub fn skip_without_gpu<T>(result: symfuse::Result<T>) -> Outcome<T> {
    result.map_err(|error| match error {
        Error::NoGpu(_) => Stop::Skipped("no GPU".to_owned()),
        Error::NoNccl(_) | Error::OldNccl { .. } => Stop::Skipped(error.to_string()),
        _ => error.into(),
    })
}

/// Asserts that `result` is an error whose message has all of `words`.
#[track_caller]
pub fn assert_error<T: Debug>(result: symfuse::Result<T>, words: &[&str]) {
    let message = result.expect_err("the call should have failed").to_string();
    assert!(words.iter().all(|word| message.contains(word)), "expected {words:?} in: {message}");
}

#[derive(Default)]
pub struct Suite {
    trials: Vec<Trial>,
    /// What comes between a test's target and its name.
    folder: String,
}

impl Suite {
    /// Puts `folder` into the names of the tests that `register` adds for targets, so that a filter picks them all.
    pub fn within(&mut self, folder: &str, register: impl FnOnce(&mut Self)) {
        self.folder = format!("{folder}::");
        register(self);
        self.folder.clear();
    }

    pub fn add(&mut self, targets: &[Target], name: &str, test: impl Fn(Target) -> Outcome + Clone + Send + 'static) {
        for &target in targets {
            let test = test.clone();
            let prefix = format!("{target:?}").to_lowercase().replace("onegpu", "gpu");
            self.add_once(&format!("{prefix}::{}{name}", self.folder), move || test(target));
        }
    }

    pub fn add_once(&mut self, name: &str, test: impl FnOnce() -> Outcome + Send + 'static) {
        self.trials.push(Trial::ignorable_test(name, || match test() {
            Ok(()) => Ok(Completion::Completed),
            Err(Stop::Skipped(why)) => Ok(Completion::ignored_with(why)),
            Err(Stop::Failed(why)) => Err(why.into()),
        }));
    }

    pub fn run(self) -> ExitCode {
        // Tests share worlds, and one's set-up could wait for another's kernels on a shared GPU.
        let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
        let conclusion = libtest_mimic::run(&arguments, self.trials);
        WORLDS.lock().unwrap_or_else(PoisonError::into_inner).clear();
        conclusion.exit_code()
    }
}

/// Registers functions of this module under their own names.
macro_rules! tests {
    ($suite:ident, $targets:expr, $($test:ident),* $(,)?) => {
        let module = module_path!().rsplit("::").next().unwrap_or_default();
        $($suite.add($targets, &format!("{module}::{}", stringify!($test)), $test);)*
    };
}

pub(crate) use tests;
