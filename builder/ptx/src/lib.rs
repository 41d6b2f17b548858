//! All of symfuse's work on PTX text. Programs use it through `symfuse` and `symfuse-builder`.
//!
//! At build time the builder [finishes](finish()) what LLVM wrote, and [packs](pack) it. The program
//! embeds that as a [`Ptx`], and at run time [extracts](Ptx::extract) one kernel for its GPU.

mod arch;
mod atomics;
mod embedded;
mod finish;
mod functions;
mod module;

pub use arch::Arch;
pub use atomics::unordered_atomic;
pub use embedded::{Ptx, Target, pack};
pub use finish::{finish, for_cuda_12};
pub use functions::without_fp8_multimem;
pub use module::Module;

/// The file beside a library's PTX that has its kernels for the CPU back end.
pub const CPU_LIBRARY: &str = "cpu.so";
