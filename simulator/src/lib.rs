//! Runs GPU kernels on the CPU, and checks them against PTX's memory model.
//!
//! A [`Simulator`] has one thread, on which every GPU thread of every rank is a coroutine. A kernel reaches it through
//! [`thread`]. Each access is checked against a map of the memory and against the accesses before it, so one run finds
//! a race whether or not it strikes. What would cross the links between GPUs is counted.
//!
//! ```
//! use std::sync::Arc;
//! use std::sync::atomic::{AtomicU32, Ordering};
//! use symfuse_simulator::{Job, Launch, Machine, Simulator, thread};
//!
//! static TOTAL: AtomicU32 = AtomicU32::new(0);
//! let simulator = Simulator::start(Machine::default())?;
//! let body = Box::new(|| _ = TOTAL.fetch_add(thread::thread_index()[0], Ordering::Relaxed));
//! let launch = Launch { grid: [2, 1, 1], block: [4, 1, 1], ..Launch::of_one_thread("sum", body) };
//! simulator.enqueue(0, Arc::new([Job::Launch { stream: 0, launch }]), Arc::new(()));
//! simulator.synchronize(0, 0);
//! assert_eq!(TOTAL.load(Ordering::Relaxed), 2 * (1 + 2 + 3));
//! # Ok::<(), std::io::Error>(())
//! ```

// The layers, lowest first: clock, libraries, links, report, machine, check, memory, run, thread, guest,
// simulator, sanitizer.
mod check;
mod clock;
pub mod guest;
mod libraries;
mod links;
mod machine;
mod memory;
mod report;
mod run;
#[cfg(symfuse_sanitize)]
mod sanitizer;
mod simulator;
pub mod thread;

pub use check::{Order, Scope};
pub use clock::running_time;
pub use links::{Access, Traffic};
pub use machine::{Buffer, Condition, Failure, GAP, Job, Launch, Machine, Monitor, Presence, Rank, STREAMS};
pub use report::{Party, Report, ReportKind};
pub use simulator::Simulator;
