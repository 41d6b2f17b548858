//! Declaring a kernel once for both back ends.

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
///
/// The [crate's front page](crate) has an example.
#[macro_export]
macro_rules! kernel {
    (
        @named $entry:expr,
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

                $($crate::abi::mark_max_threads::<{ $threads }>();)?
                // SAFETY: whoever launches the kernel keeps its contract.
                unsafe { $crate::abi::KernelResult::end(symfuse_kernel_body($comm $(, $parameter)*), &$comm) };
            }
        };

        $(#[doc = $doc])*
        #[cfg(not(target_arch = "nvptx64"))]
        #[allow(non_upper_case_globals)]
        $visibility const $name: $crate::Kernel<($($type,)*)> = {
            unsafe fn symfuse_kernel_body($comm: $comm_type $(, $parameter: $type)*) $(-> $result)? $body

            $crate::Kernel::declare($entry, &[$($threads)?], |$comm, ($($parameter,)*)| {
                // SAFETY: whoever launches the kernel keeps its contract.
                unsafe { $crate::abi::KernelResult::end(symfuse_kernel_body($comm $(, $parameter)*), &$comm) };
            })
        };
    };
    ($(
        $(#[$($attribute:tt)*])*
        $visibility:vis unsafe fn $name:ident($($parameters:tt)*) $(-> $result:ty)? $body:block
    )*) => {$(
        $crate::kernel! {
            @named stringify!($name),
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
    cpu_entry: unsafe fn(crate::DevComm, A),
}

#[cfg(not(target_arch = "nvptx64"))]
impl<A> Kernel<A> {
    #[doc(hidden)]
    pub const fn declare(name: &'static str, max_threads: &[u32], cpu_entry: unsafe fn(crate::DevComm, A)) -> Self {
        Self { name, max_threads: max_threads.first().copied(), cpu_entry }
    }

    #[doc(hidden)]
    pub const fn cpu_entry(&self) -> unsafe fn(crate::DevComm, A) {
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
