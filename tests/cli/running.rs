//! A run that a test watches and interrupts.

use std::io::{BufRead, BufReader, Read};
use std::os::fd::AsRawFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::thread;
use std::time::Duration;

use libc::{SIG_DFL, SIG_IGN, SIGHUP, SIGINT, SIGTERM};

use crate::rows;

pub struct Running {
    child: Child,
    output: BufReader<ChildStdout>,
    table: String,
}

impl Running {
    /// Only `ignored` is ignored, whatever the tests themselves have inherited.
    pub fn start(mut command: Command, ignored: Option<i32>) -> Self {
        let set_actions = move || {
            for signal in [SIGINT, SIGTERM, SIGHUP] {
                // SAFETY: neither action runs any code.
                unsafe { libc::signal(signal, if Some(signal) == ignored { SIG_IGN } else { SIG_DFL }) };
            }
            Ok(())
        };
        // SAFETY: `signal` may be called between `fork` and `exec`.
        let mut child = unsafe { command.pre_exec(set_actions) }.stdout(Stdio::piped()).spawn().unwrap();
        Self { output: BufReader::new(child.stdout.take().unwrap()), child, table: String::new() }
    }

    pub fn await_rows(&mut self, count: usize) {
        while rows(&self.table).len() < count {
            assert!(self.output.read_line(&mut self.table).unwrap() > 0, "{}", self.table);
        }
    }

    /// Reads nothing, until the pipe has no room for a footer.
    pub fn stall(&mut self) {
        let (pipe, mut queued) = (self.output.get_ref().as_raw_fd(), 0);
        // SAFETY: the pipe is open, and this only shrinks it.
        let capacity = unsafe { libc::fcntl(pipe, libc::F_SETPIPE_SZ, 4096) };
        while queued < capacity - 160 {
            assert!(self.child.try_wait().unwrap().is_none());
            thread::sleep(Duration::from_millis(10));
            // SAFETY: the pipe is open, and the call writes one `int`.
            unsafe { libc::ioctl(pipe, libc::FIONREAD, &raw mut queued) };
        }
    }

    pub fn send(&self, signal: i32) {
        // SAFETY: the child has not been waited for, so the id is still its own.
        assert_eq!(unsafe { libc::kill(self.child.id() as i32, signal) }, 0);
    }

    #[track_caller]
    pub fn await_death_by(&mut self, signal: i32) {
        assert_eq!(self.child.wait().unwrap().signal(), Some(signal), "{}", self.table);
    }

    /// Sends `signal` once there is a row, and gives the whole output.
    #[track_caller]
    pub fn interrupt(mut self, signal: i32) -> String {
        self.await_rows(1);
        self.send(signal);
        self.output.read_to_string(&mut self.table).unwrap();
        self.await_death_by(signal);
        self.table.clone()
    }
}

impl Drop for Running {
    /// A test that fails leaves no run behind.
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
