//! `symfuse._native`, which the Python package wraps. `symfuse/_native.pyi` describes it.
//!
//! It knows nothing of PyTorch, and takes tensors as addresses. The contract of every call that does: each is memory of
//! its length and of the rank's device, which the caller orders with its other users by the call's stream.

mod calls;
mod error;
mod library;
mod lock;
mod memory;
mod parts;
mod rank;
mod state;
mod world;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        error::Error,
        library::{Library, build},
        memory::pool::Pool,
        memory::windows::Window,
        rank::Rank,
        world::{Settings, World, check_nccl, prepare_shared_gpu, unique_id},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
