//! How ranks come to be.

use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use pyo3::prelude::*;
use symfuse_collectives::{Algorithm, CollectiveOptions};
use symfuse_host::{Communicator, Error, Options, Result, UniqueId, nccl_version};

use crate::error::{detached, exception};
use crate::rank::Rank;
use crate::state::State;

const BETWEEN_SIGNAL_CHECKS: Duration = Duration::from_millis(50);

#[pyclass(frozen, module = "symfuse._native")]
pub struct Settings(Options, CollectiveOptions);

#[pymethods]
impl Settings {
    #[new]
    fn new(
        timeout: Option<f64>,
        algorithm: &str,
        staging_bytes: Option<usize>,
        tuning_file: Option<PathBuf>,
        recoverable: bool,
        check_races: bool,
    ) -> PyResult<Self> {
        let refusal = |message| Err(exception(&Error::InvalidArgument(message)));
        let algorithm = match algorithm {
            "lsa" => Algorithm::Lsa,
            "multimem" => Algorithm::Multimem,
            "nccl" => Algorithm::Nccl,
            _ => return refusal(format!("`algorithm` is '{algorithm}'; pass 'lsa', 'multimem' or 'nccl'")),
        };
        if let Some(seconds) = timeout.filter(|seconds| seconds.is_nan() || *seconds <= 0.0) {
            return refusal(format!("`timeout` is {seconds}; pass a positive number of seconds, or math.inf for none"));
        }
        let timeout = timeout.map(|seconds| Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX));
        let options = Options::new().fatal_failures(!recoverable).check_races(check_races);
        let mut collectives = CollectiveOptions::new().algorithm(algorithm);
        collectives = staging_bytes.into_iter().fold(collectives, CollectiveOptions::staging_bytes);
        collectives = tuning_file.into_iter().fold(collectives, CollectiveOptions::tuning_file);
        Ok(Self(timeout.into_iter().fold(options, Options::timeout), collectives))
    }
}

/// The ranks that this process has of one communicator.
#[pyclass(frozen, module = "symfuse._native")]
pub struct World {
    ranks: Arc<symfuse_host::World>,
    options: CollectiveOptions,
}

impl World {
    fn open(
        py: Python<'_>,
        settings: &Settings,
        open: impl FnOnce(&Options) -> Result<symfuse_host::World> + Send,
    ) -> PyResult<Self> {
        detached(py, || Ok(Self { ranks: Arc::new(open(&settings.0)?), options: settings.1 }))
    }
}

#[pymethods]
impl World {
    #[staticmethod]
    fn join(py: Python<'_>, id: [u8; 128], rank: u32, size: u32, device: usize, settings: &Settings) -> PyResult<Self> {
        let id = UniqueId::from_bytes(id);
        Self::open(py, settings, |options| Communicator::join(id, rank, size, device, options).map(Into::into))
    }

    #[staticmethod]
    fn gpu(py: Python<'_>, devices: Vec<usize>, settings: &Settings) -> PyResult<Self> {
        Self::open(py, settings, |options| symfuse_host::World::gpu(&devices, options))
    }

    #[staticmethod]
    fn cpu(py: Python<'_>, ranks: usize, settings: &Settings) -> PyResult<Self> {
        Self::open(py, settings, |options| symfuse_host::World::cpu(ranks, options))
    }

    fn rank(&self, py: Python<'_>, index: usize) -> PyResult<Rank> {
        detached(py, || State::new(self.ranks.clone(), index, &self.options).map(Rank::new))
    }

    /// The calling thread stays free for Ctrl-C, which aborts all ranks.
    fn each(&self, py: Python<'_>, work: Py<PyAny>) -> PyResult<()> {
        let run = |comm: &Communicator| {
            let has_succeeded = Python::attach(|py| work.call1(py, (comm.rank(),))?.is_truthy(py));
            has_succeeded.unwrap_or(false).then_some(()).ok_or(Error::InvalidArgument(String::new()))
        };
        py.detach(|| {
            let (running, ended) = mpsc::channel::<()>();
            thread::scope(|scope| {
                // The caller has the ranks' exceptions.
                scope.spawn(|| drop((self.ranks.each(run), running)));
                while ended.recv_timeout(BETWEEN_SIGNAL_CHECKS) == Err(mpsc::RecvTimeoutError::Timeout) {
                    Python::attach(|py| py.check_signals()).inspect_err(|_| self.ranks.abort())?;
                }
                Ok(())
            })
        })
    }
}

#[pyfunction]
pub fn check_nccl(py: Python<'_>) -> PyResult<()> {
    detached(py, || nccl_version(&Options::new()).map(drop))
}

#[pyfunction]
pub fn unique_id(py: Python<'_>) -> PyResult<Vec<u8>> {
    detached(py, || Ok(UniqueId::new(&Options::new())?.to_bytes().into()))
}

#[pyfunction]
pub fn prepare_shared_gpu(ranks: u32) -> PyResult<()> {
    // SAFETY: its caller keeps other threads from the environment, as for Python's own `os.environ`.
    unsafe { symfuse_host::prepare_shared_gpu(ranks) }.map_err(|cause| exception(&cause))
}
