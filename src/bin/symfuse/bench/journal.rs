//! Keeps a run's rows, and writes them out however the run ends: at its last row, by an error or by a signal.

use std::ffi::c_int;
use std::io::stdout;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{mem, ptr, thread};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::{emulate_default_handler, signal_name};
use symfuse_harness::Table;
use symfuse_harness::plot::{self, Series};

use super::files::{Files, save_json, save_plot};
use super::verdict::Verdict;
use crate::console;

/// After a signal, a reader that has stalled gets this long to take the footer.
const FOOTER_TIMEOUT: Duration = Duration::from_secs(2);

/// The results so far. It can be written out without the ranks, which may have hung.
#[derive(Default)]
pub struct Report {
    /// The JSON, but for the rows and the verdict.
    pub document: Value,
    pub footer: Vec<String>,
    /// The plot's title, caption and lines.
    pub plot: (String, String, Vec<Series>),
    rows: Vec<Value>,
    verdict: Verdict,
    /// The rows that have been measured or skipped.
    steps: u64,
    saved: Vec<(&'static str, Result<PathBuf>)>,
}

/// The run stopped because its rows had nowhere to go.
#[derive(Debug, thiserror::Error)]
#[error("standard output takes no more")]
pub struct NoReader;

pub struct Journal {
    /// Whoever ends the run takes it, and leaves one with nothing to write.
    report: Mutex<Report>,
    files: Files,
    steps: Option<u64>,
}

/// Runs `sweep`, which has `steps` rows, or never ends. It starts a thread, so the ranks must be open already.
pub fn keep(files: Files, steps: Option<u64>, sweep: &mut dyn FnMut(&Journal) -> Result<()>) -> Result<()> {
    let journal = Arc::new(Journal { report: Mutex::default(), files, steps });
    let wanted = [SIGINT, SIGTERM, SIGHUP].into_iter().filter(|&signal| !is_ignored(signal));
    let (mut signals, watched) = (Signals::new(wanted).context("cannot watch for signals")?, journal.clone());
    thread::Builder::new().spawn(move || signals.forever().next().map(|signal| watched.end_by(signal)))?;

    let swept = sweep(&journal);
    let report = journal.save(&mut journal.report(), swept.as_ref().err().map(|error| format!("{error:#}")));
    report.announce();
    let failed = report.verdict.failed;
    // A closed pipe is not reported, so it must not hide a wrong result.
    if failed == 0 || swept.as_ref().is_err_and(|error| !error.is::<NoReader>()) {
        swept?;
    }
    ensure!(failed == 0, "{failed} of the checks found wrong elements");
    ensure!(report.saved.iter().all(|(_, outcome)| outcome.is_ok()), "not all results were saved");
    Ok(())
}

impl Journal {
    /// After a signal this waits for the process to end.
    pub fn report(&self) -> MutexGuard<'_, Report> {
        self.report.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn has_rows(&self) -> bool {
        self.report().verdict.results > 0
    }

    /// Counts `skipped` rows, and shows what comes next.
    pub fn progress(&self, skipped: u64, next: &str) {
        let done = self.report().steps.saturating_add(skipped);
        self.report().steps = done;
        let bar =
            |steps: u64| format!("{:░<32} {done}/{steps}", "█".repeat((32.0 * done as f64 / steps as f64) as usize));
        console::status(&format!("{} {next}", self.steps.map_or_else(|| done.to_string(), bar)));
    }

    /// Keeps and prints a row, with each result's wrong elements, and has `then` take it into the rest of the report.
    ///
    /// Without standard output the run goes on only for its files' sake, and only if it has an end.
    pub fn add(&self, table: &Table, row: &Value, wrong: &[Option<u64>], then: impl Fn(&mut Report)) -> Result<()> {
        let mut report = self.report();
        report.rows.extend(self.files.json.is_some().then(|| row.clone()));
        report.steps = report.steps.saturating_add(1);
        wrong.iter().for_each(|&wrong| report.verdict.count(wrong));
        then(&mut report);
        // Holding this puts the row before a signal's footer, while the report is free to be saved.
        let _in_order = stdout().lock();
        drop(report);
        console::print(table.row(row));
        let is_for_files = (self.files.json.is_some() || self.files.plot.is_some()) && self.steps.is_some();
        ensure!(is_for_files || console::failure().is_none(), NoReader);
        Ok(())
    }

    /// Writes the files, if there is a row. Meanwhile the lock keeps a signal from ending the process.
    fn save(&self, report: &mut Report, cut_short: Option<String>) -> Report {
        let Report { document, plot: (title, caption, lines), rows, verdict, saved, .. } = report;
        *title += if cut_short.is_some() { " (incomplete)" } else { "" };
        verdict.cut_short = cut_short;
        if let Some(path) = self.files.json.as_ref().filter(|_| verdict.results > 0) {
            document["results"] = mem::take(rows).into();
            verdict.add_to(document);
            saved.push(("Results", save_json(path, &format!("{document:#}\n")).context("-J")));
        }
        if let Some(path) = self.files.plot.as_ref().filter(|_| verdict.results > 0) {
            let picture = plot::svg(title, (800, 520), (1, 1), &|area, _| plot::times(area, caption, lines.clone()));
            saved.push(("Plot", picture.and_then(|picture| save_plot(path, &picture)).context("--plot")));
        }
        mem::take(report)
    }

    /// It waits for no rank, since a hung one is a common reason for the signal.
    fn end_by(&self, signal: c_int) {
        let (mut for_ever, name) = (self.report(), signal_name(signal).unwrap_or("a signal"));
        let report = self.save(&mut for_ever, Some(format!("interrupted by {name}")));
        // Dying of the signal is what stops a shell's loop. For these signals the call does not return.
        let die = move || drop(emulate_default_handler(signal));
        thread::spawn(move || {
            report.announce();
            die();
        });
        thread::sleep(FOOTER_TIMEOUT);
        die();
    }
}

impl Report {
    fn announce(&self) {
        console::status("");
        if self.verdict.results > 0 {
            self.verdict.print();
            self.footer.iter().for_each(console::comment);
        }
        for (what, outcome) in &self.saved {
            match outcome {
                Ok(path) => console::comment(format_args!("{what} written to {}", path.display())),
                Err(error) => console::complain(format_args!("{error:#}")),
            }
        }
    }
}

/// As under `nohup`.
fn is_ignored(signal: c_int) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only fills in the old one.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &raw mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}
