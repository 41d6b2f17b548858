//! Choices that were measured on the user's machine.

use std::env;
use std::path::{Path, PathBuf};

use symfuse_host::{Communicator, Error, Result, SetUp};

use super::file::{self, BUFFER_KINDS, COLLECTIVES, Choice, Machine, Row, Table, Times};
use super::{Limits, Plan};
use crate::{Algorithm, BufferKind, Collective, CollectiveOptions};

const VARIABLE: &str = "SYMFUSE_TUNING";

pub struct Measured {
    options: CollectiveOptions,
    limits: Limits,
    /// For each collective and kind of buffer, the choices and the rising sizes up to which they hold.
    steps: [[Vec<Step>; BUFFER_KINDS.len()]; COLLECTIVES.len()],
}

#[derive(Clone, Copy)]
struct Step {
    up_to: u64,
    choice: Choice,
    times: Times,
}

impl Measured {
    /// Reads the file that the options or the environment name. It fails on all ranks or on none.
    pub fn agreed(
        comm: &Communicator,
        set_up: SetUp<'_>,
        options: &CollectiveOptions,
        limits: Limits,
    ) -> Result<Option<Self>> {
        // A file is measured within one node, and says nothing of a hierarchy.
        if limits.ranks < comm.size() {
            return Ok(None);
        }
        let (path, source) = match options.tuning_file {
            Some(path) => (path.to_owned(), ""),
            None => (path_in_environment(), " of SYMFUSE_TUNING"),
        };
        let has_file = set_up.gather(Ok((path != Path::new("")).into()))?;
        let Some(with) = has_file.iter().position(|&has| has == 1) else { return Ok(None) };
        if let Some(without) = has_file.iter().position(|&has| has == 0) {
            return Err(Error::RanksDisagree(format!(
                "rank {with} has a tuning file and rank {without} has none; give all ranks the same {VARIABLE} and options"
            )));
        }
        let file = format!("the tuning file `{}`{source}", path.display());
        let table = table_for(&path, &Machine::of(comm, set_up)?, options, limits);
        let table = set_up.all_succeed(table.map_err(|why| Error::InvalidArgument(format!("{file} {why}"))))?;
        let (own, hash) = (comm.rank(), crc32fast::hash(format!("{table:?}").as_bytes()).into());
        if let Some(other) = set_up.gather(Ok(hash))?.into_iter().position(|theirs| theirs != hash) {
            return Err(Error::RanksDisagree(format!(
                "{file} on rank {own} differs from rank {other}'s in the table for {}; give all ranks the same file",
                table.machine
            )));
        }
        let mut measured = Self { options: *options, limits, steps: Default::default() };
        for Row { collective, buffers, up_to, choice, times } in table.rows {
            measured.steps[collective as usize][buffers as usize].push(Step { up_to, choice, times });
        }
        Ok(Some(measured))
    }

    /// As if a file had `choice` for every call.
    pub fn everywhere(choice: Choice, options: CollectiveOptions, limits: Limits) -> Self {
        let step = Step { up_to: u64::MAX, choice, times: Times::default() };
        Self { options, limits, steps: COLLECTIVES.map(|_| BUFFER_KINDS.map(|_| vec![step])) }
    }

    fn step(&self, collective: Collective, kind: BufferKind, bytes: u64) -> Option<&Step> {
        let steps = &self.steps[collective as usize][kind as usize];
        steps.get(steps.partition_point(|step| step.up_to < bytes))
    }

    /// `None` where the file lacks either time.
    pub fn beats_nccl(&self, collective: Collective, kind: BufferKind, bytes: u64) -> Option<bool> {
        let Times { us, nccl_us, .. } = self.step(collective, kind, bytes)?.times;
        Some(us? <= nccl_us?)
    }

    /// `None` where the file has no say.
    pub fn plan(&self, collective: Collective, kind: BufferKind, bytes: u64, can_be_dense: bool) -> Option<Plan> {
        let (choice, own) = (self.step(collective, kind, bytes)?.choice, self.options);
        // A row's grid suits only its own algorithm.
        let is_possible = can_be_dense || !choice.algorithm.is_some_and(Algorithm::is_dense);
        (is_possible && (own.algorithm == Algorithm::Lsa || choice.algorithm == Some(own.algorithm))).then(|| {
            let options = CollectiveOptions {
                algorithm: choice.algorithm.unwrap_or(own.algorithm),
                blocks: own.blocks.or(choice.blocks.map(|blocks| blocks.min(self.limits.blocks))),
                threads: own.threads.or(choice.block_threads),
                ..own
            };
            super::plan(&options, Limits { can_be_dense, ..self.limits }, collective, kind, bytes)
        })
    }
}

fn path_in_environment() -> PathBuf {
    let value = env::var_os(VARIABLE).unwrap_or_default();
    value.to_str().map_or(Path::new(&value), |text| Path::new(text.trim())).to_owned()
}

/// An error is what follows the file's name in a message.
fn table_for(path: &Path, machine: &Machine, options: &CollectiveOptions, limits: Limits) -> Result<Table, String> {
    let tables = file::read(path)?;
    let table = tables.iter().find(|table| table.machine == *machine).ok_or_else(|| {
        let others = Vec::from_iter(tables.iter().map(|table| table.machine.to_string()));
        let others = if others.is_empty() { "none".to_owned() } else { others.join(", ") };
        format!("has no table for {machine}, and has these: {others}; add one with `symfuse tune` on such ranks, or run without it")
    })?;
    let is_too_large =
        |row: &&Row| options.blocks.or(options.max_blocks).is_none() && row.choice.blocks > Some(limits.blocks);
    match table.rows.iter().find(is_too_large) {
        None => Ok(table.clone()),
        Some(row) => Err(format!(
            "gives {row} more than the {} blocks that these ranks can run; lower `blocks`, or measure again \
             with `symfuse tune --replace`",
            limits.blocks
        )),
    }
}
