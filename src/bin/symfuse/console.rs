//! Standard output and error. Neither has to be writable for the work to go on.

use std::fmt::Display;
use std::io::{self, Write, stderr, stdout};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

static IS_SILENT: AtomicBool = AtomicBool::new(false);
static FAILURE: OnceLock<io::Error> = OnceLock::new();

/// Of a launcher's processes, only the first prints.
pub fn silence() {
    IS_SILENT.store(true, Ordering::Relaxed);
}

pub fn print(line: impl Display) {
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
