//! The host side of symfuse: communicators, symmetric buffers and launches, on GPUs through NCCL or on
//! the CPU back end. It has no kernel of its own.
//!
//! The CUDA driver and NCCL are loaded at run time, so building needs neither.
//!
//! ```
//! use symfuse_host::{Options, World};
//!
//! // On GPUs: `World::gpu(&[0, 1, 2, 3], &Options::new())`.
//! let world = World::cpu(4, &Options::new())?;
//! let contents = world.each(|comm| {
//!     let mut data = comm.alloc::<u32>(2)?;
//!     data.slice_mut(1..)?.write(&[comm.rank()])?;
//!     data.read()
//! })?;
//! assert_eq!(contents[3], [0, 3]);
//! # Ok::<(), symfuse_host::Error>(())
//! ```
//!
//! [`Function::launch`] enqueues a kernel as it is. An [`Executor`] adds the checks with which a kernel
//! can be wrapped in a safe function.
//!
//! # Set-up calls
//!
//! Some calls are marked as set-up calls. Every rank makes them, in the same order, each from its
//! own thread or process; [`World::each`] provides the threads. They first wait for the rank's
//! stream. If a rank fails, disagrees or does not come by the [timeout](Options::timeout), all get
//! an error. Launches only enqueue, so one thread can make them for many ranks.

mod backend;
mod comm;
mod common;
mod launch;
mod memory;
mod nccl;

pub use backend::gpu::{GpuInfo, driver_version, gpus, prepare_shared_gpu};
pub use backend::set_up::SetUp;
pub use backend::stream::Stream;
pub use comm::communicator::Communicator;
pub use comm::launcher::Launcher;
pub use comm::world::World;
pub use common::error::{Error, Result};
pub use common::grid::Grid;
pub use common::options::Options;
pub use common::properties::{Backend, Probe, Properties, Requirements, Traffic};
pub use common::signature::Signature;
pub use common::threads::on_threads;
pub use common::version::Version;
pub use cudarc;
pub use launch::call::Call;
pub use launch::dev_comm::DeviceCommunicator;
pub use launch::executor::{Executor, ExecutorOptions};
pub use launch::function::{Args, Function};
pub use launch::graph::Graph;
pub use launch::launches::Launches;
pub use launch::library::{KernelLibrary, NamedKernel, PackedArgs, Parameter};
pub use launch::network::Message;
pub use launch::pieces::{Copier, Piece, Pieces};
pub use launch::side_stream::SideStream;
pub use memory::buffer::SymBuffer;
pub use memory::local::LocalBuffer;
pub use memory::operand::{Buffer, Input, Output};
pub use memory::place::{Place, Side};
pub use memory::view::{Plain, SymView, SymViewMut};
pub use nccl::codes::{nccl_element, nccl_operator};
pub use nccl::library::{UniqueId, nccl_version};
pub use nccl::transfer::{Reduction, Transfer};
pub use symfuse_kernels::ReduceOp;
pub use symfuse_ptx::{Ptx, include_ptx};
pub use symfuse_simulator::{Party, Report, ReportKind};
