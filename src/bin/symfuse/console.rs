//! Standard output and error. Neither has to be writable for the work to go on.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write, stderr, stdout};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

static IS_SILENT: AtomicBool = AtomicBool::new(false);
static HAS_STATUS: AtomicBool = AtomicBool::new(false);
static FAILURE: OnceLock<io::Error> = OnceLock::new();

/// Of a launcher's processes, only the first prints.
pub fn silence() {
    IS_SILENT.store(true, Ordering::Relaxed);
}

/// Shows `text` on a terminal until the next line takes its place.
pub fn status(text: &str) {
    let is_change = HAS_STATUS.swap(!text.is_empty(), Ordering::Relaxed) || !text.is_empty();
    if is_change && stderr().is_terminal() && !IS_SILENT.load(Ordering::Relaxed) {
        // It erases the line, and turns wrapping off around the text.
        let _ = stderr().write_all(format!("\r\x1b[K\x1b[?7l{text}\x1b[?7h").as_bytes());
    }
}

pub fn print(line: impl Display) {
    status("");
    if failure().is_none()
        && !IS_SILENT.load(Ordering::Relaxed)
        && let Err(error) = writeln!(stdout(), "{line}")
    {
        FAILURE.get_or_init(|| error);
    }
}

/// Every line that is not a result starts with `#`.
pub fn comment(text: impl Display) {
    text.to_string().split('\n').for_each(|line| print(format!("# {line}").trim_end()));
}

/// Why standard output takes no more, if it does not.
pub fn failure() -> Option<&'static io::Error> {
    FAILURE.get()
}

pub fn complain(error: impl Display) {
    // There is nowhere else to say it, and the exit code still tells.
    let _ = writeln!(stderr(), "error: {error}");
}
