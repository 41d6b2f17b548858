//! What `symfuse bench` has measured of a collective.

use anyhow::Result;
use serde_json::Value;
use symfuse::{Plan, World};

use super::journal::Report;
use super::measure::Timing;
use super::values::{Algo, DataType, Name, Op};
use super::{Args, json, plot, table};

/// One line of results.
pub struct Row {
    pub bytes: usize,
    pub count: usize,
    pub data_type: DataType,
    pub op: Op,
    /// As nccl-tests prints it: -1 where there is none.
    pub root: i64,
    /// `None` where NCCL does the work.
    pub plan: Option<Plan>,
    /// Out of place, then in place if the operation can be.
    pub placements: Vec<Timing>,
    pub timestamp: Option<String>,
}

impl Row {
    /// The algorithm, the blocks and the threads. NCCL's calls have no grid of ours.
    pub fn what_ran(&self) -> (String, u32, u32) {
        self.plan.map_or_else(
            || ("nccl".to_owned(), 0, 0),
            |plan| (Algo::name_of(plan.algorithm), plan.blocks, plan.block_threads),
        )
    }
}

/// All the results of a run. It can be written out without the ranks, which may have hung.
pub struct Results {
    pub operation: Name,
    pub args: Args,
    pub preamble: Value,
    pub caption: String,
    pub rows: Vec<Row>,
    /// The GB/s, read plus written, of a device-to-device copy on the one GPU that has all ranks.
    pub copy_rate: Option<f64>,
    /// The bytes of one rank's buffers and scratch, if `-M` asks.
    pub memory: Option<[usize; 2]>,
}

impl Results {
    pub fn new(operation: Name, args: &Args, world: &World) -> Result<Self> {
        let (preamble, caption) = (json::preamble(operation, args, world)?, plot::caption(world)?);
        Ok(Self { operation, args: args.clone(), preamble, caption, rows: Vec::new(), copy_rate: None, memory: None })
    }

    /// The algorithm and bus bandwidths in GB/s.
    pub fn bandwidths(&self, row: &Row, timing: &Timing) -> (f64, f64) {
        let (algorithm, ranks) = (row.bytes as f64 / timing.micros / 1e3, f64::from(self.args.ranks()));
        let factor = match self.operation {
            Name::AllReduce => 2.0 * (ranks - 1.0) / ranks,
            Name::Broadcast | Name::Reduce | Name::SendRecv => 1.0,
            _ => (ranks - 1.0) / ranks,
        };
        (algorithm, algorithm * factor)
    }

    pub fn mean_bus_bandwidth(&self) -> f64 {
        let all = self.rows.iter().flat_map(|row| row.placements.iter().map(|timing| self.bandwidths(row, timing).1));
        all.sum::<f64>() / self.rows.iter().map(|row| row.placements.len()).sum::<usize>().max(1) as f64
    }
}

impl Report for Results {
    type Row = Row;

    fn add(&mut self, row: Row) -> String {
        let line = table::row(self, &row);
        self.rows.push(row);
        // The footer compares the last row with it.
        self.copy_rate = None;
        line
    }

    fn checks(&self) -> impl Iterator<Item = Option<u64>> {
        self.rows.iter().flat_map(|row| &row.placements).map(|timing| timing.wrong)
    }

    fn print_footer(&self) {
        table::footer(self);
    }

    fn json(&self) -> Value {
        json::document(self)
    }

    fn plot(&self, is_complete: bool) -> Option<Result<String>> {
        Some(plot::draw(self, is_complete))
    }
}
