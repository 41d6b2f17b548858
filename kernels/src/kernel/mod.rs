//! Declaring a kernel once for both back ends.

#[cfg(not(target_arch = "nvptx64"))]
pub mod export;
mod generic;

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
///
/// # Generic kernels
///
/// A kernel may have type and const parameters, each with one bound; a `where` clause can give more, one at a time.
/// `#[instances(..)]` lists the arguments that are compiled, each a single name or number. The entries are named after
/// them, such as `scale_bf16_4`. For the host the kernel is a generic function that returns the [`Kernel`].
///
/// ```
/// # use symfuse_kernels::*;
/// kernel! {
///     /// Each thread of one block scales `N` elements.
///     #[instances((f32, 1), (bf16, 4))]
///     #[max_threads(256)]
///     pub unsafe fn scale<T: Element<Wide = f32>, const N: u32>(_comm: DevComm, data: SliceMut<T>, factor: f32) {
///         for index in (0..N).map(|step| Block::this().thread_rank() * N + step) {
///             // SAFETY: the threads' elements are disjoint.
///             unsafe { data.write(index, T::from_wide(data.read(index).to_wide() * factor)) }
///         }
///     }
/// }
///
/// assert_eq!(scale::<bf16, 4>().name(), "scale_bf16_4");
/// ```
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

            $crate::cpu_kernel!($entry, [$($threads)?], symfuse_kernel_body, $comm $(, $parameter)*)
        };

        #[cfg(not(target_arch = "nvptx64"))]
        $crate::export_kernel!($name $(, $parameter: $type)*);
    };
    (
        entry = $_entry:expr;
        $(#[doc = $doc:expr])*
        $(#[max_threads($early_threads:expr)])?
        #[instances($($instance:tt),+ $(,)?)]
        $(#[max_threads($threads:expr)])?
        $visibility:vis unsafe fn $name:ident [$($generics:tt)*] $parameters:tt $(-> $result:ty)?
        $(where [$($bounds:tt)*])? $body:block
    ) => {
        $crate::generic_kernel!(@sort [$($generics)*] [] [] [] {
            $name [$($doc),*] [$($instance)+] [$($early_threads)? $($threads)?] [$visibility] $parameters [$($result)?]
            [$($($bounds)*)?] $body
        });
    };
    (entry = $_entry:expr; $(#[$($attribute:tt)*])* $visibility:vis unsafe fn $name:ident [$($generics:tt)*] $($rest:tt)*) => {
        compile_error!("a generic kernel lists its arguments after its doc comment, as in `#[instances(f32, bf16)]`");
    };
    ($(
        $(#[$($attribute:tt)*])*
        $visibility:vis unsafe fn $name:ident $(<$($($word:ident)+ $(: $bound:path)?),+>)?
        ($($parameters:tt)*) $(-> $result:ty)? $(where $($bounded:ty: $more:path),+ $(,)?)? $body:block
    )*) => {$(
        $crate::kernel! {
            entry = stringify!($name);
            $(#[$($attribute)*])*
            $visibility unsafe fn $name $([$([$($word)+ $(: $bound)?])+])?
            ($($parameters)*) $(-> $result)? $(where [$($bounded: $more,)+])? $body
        }
    )*};
}

/// The [`Kernel`] whose threads call `body` on the CPU back end.
#[doc(hidden)]
#[macro_export]
macro_rules! cpu_kernel {
    ($entry:expr, [$($threads:expr)?], $body:expr, $comm:ident $(, $parameter:ident)*) => {
        $crate::Kernel::declare($entry, &[$($threads)?], &[$(stringify!($parameter)),*], |$comm, ($($parameter,)*)| {
            let _line = $crate::__macros::report_violations();
            // SAFETY: whoever launches the kernel keeps its contract.
            unsafe { $crate::__macros::KernelResult::end($body($comm $(, $parameter)*), &$comm) };
        })
    };
}

/// A kernel whose parameters, after the [`DevComm`](crate::DevComm), are the tuple `A`.
/// [`kernel!`](crate::kernel) declares it.
#[cfg(not(target_arch = "nvptx64"))]
#[derive(Clone, Copy, Debug)]
pub struct Kernel<A> {
    name: &'static str,
    max_threads: Option<u32>,
    parameters: &'static [&'static str],
    has_entry: bool,
    cpu_entry: unsafe fn(DevComm, A),
}

#[cfg(not(target_arch = "nvptx64"))]
impl<A> Kernel<A> {
    #[doc(hidden)]
    pub const fn declare(
        name: &'static str,
        max_threads: &[u32],
        parameters: &'static [&'static str],
        cpu_entry: unsafe fn(DevComm, A),
    ) -> Self {
        Self { name, max_threads: max_threads.first().copied(), parameters, has_entry: true, cpu_entry }
    }

    #[doc(hidden)]
    pub const fn with_entry(self, has_entry: bool) -> Self {
        Self { has_entry, ..self }
    }

    /// Whether it is compiled for the GPU. A generic kernel is so only for its `#[instances]`.
    pub const fn has_entry(&self) -> bool {
        self.has_entry
    }

    /// The names of its parameters, after the first.
    pub const fn parameters(&self) -> &'static [&'static str] {
        self.parameters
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

/// Tells the assembler that one block on a multiprocessor is enough, as the second number of `__launch_bounds__`
/// does. It may otherwise spill registers to make room for more. A kernel with `#[max_threads]` calls it once, in its own body.
#[inline(always)]
pub fn use_all_registers() {
    #[cfg(target_arch = "nvptx64")]
    // SAFETY: a comment.
    unsafe {
        core::arch::asm!("// symfuse one_block", options(nomem, nostack))
    }
}
