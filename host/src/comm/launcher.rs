//! Ranks that `torchrun`, `mpirun` or `srun` has started.

use std::{env, iter};

use crate::require;
use crate::{Communicator, Error, Options, Result, UniqueId, gpus};

/// A launcher's variables for the rank, the size and the local rank.
type Names = [&'static str; 3];

const TORCH: Names = ["RANK", "WORLD_SIZE", "LOCAL_RANK"];
const OPEN_MPI: Names = ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"];
/// `srun --mpi=pmi2` sets the first two as well.
const HYDRA: Names = ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"];
/// A batch script has `SLURM_NTASKS` too, and is only one process.
const SLURM: Names = ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"];
/// One that may run inside another comes before it.
const LAUNCHERS: [Names; 4] = [TORCH, OPEN_MPI, HYDRA, SLURM];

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
    /// How many processes its machine has, if the launcher tells.
    pub local_size: Option<u32>,
}

impl Launcher {
    /// Reads the environment of `torchrun`, Open MPI's or MPICH's `mpirun`, or `srun`. `None` if none of them started the process.
    ///
    /// # Errors
    ///
    /// If a variable is no number, the rank is not below the size, only some of a launcher's variables
    /// are set, or two launchers' contradict each other.
    pub fn detect() -> Result<Option<Self>> {
        Self::read(&|name| env::var_os(name).map(|text| text.to_string_lossy().into_owned()))
    }

    fn read(variable: Lookup<'_>) -> Result<Option<Self>> {
        let claims = LAUNCHERS.iter().map(|&names| Claim::read(names, variable)).collect::<Result<Vec<_>>>()?;
        let Some((at, place)) = claims.iter().enumerate().find_map(|(at, claim)| Some((at, claim.place()?))) else {
            claims.iter().try_for_each(Claim::require_alone)?;
            require!(
                variable("PMIX_RANK").is_none(),
                "PMIX_RANK is set, by a launcher that does not tell the size; set RANK, WORLD_SIZE and LOCAL_RANK \
                 for each process, or unset it to run alone"
            );
            return Ok(None);
        };
        let (claim, mut outer) = (&claims[at], claims[at + 1..].iter());
        claims[..at].iter().try_for_each(|partial| partial.require_same(claim.names, place))?;
        let around = match claim.names {
            // Unless torchrun itself has set them, they may be left over.
            TORCH if variable("TORCHELASTIC_RUN_ID").is_none() => outer.find(|outer| outer.values[1].is_some()),
            // Slurm's step around an `mpirun` counts its daemons, which says nothing of its ranks.
            OPEN_MPI => outer.find(|outer| outer.names == HYDRA && outer.place().is_some()),
            _ => None,
        };
        around.map(|outer| outer.require_around(claim.names, place)).transpose()?;
        let [rank, size, local_rank] = place;
        Ok(Some(Self { rank, size, local_rank, local_size: local_size(claim.names, variable) }))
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

type Lookup<'a> = &'a dyn Fn(&str) -> Option<String>;

/// What one launcher's variables say, as far as they are set.
struct Claim {
    names: Names,
    values: [Option<u32>; 3],
}

impl Claim {
    fn read(names: Names, variable: Lookup<'_>) -> Result<Self> {
        let [rank, size, local_rank] = names.map(|name| {
            let refusal = |text| Error::InvalidArgument(format!("{name} is `{text}`; it must be a whole number"));
            variable(name).map(|text| text.parse::<u32>().map_err(|_| refusal(text))).transpose()
        });
        let values = [rank?, size?, local_rank?];
        if let [Some(rank), Some(size), _] = values {
            require!(rank < size, "{} is {rank} and {} is {size}; ranks are numbered from 0", names[0], names[1]);
        }
        Ok(Self { names, values })
    }

    fn place(&self) -> Option<[u32; 3]> {
        Some([self.values[0]?, self.values[1]?, self.values[2]?])
    }

    /// With no launcher, a part of its variables may only say that the process is alone.
    fn require_alone(&self) -> Result<()> {
        let is_alone = match self.values {
            [None, None, None] | [None | Some(0), Some(1), None | Some(0)] => true,
            // A batch script.
            [None | Some(0), None, None | Some(0)] => self.names == SLURM,
            _ => false,
        };
        let those = |is_set: bool| {
            let chosen = iter::zip(self.names, self.values).filter(|(_, value)| value.is_some() == is_set);
            chosen.map(|(name, _)| name).collect::<Vec<_>>().join(" and ")
        };
        let (set, missing) = (those(true), those(false));
        require!(
            is_alone,
            "the environment has {set} without {missing}; set {missing} too, or unset {set} to run alone"
        );
        Ok(())
    }

    /// Beside a launcher, a part of another's variables may only repeat what it says.
    fn require_same(&self, names: Names, place: [u32; 3]) -> Result<()> {
        for (at, value) in self.values.into_iter().enumerate().filter_map(|(at, value)| Some((at, value?))) {
            let (own, other, right) = (self.names[at], names[at], place[at]);
            require!(value == right, "{own} is {value} and {other} is {right}; unset {own}, or make them agree");
        }
        Ok(())
    }

    /// Each process of an outer launcher is one rank of the inner one, or starts an equal run of them.
    fn require_around(&self, names: Names, [rank, size, _]: [u32; 3]) -> Result<()> {
        let [outer_rank, Some(outer_size), _] = self.values else { return Ok(()) };
        let mend = |at: usize, inner: u32, outer: u32| {
            let left_over = names.join(", ");
            format!("{} is {inner} and {} is {outer}; unset {left_over}, or make them agree", names[at], self.names[at])
        };
        require!(size.is_multiple_of(outer_size), "{}", mend(1, size, outer_size));
        let starter = rank / (size / outer_size);
        let outer_rank = outer_rank.unwrap_or(starter);
        require!(outer_rank == starter, "{}", mend(0, rank, outer_rank));
        Ok(())
    }
}

fn local_size(launcher: Names, variable: Lookup<'_>) -> Option<u32> {
    let number = |name| variable(name)?.parse().ok();
    match launcher {
        TORCH => number("LOCAL_WORLD_SIZE"),
        OPEN_MPI => number("OMPI_COMM_WORLD_LOCAL_SIZE"),
        HYDRA => number("MPI_LOCALNRANKS"),
        _ => {
            // `8(x2),4` is two nodes of eight tasks and one of four.
            let runs = variable("SLURM_STEP_TASKS_PER_NODE")?;
            let mut nodes = runs.split(',').flat_map(|run| {
                let (tasks, nodes) = run.trim_end_matches(')').split_once("(x").unwrap_or((run, "1"));
                iter::repeat_n(tasks, nodes.parse().unwrap_or(1))
            });
            nodes.nth(number("SLURM_NODEID")? as usize)?.parse().ok()
        }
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

    const SRUN: &str = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_LOCALID=0";
    const SBATCH: &str = "SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_LOCALID=0";
    const MPIRUN: &str = "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1 PMIX_RANK=5";
    const MPIEXEC: &str = "PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=2";

    fn read(parts: &[&str]) -> Result<Option<Launcher>> {
        let pairs = || parts.iter().flat_map(|part| part.split(' '));
        Launcher::read(&|name| pairs().find_map(|pair| pair.strip_prefix(name)?.strip_prefix('=')).map(str::to_owned))
    }

    #[test]
    fn the_innermost_launcher_counts() {
        for (environment, expected) in [
            (&[SRUN, "PMI_RANK=1 PMI_SIZE=2"][..], [1, 2, 0]),
            (&[SRUN, "PMIX_RANK=1 WORLD_SIZE=2"], [1, 2, 0]),
            (&[SRUN, "RANK=9 WORLD_SIZE=16 LOCAL_RANK=1"], [9, 16, 1]),
            (&[SRUN, "RANK=2 WORLD_SIZE=7 LOCAL_RANK=2 TORCHELASTIC_RUN_ID=none"], [2, 7, 2]),
            (&[SRUN, "PMI_RANK=1 PMI_SIZE=2", MPIRUN], [5, 8, 1]),
            (&[SRUN, MPIEXEC], [3, 4, 2]),
            (&[SBATCH, MPIRUN], [5, 8, 1]),
            (&[SBATCH, "RANK=1 WORLD_SIZE=3 LOCAL_RANK=1"], [1, 3, 1]),
            (&[SRUN, MPIRUN, "RANK=5 WORLD_SIZE=8 LOCAL_RANK=0"], [5, 8, 0]),
            (&["PMI_RANK=3 PMI_SIZE=4 RANK=3 WORLD_SIZE=4 LOCAL_RANK=1"], [3, 4, 1]),
        ] {
            let found = read(environment).unwrap().unwrap();
            assert_eq!([found.rank, found.size, found.local_rank], expected, "{environment:?}");
        }
    }

    #[test]
    fn a_process_that_is_alone_has_no_launcher() {
        for environment in ["", SBATCH, "RANK=0 WORLD_SIZE=1"] {
            assert_eq!(read(&[environment]).unwrap(), None, "{environment}");
        }
    }

    #[test]
    fn a_bad_missing_or_contradicted_variable_is_named() {
        for (environment, words) in [
            (&["RANK=0 WORLD_SIZE=two LOCAL_RANK=0"][..], "WORLD_SIZE is `two`"),
            (&["RANK=2 WORLD_SIZE=2 LOCAL_RANK=0"], "RANK is 2 and WORLD_SIZE is 2"),
            (&["RANK=1 WORLD_SIZE=2"], "without LOCAL_RANK"),
            (&["RANK=0 LOCAL_RANK=0"], "without WORLD_SIZE"),
            (&[SBATCH, "WORLD_SIZE=8"], "without RANK and LOCAL_RANK"),
            (&["OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2"], "without OMPI_COMM_WORLD_LOCAL_RANK"),
            (&["PMI_RANK=0 PMI_SIZE=2"], "without MPI_LOCALRANKID"),
            (&["SLURM_PROCID=1 SLURM_LOCALID=1"], "without SLURM_STEP_NUM_TASKS"),
            (&["PMIX_RANK=0"], "PMIX_RANK is set"),
            (&[MPIRUN, "WORLD_SIZE=1"], "WORLD_SIZE is 1 and OMPI_COMM_WORLD_SIZE is 8"),
            (&[MPIRUN, "RANK=0 WORLD_SIZE=1 LOCAL_RANK=0"], "WORLD_SIZE is 1 and OMPI_COMM_WORLD_SIZE is 8"),
            (&[MPIEXEC, "RANK=0 WORLD_SIZE=4 LOCAL_RANK=0"], "RANK is 0 and PMI_RANK is 3"),
            (&[SRUN, "RANK=0 WORLD_SIZE=1 LOCAL_RANK=0"], "WORLD_SIZE is 1 and SLURM_STEP_NUM_TASKS is 2"),
            (&[SRUN, "PMI_RANK=7 PMI_SIZE=9"], "PMI_RANK is 7 and SLURM_PROCID is 1"),
            (&[MPIRUN, MPIEXEC], "OMPI_COMM_WORLD_RANK is 5 and PMI_RANK is 3"),
        ] {
            let refusal = read(environment).unwrap_err().to_string();
            assert!(refusal.contains(words), "{environment:?}: {refusal}");
        }
    }

    #[test]
    fn the_machines_processes_are_counted_by_the_launcher_that_counts() {
        let tasks = "SLURM_STEP_TASKS_PER_NODE=8(x2),4";
        for (environment, expected) in [
            (&[SRUN, tasks, "SLURM_NODEID=1"][..], Some(8)),
            (&[SRUN, tasks, "SLURM_NODEID=2"], Some(4)),
            (&[SRUN, tasks, "SLURM_NODEID=2", MPIRUN], None),
            (&[MPIRUN, "OMPI_COMM_WORLD_LOCAL_SIZE=2"], Some(2)),
            (&[MPIEXEC, "MPI_LOCALNRANKS=3"], Some(3)),
            (&["RANK=0 WORLD_SIZE=8 LOCAL_RANK=0 LOCAL_WORLD_SIZE=4"], Some(4)),
        ] {
            assert_eq!(read(environment).unwrap().unwrap().local_size, expected, "{environment:?}");
        }
    }
}
