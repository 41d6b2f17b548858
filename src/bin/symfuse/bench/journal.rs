//! Keeps a run's rows, and writes them out however the run ends: at its last row, by an error or by a signal.

use std::ffi::c_int;
use std::io::stdout;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::Duration;
use std::{fmt, mem, ptr, thread};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::Value;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::{emulate_default_handler, signal_name};

use super::files::{Files, save_json, save_plot};
use super::verdict::Verdict;
use crate::console;

/// After a signal, a reader that has stalled gets this long to take the footer.
const FOOTER_PATIENCE: Duration = Duration::from_secs(2);

/// The results of one kind of benchmark.
pub trait Report: Send + 'static {
    type Row;

    /// Takes the row, and gives its line of the table.
    fn add(&mut self, row: Self::Row) -> String;

    /// Each result's wrong elements, or `None` if it was not checked.
    fn checks(&self) -> impl Iterator<Item = Option<u64>>;

    fn print_footer(&self);

    fn json(&self) -> Value;

    /// The SVG text, where the benchmark has a plot.
    fn plot(&self, _is_complete: bool) -> Option<Result<String>> {
        None
    }
}

/// The run stopped because its rows had nowhere to go.
#[derive(Debug)]
pub struct NoReader;

impl fmt::Display for NoReader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("standard output takes no more")
    }
}

pub struct Journal<R> {
    /// Whoever ends the run takes it.
    report: Mutex<Option<R>>,
    files: Files,
    /// It shows only if standard error is a terminal, and is drawn only between measurements.
    pub progress: ProgressBar,
}

/// A run whose files have been written.
struct Ending<R> {
    report: R,
    verdict: Verdict,
    saved: Vec<(&'static str, Result<PathBuf>)>,
}

/// Runs `sweep`, which adds `rows` rows, or never ends. It starts a thread, so the ranks must be open already.
pub fn keep<R: Report>(
    report: R,
    files: Files,
    rows: Option<u64>,
    sweep: impl FnOnce(&Journal<R>) -> Result<()>,
) -> Result<()> {
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} {msg:24}")?;
    let progress = rows.map_or_else(ProgressBar::no_length, ProgressBar::new).with_style(style);
    let journal = Arc::new(Journal { report: Mutex::new(Some(report)), files, progress });
    let wanted = [SIGINT, SIGTERM, SIGHUP].into_iter().filter(|&signal| !is_ignored(signal));
    let (mut signals, watched) = (Signals::new(wanted).context("cannot watch for signals")?, journal.clone());
    thread::Builder::new().spawn(move || signals.forever().next().map(|signal| watched.end_by(signal)))?;

    let swept = sweep(&journal);
    let Some(ending) = journal.save(swept.as_ref().err().map(|error| format!("{error:#}"))) else { await_exit() };
    let (failed, is_saved) = (ending.verdict.failed, journal.announce(ending));
    // A closed pipe is not reported, so it must not hide a wrong result.
    if failed == 0 || swept.as_ref().is_err_and(|error| !error.is::<NoReader>()) {
        swept?;
    }
    ensure!(failed == 0, "{failed} of the checks found wrong elements");
    ensure!(is_saved, "not all results were saved");
    Ok(())
}

impl<R: Report> Journal<R> {
    pub fn with_report<T>(&self, work: impl FnOnce(&mut R) -> T) -> T {
        let outcome = self.lock().as_mut().map(work);
        outcome.unwrap_or_else(|| await_exit())
    }

    pub fn has_rows(&self) -> bool {
        self.with_report(|report| report.checks().next().is_some())
    }

    /// Keeps and prints a row. Without standard output the run goes on only for its files' sake, and only if it has an end.
    pub fn add(&self, row: R::Row) -> Result<()> {
        let printed = self.progress.suspend(|| {
            // Holding this puts the row before a signal's footer, while the report stays free to be saved.
            let _in_order = stdout().lock();
            let line = self.lock().as_mut().map(|report| report.add(row));
            line.map(console::print)
        });
        printed.unwrap_or_else(|| await_exit());
        self.progress.inc(1);
        let is_for_files = (self.files.json.is_some() || self.files.plot.is_some()) && self.progress.length().is_some();
        ensure!(is_for_files || console::failure().is_none(), NoReader);
        Ok(())
    }

    fn lock(&self) -> MutexGuard<'_, Option<R>> {
        self.report.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Writes the files, if there is a row. `None` if another thread has done so.
    fn save(&self, cut_short: Option<String>) -> Option<Ending<R>> {
        // While this is held, a signal cannot end the process with half a file written.
        let mut slot = self.lock();
        let report = slot.take()?;
        let (verdict, mut saved) = (Verdict::new(report.checks(), cut_short), Vec::new());
        if report.checks().next().is_some() {
            if let Some(path) = &self.files.json {
                let mut document = report.json();
                verdict.add_to(&mut document);
                saved.push(("Results", save_json(path, &format!("{document:#}\n")).context("-J")));
            }
            if let Some(path) = &self.files.plot
                && let Some(picture) = report.plot(verdict.is_complete())
            {
                saved.push(("Plot", picture.and_then(|picture| save_plot(path, &picture)).context("--plot")));
            }
        }
        Some(Ending { report, verdict, saved })
    }

    /// Prints the footer, and tells whether all files were written.
    fn announce(&self, Ending { report, verdict, saved }: Ending<R>) -> bool {
        self.progress.finish_and_clear();
        if report.checks().next().is_some() {
            verdict.print();
            report.print_footer();
        }
        for (what, outcome) in &saved {
            match outcome {
                Ok(path) => console::comment(format_args!("{what} written to {}", path.display())),
                Err(error) => console::complain(format_args!("{error:#}")),
            }
        }
        saved.iter().all(|(_, outcome)| outcome.is_ok())
    }

    /// It waits for no rank, since a hung one is a common reason for the signal.
    fn end_by(self: Arc<Self>, signal: c_int) {
        let why = format!("interrupted by {}", signal_name(signal).unwrap_or("a signal"));
        if let Some(ending) = self.save(Some(why)) {
            let (done, printed) = mpsc::channel();
            thread::spawn(move || done.send(self.announce(ending)));
            let _ = printed.recv_timeout(FOOTER_PATIENCE);
        }
        // Dying of the signal is what stops a shell's loop. For these signals the call does not return.
        let _ = emulate_default_handler(signal);
    }
}

/// The thread that took the report is about to end the process.
fn await_exit() -> ! {
    loop {
        thread::park();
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
