//! Declaring a kernel once for both back ends.

use crate::fault::Timeout;
use crate::memory::comm::DevComm;
use crate::sync::failure;

/// Declares kernels.
///
/// Compiled for the GPU, each becomes a PTX entry of the same name. Compiled for the host, it
/// becomes a constant [`Kernel`] of that name, which a communicator can load for either back end.
///
/// - The first parameter is the [`DevComm`](crate::DevComm), which the launch supplies. Up to
///   twelve more follow, each [`Pod`](bytemuck::Pod).
/// - `#[max_threads(N)]`, after the doc comment, promises blocks of at most `N` threads. The
///   assembler then keeps the registers within what such a block can have.
/// - The body may return `Result<(), Timeout>`, so that `?` ends it when a barrier fails.
/// - Before a single kernel, `entry = NAME;` gives its PTX entry another name than the constant. A macro can
///   make that with `concat!`.
///
/// The [crate's front page](crate) has an example.
#[macro_export]
macro_rules! kernel {
    (
        entry = $entry:expr;
        $(#[doc = $doc:expr])*
        $(#[max_threads($threads:expr)])?
        $visibility:vis unsafe fn $name:ident($comm:ident: $comm_type:ty $(, $parameter:ident: $type:ty)* $(,)?)
        $(-> $result:ty)? $body:block
    ) => {
        #[cfg(target_arch = "nvptx64")]
        const _: () = {
            #[unsafe(export_name = $entry)]
            unsafe extern "ptx-kernel" fn $name($comm: $comm_type $(, $parameter: $type)*) {
                #[inline(always)]
                unsafe fn symfuse_kernel_body($comm: $comm_type $(, $parameter: $type)*) $(-> $result)? $body

                $($crate::__macros::mark_max_threads::<{ $threads }>();)?
                // SAFETY: whoever launches the kernel keeps its contract.
                unsafe { $crate::__macros::KernelResult::end(symfuse_kernel_body($comm $(, $parameter)*), &$comm) };
            }
        };

        $(#[doc = $doc])*
        #[cfg(not(target_arch = "nvptx64"))]
        #[allow(non_upper_case_globals)]
        $visibility const $name: $crate::Kernel<($($type,)*)> = {
            unsafe fn symfuse_kernel_body($comm: $comm_type $(, $parameter: $type)*) $(-> $result)? $body

            $crate::Kernel::declare($entry, &[$($threads)?], |$comm, ($($parameter,)*)| {
                $crate::__macros::report_violations();
                // SAFETY: whoever launches the kernel keeps its contract.
                unsafe { $crate::__macros::KernelResult::end(symfuse_kernel_body($comm $(, $parameter)*), &$comm) };
            })
        };
    };
    ($(
        $(#[$($attribute:tt)*])*
        $visibility:vis unsafe fn $name:ident($($parameters:tt)*) $(-> $result:ty)? $body:block
    )*) => {$(
        $crate::kernel! {
            entry = stringify!($name);
            $(#[$($attribute)*])*
            $visibility unsafe fn $name($($parameters)*) $(-> $result)? $body
        }
    )*};
}

/// A kernel whose parameters, after the [`DevComm`](crate::DevComm), are the tuple `A`.
/// [`kernel!`](crate::kernel) declares it.
#[cfg(not(target_arch = "nvptx64"))]
#[derive(Clone, Copy, Debug)]
pub struct Kernel<A> {
    name: &'static str,
    max_threads: Option<u32>,
    cpu_entry: unsafe fn(DevComm, A),
}

#[cfg(not(target_arch = "nvptx64"))]
impl<A> Kernel<A> {
    #[doc(hidden)]
    pub const fn declare(name: &'static str, max_threads: &[u32], cpu_entry: unsafe fn(DevComm, A)) -> Self {
        Self { name, max_threads: max_threads.first().copied(), cpu_entry }
    }

    #[doc(hidden)]
    pub const fn cpu_entry(&self) -> unsafe fn(DevComm, A) {
        self.cpu_entry
    }

    /// The name of its PTX entry.
    pub const fn name(&self) -> &'static str {
        self.name
    }

    /// The largest block that it was declared for, if any.
    pub const fn max_threads(&self) -> Option<u32> {
        self.max_threads
    }
}

/// What a kernel's body may return. Any other error would reach nobody.
#[diagnostic::on_unimplemented(message = "a kernel returns nothing or `Result<(), Timeout>`, not `{Self}`")]
pub trait KernelResult: Sized {
    /// # Safety
    ///
    /// `comm` is the one that this kernel was launched with.
    #[inline(always)]
    unsafe fn end(self, _comm: &DevComm) {}
}

impl KernelResult for () {}

impl KernelResult for Result<(), Timeout> {
    #[inline(always)]
    unsafe fn end(self, comm: &DevComm) {
        if self.is_err() {
            // SAFETY: the same contract.
            unsafe { failure::conclude(&comm.0) }
        }
    }
}

/// Leaves a comment in the PTX, which the builder turns into the entry's `.maxntid`: rustc has no
/// way to state launch bounds.
#[cfg(target_arch = "nvptx64")]
#[inline(always)]
pub fn mark_max_threads<const THREADS: u32>() {
    const { assert!(THREADS >= 1 && THREADS <= 1024, "a block has from 1 to 1024 threads") };
    // SAFETY: a comment.
    unsafe { core::arch::asm!("// symfuse max_threads {}", const THREADS, options(nomem, nostack)) }
}
