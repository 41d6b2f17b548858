//! How a communicator's set-up has ended.

use symfuse_host::Error;

use crate::comm::Rank;
use crate::settings::tell;

const NO_KERNELS: &str = "its GPUs have no peer access, are older than sm_80, or NCCL's windows are off";
const NOT_CREATED: &str = "its creation failed";

/// It is the same on all ranks, unless there is a `failure`.
pub struct Outcome {
    pub ranks: Option<u32>,
    pub rank: Result<Rank, LeftToNccl>,
    /// It fails the creation. The peers may still be waiting in theirs, and would never come to this rank's next call.
    pub failure: Option<Error>,
}

pub struct LeftToNccl {
    pub reason: String,
    /// Whether `SYMFUSE_REPRODUCIBLE` leaves its reductions to NCCL too.
    pub is_exempt: bool,
}

impl Outcome {
    pub fn served(ranks: u32, rank: Rank) -> Self {
        Self { ranks: Some(ranks), rank: Ok(rank), failure: None }
    }

    pub fn exempt(ranks: Option<u32>, reason: &str) -> Self {
        Self::left(ranks, reason, true)
    }

    pub fn not_created(ranks: Option<u32>) -> Self {
        Self::exempt(ranks, NOT_CREATED)
    }

    /// On all ranks. It is told, unless there is nothing to mend.
    pub fn failed(ranks: Option<u32>, error: &Error) -> Self {
        match error {
            Error::NoDeviceApi => Self::left(ranks, NO_KERNELS, false),
            Error::Aborted { .. } => Self::not_created(ranks),
            _ => {
                tell(format_args!("a communicator is left to NCCL: {error}"));
                Self::left(ranks, &error.to_string(), false)
            }
        }
    }

    /// Perhaps on this rank alone.
    pub fn failed_alone(ranks: Option<u32>, error: &Error) -> Self {
        Self { failure: Some(error.clone()), ..Self::left(ranks, NOT_CREATED, false) }
    }

    fn left(ranks: Option<u32>, reason: &str, is_exempt: bool) -> Self {
        Self { ranks, rank: Err(LeftToNccl { reason: reason.to_owned(), is_exempt }), failure: None }
    }
}
