//! Ranks that `torchrun`, `mpirun` or `srun` has started.

use std::env;

use crate::error::require;
use crate::{Communicator, Error, Options, Result, UniqueId, gpus};

/// Each launcher's variables for the rank, the size and the local rank. One that may run inside
/// another comes before it.
const VARIABLES: [[&str; 3]; 4] = [
    ["RANK", "WORLD_SIZE", "LOCAL_RANK"],
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"],
    // A batch script has `SLURM_NTASKS` too, and is only one process.
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"],
];

/// This process's place among those that a launcher has started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Launcher {
    /// Its rank.
    pub rank: u32,
    /// How many processes there are.
    pub size: u32,
    /// Its rank among those on its machine.
    pub local_rank: u32,
}

impl Launcher {
    /// Reads the environment of `torchrun`, Open MPI's or MPICH's `mpirun`, or `srun`. `None` if none of them started the process.
    ///
    /// # Errors
    ///
    /// If a variable is no number, or the rank is not below the size.
    pub fn detect() -> Result<Option<Self>> {
        Self::read(|name| env::var(name).ok())
    }

    fn read(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let is_set = |names: &[&str; 3]| names.iter().all(|name| variable(name).is_some());
        let Some(names) = VARIABLES.into_iter().find(is_set) else { return Ok(None) };
        let [rank, size, local_rank] = names.map(|name| {
            let text = variable(name).unwrap_or_default();
            text.parse().map_err(|_| Error::InvalidArgument(format!("{name} is `{text}`; it must be a whole number")))
        });
        let (rank, size) = (rank?, size?);
        require!(rank < size, "{} is {rank} and {} is {size}; ranks are numbered from 0", names[0], names[1]);
        Ok(Some(Self { rank, size, local_rank: local_rank? }))
    }

    /// The GPU for this process: that of its local rank, or the only one that it can see.
    ///
    /// # Errors
    ///
    /// If there is no such GPU.
    pub fn device(&self) -> Result<usize> {
        let (local_rank, gpus) = (self.local_rank as usize, gpus()?.len());
        require!(
            gpus == 1 || local_rank < gpus,
            "the local rank is {local_rank} and this machine has {gpus} GPUs; start one process for each"
        );
        Ok(local_rank % gpus)
    }
}

impl Communicator {
    /// [Joins](Self::join) the other processes of a [`Launcher`], each on [its GPU](Launcher::device).
    ///
    /// They meet at `NCCL_COMM_ID`, which is `HOST:PORT` for rank 0's machine and a free port there.
    ///
    /// # Errors
    ///
    /// If there is no launcher or no `NCCL_COMM_ID`, and as for [`join`](Self::join).
    pub fn from_launcher(options: &Options) -> Result<Self> {
        let message =
            "no launcher started this process; use torchrun, mpirun or srun, or set RANK, WORLD_SIZE and LOCAL_RANK";
        let launcher = Launcher::detect()?.ok_or_else(|| Error::InvalidArgument(message.to_owned()))?;
        require!(
            launcher.size == 1 || env::var_os("NCCL_COMM_ID").is_some(),
            "the {} processes have nowhere to meet; give them all NCCL_COMM_ID=HOST:PORT, with rank 0's machine and a free port",
            launcher.size,
        );
        let device = launcher.device()?;
        // With that variable, NCCL gives every process the same id.
        Self::join(UniqueId::new(options)?, launcher.rank, launcher.size, device, options)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(environment: &str) -> Result<Option<[u32; 3]>> {
        let value = |name: &str| environment.split(' ').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
        Ok(Launcher::read(|name| value(name).map(str::to_owned))?
            .map(|found| [found.rank, found.size, found.local_rank]))
    }

    #[test]
    fn the_innermost_launcher_counts() {
        let srun = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_LOCALID=0";
        for (inner, expected) in [
            ("PMI_RANK=7 PMI_SIZE=9", [1, 2, 0]),
            ("RANK=9 WORLD_SIZE=16 LOCAL_RANK=1", [9, 16, 1]),
            ("OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1", [5, 8, 1]),
            ("PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=2", [3, 4, 2]),
        ] {
            assert_eq!(read(&format!("{srun} {inner}")).unwrap(), Some(expected), "{inner}");
        }
        assert_eq!(read("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_LOCALID=0").unwrap(), None);
    }

    #[test]
    fn a_bad_variable_is_named() {
        let refusal = |environment| read(environment).unwrap_err().to_string();
        assert!(refusal("RANK=0 WORLD_SIZE=two LOCAL_RANK=0").contains("WORLD_SIZE is `two`"));
        assert!(refusal("RANK=2 WORLD_SIZE=2 LOCAL_RANK=0").contains("RANK is 2 and WORLD_SIZE is 2"));
    }
}
