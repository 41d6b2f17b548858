//! Runs a GPU kernel on the CPU. Each GPU thread is a coroutine, each access is checked against a map
//! of the memory, and what would cross the links between GPUs is counted.
//!
//! A [`Simulator`] runs one rank's [`Launch`] on the calling thread. The kernel reaches it through [`thread`].
//!
//! ```
//! use std::cell::Cell;
//! use symfuse_simulator::{Launch, Machine, Simulator, thread};
//!
//! let (windows, private) = (vec![], vec![]);
//! let machine = Machine { rank: 0, ranks: 1, flat_base: 0, stride: 1 << 32, windows, private, fault_sink: 0 };
//! let total = Cell::new(0);
//! let body = || total.update(|total| total + thread::thread_index()[0]);
//! let traffic = Default::default();
//! let launch = Launch { machine: &machine, grid: [2, 1, 1], block: [4, 1, 1], shared_bytes: 0, body: &body, traffic };
//! Simulator::default().run(&launch)?;
//! assert_eq!(total.get(), 2 * (1 + 2 + 3));
//! # Ok::<(), String>(())
//! ```

mod clock;
mod launch;
mod links;
mod scheduler;
mod stack;
pub mod thread;

pub use clock::running_time;
pub use launch::{Launch, Machine};
pub use links::{Access, Traffic};
pub use scheduler::Simulator;
