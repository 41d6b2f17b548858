//! What `symfuse bench all-reduce-rmsnorm` has measured, as text and as JSON.

use serde_json::{Value, json};

use super::Args;
use crate::bench::journal::Report;
use crate::bench::values::name;
use crate::console::comment;
use crate::norm::Shape;

/// The times are microseconds.
pub struct Row {
    pub shape: Shape,
    pub fused: f64,
    pub norm_alone: f64,
    pub unfused: f64,
    pub nccl: Option<f64>,
    pub wrong: usize,
}

pub struct Results {
    preamble: Value,
    rows: Vec<Row>,
}

impl Results {
    pub fn new(args: &Args) -> Self {
        let (data_type, fp8) = (name(&args.data_type), args.fp8.as_ref().map(name));
        Self { preamble: json!({ "ranks": args.ranks(), "type": data_type, "fp8": fp8 }), rows: Vec::new() }
    }

    /// Prints nothing if the rival did not run.
    fn summarise(&self, rival: &str, time: fn(&Row) -> Option<f64>) {
        let ratios = self.rows.iter().map(|row| Some(time(row)? / row.fused)).collect::<Option<Vec<_>>>();
        let Some(ratios) = ratios else { return };
        let mean = (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp();
        let worst = ratios.into_iter().fold(f64::INFINITY, f64::min);
        comment(format_args!("Over {rival}: geometric mean {mean:.3}, worst {worst:.3}"));
    }
}

impl Report for Results {
    type Row = Row;

    fn add(&mut self, row: Row) -> String {
        let Row { shape: Shape { tokens, hidden, .. }, fused, norm_alone, unfused, nccl, wrong } = row;
        self.rows.push(row);
        let rivals = [Some(unfused), nccl].into_iter().flatten();
        let rivals: String = rivals.map(|time| format!(" {time:9.2} {:9.2}", time / fused)).collect();
        format!("{tokens:8} {hidden:9} {fused:9.2} {wrong:9} {norm_alone:9.2}{rivals}")
    }

    fn checks(&self) -> impl Iterator<Item = Option<u64>> {
        self.rows.iter().map(|row| Some(row.wrong as u64))
    }

    fn print_footer(&self) {
        self.summarise("unfused", |row| Some(row.unfused));
        self.summarise("nccl", |row| row.nccl);
    }

    fn json(&self) -> Value {
        let results = self.rows.iter().map(|&Row { shape, fused, norm_alone, unfused, nccl, wrong }| {
            json!({
                "tokens": shape.tokens, "hidden": shape.hidden, "time": fused, "norm_time": norm_alone,
                "unfused_time": unfused, "nccl_time": nccl, "nwrong": wrong,
            })
        });
        let mut document = self.preamble.clone();
        document["results"] = results.collect();
        document
    }
}
