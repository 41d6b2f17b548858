//! What can go wrong. Every message names the cause and the mend.

use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::DriverError;
use symfuse_kernels::{Fault, FaultKind};
use symfuse_simulator::Report;

use crate::Version;

/// A result with symfuse's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say what the fields are")]
pub enum Error {
    /// There is no CUDA driver, or it sees no GPU.
    #[error("no GPU: {0}")]
    NoGpu(String),

    /// NCCL could not be loaded.
    #[error(
        "cannot load NCCL: {0}; install NCCL 2.28.9 or later (pip has nvidia-nccl-cu13 and -cu12), then put its \
         folder on LD_LIBRARY_PATH or name the file in SYMFUSE_NCCL"
    )]
    NoNccl(String),

    /// The loaded NCCL is too old for what was asked.
    #[error(
        "{feature} needs NCCL {needed} or later, and {found} is loaded; put a newer one on LD_LIBRARY_PATH or name it in SYMFUSE_NCCL"
    )]
    #[non_exhaustive]
    OldNccl { feature: &'static str, needed: Version, found: Version },

    /// NCCL's device structures are not what symfuse knows.
    #[error("NCCL {version} gave an unexpected {what}; use a version from 2.28.9 to 2.32")]
    #[non_exhaustive]
    UnknownLayout { version: Version, what: &'static str },

    /// The communicator cannot have windows or device communicators.
    #[error(
        "NCCL reports no device API support for this communicator; it needs peer access between all GPUs of a node, \
         and neither NCCL_WIN_ENABLE nor NCCL_CUMEM_ENABLE may be 0"
    )]
    NoDeviceApi,

    /// Multimem was asked for where there is none.
    #[error(
        "this communicator has no multicast; multimem needs two or more GPUs of sm_90 or later behind an NVLink \
         switch, and NCCL_NVLS_ENABLE not 0; use LSA instead"
    )]
    NoMultimem,

    /// A launch needs more barriers than its device communicator has.
    #[error(
        "the launch needs {needed} barriers and the device communicator has {available}; \
         create it with more, or launch fewer blocks"
    )]
    #[non_exhaustive]
    TooFewBarriers { needed: u32, available: u32 },

    /// Blocks that wait for each other would not all fit on the GPU.
    #[error(
        "{blocks} blocks of {threads} threads per rank cannot be resident together: the GPU, used by {ranks} of the \
         ranks, holds {limit} for each; launch at most that many, or smaller blocks"
    )]
    #[non_exhaustive]
    NotResident { blocks: u32, threads: u32, ranks: u32, limit: u32 },

    /// An argument is wrong. Nothing was launched or written.
    #[error("{0}")]
    InvalidArgument(String),

    /// The back end, the GPU or the communicator cannot do what was asked.
    #[error("{0}")]
    Unsupported(String),

    /// Another rank did not make a set-up call.
    #[error(
        "rank {rank} did not join `{call}` (waited {waited:.1?}); every rank must make the same set-up calls, each \
         from its own thread or process"
    )]
    #[non_exhaustive]
    RankMissing { rank: u32, call: &'static str, waited: Duration },

    /// Not all ranks of a communicator of several processes came in time.
    #[error("not all ranks joined `{call}` within {waited:.1?}; check that all are running, or raise the timeout")]
    #[non_exhaustive]
    RanksLate { call: &'static str, waited: Duration },

    /// Teardown waited in vain for a GPU's kernels, and has leaked what they may use.
    #[error("kernels still run on GPU {device} after {waited:.1?}, so the rank's memory is leaked; end them first")]
    #[non_exhaustive]
    GpuBusy { device: usize, waited: Duration },

    /// A set-up call failed on another rank, whose own error has the cause.
    #[error("`{call}` failed on rank {rank}; see that rank's error")]
    #[non_exhaustive]
    RankFailed { rank: u32, call: &'static str },

    /// Another rank failed during a call through NCCL, which does not tell which. The communicator stays failed.
    #[error("what rank {rank} received through NCCL shows that another rank has failed; see the other ranks' errors")]
    #[non_exhaustive]
    SomeRankFailed { rank: u32 },

    /// Ranks made different calls, or passed different values. If a launch found it, the
    /// communicator stays failed.
    #[error("{0}")]
    RanksDisagree(String),

    /// A kernel reported a fault. The communicator stays failed.
    #[error("a kernel failed on rank {rank}, {fault}{}", report.as_ref().map_or_else(String::new, |it| format!("\n{it}")))]
    #[non_exhaustive]
    Kernel { rank: u32, fault: Fault, report: Option<Arc<Report>> },

    /// A kernel has [rejected](symfuse_kernels::DevComm::reject) data in device memory. The communicator stays failed.
    #[error("on rank {rank}, {message}")]
    #[non_exhaustive]
    Rejected { rank: u32, message: String },

    /// The CPU back end has found a mistake that a GPU need not have shown. The communicator stays failed.
    #[error("{0}")]
    Report(Arc<Report>),

    /// The rank was [aborted](crate::Communicator::abort), and stays failed.
    #[error("rank {rank} was aborted; drop its communicator and create another")]
    #[non_exhaustive]
    Aborted { rank: u32 },

    /// The CPU back end could not go on. The communicator stays failed.
    #[error("CPU back end: {0}")]
    Simulator(String),

    /// The driver refused a kernel's PTX.
    #[error("the driver cannot compile `{kernel}`, and may be too old: {log}")]
    #[non_exhaustive]
    Ptx { kernel: String, log: String },

    /// An NCCL call failed.
    #[error("{call} failed: {message}")]
    #[non_exhaustive]
    Nccl { call: &'static str, message: String },

    /// A CUDA driver call failed. `code` is its `CUresult`.
    #[error("CUDA: {message}")]
    #[non_exhaustive]
    Cuda { code: u32, message: String },
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        Self::Cuda { code: error.0 as u32, message: error.to_string() }
    }
}

impl Error {
    /// What the CPU back end knows of a race, a deadlock or an access out of bounds.
    pub fn report(&self) -> Option<&Report> {
        match self {
            Self::Report(report) | Self::Kernel { report: Some(report), .. } => Some(report),
            _ => None,
        }
    }

    /// The nearest `ncclResult_t`.
    pub fn nccl_status(&self) -> i32 {
        let [cuda, system, internal, argument, usage, remote, timeout] = [1, 2, 3, 4, 5, 6, 8];
        match self {
            Self::Cuda { .. } | Self::Ptx { .. } => cuda,
            Self::NoGpu(_) | Self::NoNccl(_) | Self::Nccl { .. } => system,
            Self::InvalidArgument(_) | Self::Rejected { .. } => argument,
            Self::RankFailed { .. } | Self::SomeRankFailed { .. } => remote,
            Self::Kernel { fault, .. } if fault.kind() == FaultKind::PeerFailed => remote,
            Self::RankMissing { .. } | Self::RanksLate { .. } | Self::GpuBusy { .. } => timeout,
            Self::Kernel { fault, .. } if fault.kind() == FaultKind::Timeout => timeout,
            Self::Kernel { .. } => internal,
            _ => usage,
        }
    }

    /// Whether another rank's error may have the real cause.
    pub fn blames_a_peer(&self) -> bool {
        match self {
            Self::Kernel { fault, .. } => {
                fault.missing_rank().is_some()
                    || matches!(fault.kind(), FaultKind::MultimemTimeout | FaultKind::SignalTimeout)
            }
            _ => matches!(self, Self::RankFailed { .. } | Self::RankMissing { .. } | Self::SomeRankFailed { .. }),
        }
    }
}

impl Version {
    pub(crate) fn at_least(self, needed: Self, feature: &'static str) -> Result<()> {
        if self >= needed { Ok(()) } else { Err(Error::OldNccl { feature, needed, found: self }) }
    }
}

/// Returns [`Error::InvalidArgument`] with a formatted message unless a condition holds.
#[macro_export]
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::Error::InvalidArgument(format!($($message)+)));
        }
    };
}
