//! The host side of symfuse: communicators, symmetric buffers, launches and checked collectives, on
//! GPUs through NCCL or on the CPU back end.
//!
//! The CUDA driver and NCCL are loaded at run time, so building needs neither.
//!
//! ```
//! use symfuse_host::{CollectiveOptions, Collectives, Options, Sum, World};
//!
//! // On GPUs: `World::gpu(&[0, 1, 2, 3], &Options::new())`.
//! let world = World::cpu(4, &Options::new())?;
//! let sums = world.each(|comm| {
//!     let mut data = comm.alloc::<f32>(1000)?;
//!     let collectives = Collectives::new(comm, &CollectiveOptions::new())?;
//!     data.write(&[comm.rank() as f32; 1000])?;
//!     collectives.all_reduce_in_place(&mut data, Sum)?;
//!     data.read()
//! })?;
//! assert_eq!(sums, vec![vec![6.0; 1000]; 4]);
//! # Ok::<(), symfuse_host::Error>(())
//! ```
//!
//! # Set-up calls
//!
//! Some calls are marked as set-up calls. Every rank makes them, in the same order, each from its
//! own thread or process; [`World::each`] provides the threads. They first wait for the rank's
//! stream. If a rank fails, disagrees or does not come by the [timeout](Options::timeout), all get
//! an error. Launches only enqueue, so one thread can make them for many ranks.

mod buffer;
mod collectives;
mod communicator;
mod cpu;
mod dev_comm;
mod element;
mod error;
mod function;
mod gpu;
mod graph;
mod grid;
mod health;
mod launcher;
mod messages;
mod nccl;
mod options;
mod ptx;
mod rank;
mod rendezvous;
mod signature;
mod sync;
mod version;
mod view;
mod wait;
mod watchdog;
mod world;

pub use buffer::{Plain, SymBuffer};
#[doc(hidden)]
pub use collectives::foreign;
pub use collectives::{
    Algorithm, Average, Calls, Collective, CollectiveOptions, Collectives, Group, Input, NormElement, Normed, Operator,
    Output, Plan, PreMulSum, ReduceOp, ScaledElement, group,
};
pub use communicator::{Backend, Communicator, Properties};
pub use cpu::Traffic;
pub use cudarc;
pub use dev_comm::{DeviceCommunicator, Requirements};
pub use error::{Error, Result};
pub use function::{Args, Function};
pub use gpu::{GpuInfo, driver_version, gpus, prepare_shared_gpu};
pub use graph::Graph;
pub use grid::Grid;
pub use launcher::Launcher;
pub use nccl::{UniqueId, nccl_version};
pub use num_complex::Complex;
pub use options::Options;
pub use ptx::Ptx;
#[doc(hidden)]
pub use ptx::{FUSED_PTX, READY_MADE_PTX};
pub use symfuse_kernels::{Max, Min, Product, Sum};
pub use version::Version;
pub use view::{SymView, SymViewMut};
pub use world::World;
