//! What a device crate exports when it is built as a library for the CPU back end: each kernel's code, and the
//! types of its parameters.

#![allow(missing_docs, reason = "only the macros and the host use it")]

use core::any::{TypeId, type_name};
use core::marker::PhantomData;

use bytemuck::Pod;
use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};
pub use symfuse_simulator::guest::Text;
use symfuse_simulator::guest::{Guest, Host, INTERFACE};

use super::Kernel;
use crate::memory::comm::DevComm;
use crate::memory::slice::{Slice, SliceMut};
use crate::memory::window::SymPtr;
use crate::types::element::{Element, ElementType};

/// A hash of the sources that say what crosses between a library and the program that loads it.
pub const FINGERPRINT: u64 = {
    let texts = [INTERFACE, include_str!("export.rs"), include_str!("../abi.rs"), env!("CARGO_PKG_VERSION")];
    let (mut hash, mut text) = (0u64, 0);
    while text < texts.len() {
        let mut rest = texts[text].as_bytes();
        while let [byte, later @ ..] = rest {
            // A checkout may have either kind of line end.
            hash = if *byte == b'\r' { hash } else { (hash ^ *byte as u64).wrapping_mul(0x100_0000_01b3) };
            rest = later;
        }
        text += 1;
    }
    hash
};

/// How a parameter reaches memory, if it does.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ParameterKind {
    /// A number, or any other plain value.
    Value,
    /// A [`SymPtr`].
    SymPtr,
    /// A [`Slice`].
    Slice,
    /// A [`SliceMut`].
    SliceMut,
}

/// A parameter. Its item is the value itself, or what it points to.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Declared {
    pub name: Text,
    pub item: Text,
    pub item_bytes: usize,
    pub item_alignment: usize,
    /// An index into [`ElementType::ALL`], or beyond it.
    pub element: usize,
    pub kind: ParameterKind,
}

impl Declared {
    fn of<T: 'static>(kind: ParameterKind, name: &'static str) -> Self {
        macro_rules! among {
            ($($type:ty),*) => { [$((TypeId::of::<$type>(), <$type>::TYPE)),*] };
        }
        let elements = among!(f32, f64, f16, bf16, F8E4M3, F8E5M2, i8, u8, i16, u16, i32, u32, i64, u64);
        let sizes = [(TypeId::of::<usize>(), ElementType::U64), (TypeId::of::<isize>(), ElementType::I64)];
        let found = elements.into_iter().chain(sizes).find(|entry| entry.0 == TypeId::of::<T>());
        let (name, item, element) = (Text::of(name), Text::of(type_name::<T>()), found.map(|entry| entry.1 as usize));
        let (item_bytes, item_alignment) = (size_of::<T>(), align_of::<T>());
        Self { name, item, item_bytes, item_alignment, element: element.unwrap_or(usize::MAX), kind }
    }
}

/// Describes `T` through `declare`. A method of the type's own comes before the trait's, which is for values.
pub struct Probe<T>(pub PhantomData<T>);

pub trait AsValue {
    fn declare(&self, name: &'static str) -> Declared;
}

impl<T: 'static> AsValue for Probe<T> {
    fn declare(&self, name: &'static str) -> Declared {
        Declared::of::<T>(ParameterKind::Value, name)
    }
}

macro_rules! pointers {
    ($($kind:ident)*) => {$(
        impl<T: 'static> Probe<$kind<T>> {
            pub fn declare(&self, name: &'static str) -> Declared {
                Declared::of::<T>(ParameterKind::$kind, name)
            }
        }
    )*};
}

pointers!(SymPtr Slice SliceMut);

/// Runs one thread of a kernel, whose arguments lie end to end.
pub type Run = unsafe extern "C" fn(&DevComm, arguments: *const u8);

/// A kernel.
#[repr(C)]
pub struct Export {
    pub name: Text,
    /// Zero is no bound.
    pub max_threads: u32,
    pub parameters: *const Declared,
    pub parameter_count: usize,
    pub run: Run,
}

impl Export {
    pub fn new<A>(kernel: Kernel<A>, parameters: &[Declared], run: Run) -> Self {
        let (name, max_threads) = (Text::of(kernel.name()), kernel.max_threads().unwrap_or(0));
        Self {
            name,
            max_threads,
            parameters: parameters.to_vec().leak().as_ptr(),
            parameter_count: parameters.len(),
            run,
        }
    }
}

/// Reads the next argument.
///
/// # Safety
///
/// It is a `T`.
pub unsafe fn next_argument<T: Pod>(arguments: &mut *const u8) -> T {
    let argument = core::mem::replace(arguments, arguments.wrapping_add(size_of::<T>()));
    // SAFETY: the same contract.
    unsafe { argument.cast::<T>().read_unaligned() }
}

/// What the library's `symfuse_guest_connect` answers: the linker's list of its kernels, and what the simulator may ask it.
#[repr(C)]
pub struct Connected {
    pub first: *const extern "C" fn() -> Export,
    pub end: *const extern "C" fn() -> Export,
    pub guest: Guest,
}

pub type Connect = extern "C" fn(&'static Host) -> Connected;

#[cfg(symfuse_guest)]
const _: Connect = {
    unsafe extern "C" {
        static __start_symfuse_kernels: extern "C" fn() -> Export;
        static __stop_symfuse_kernels: extern "C" fn() -> Export;
    }

    /// The linker defines those only if the section exists.
    #[used]
    #[unsafe(link_section = "symfuse_kernels")]
    static NONE: [extern "C" fn() -> Export; 0] = [];

    #[unsafe(no_mangle)]
    extern "C" fn symfuse_guest_fingerprint() -> u64 {
        FINGERPRINT
    }

    #[unsafe(no_mangle)]
    extern "C" fn symfuse_guest_connect(host: &'static Host) -> Connected {
        let guest = symfuse_simulator::guest::thread::connect(host);
        Connected { first: &raw const __start_symfuse_kernels, end: &raw const __stop_symfuse_kernels, guest }
    }

    symfuse_guest_connect
};

#[cfg(symfuse_guest)]
pub use symfuse_simulator::guest::thread::run as run_as_guest;

/// Keeps its items only in such a library. A `cfg` would be tested in the user's crate, which does not know it.
#[doc(hidden)]
#[macro_export]
#[cfg(symfuse_guest)]
macro_rules! if_guest {
    ($($item:tt)*) => { $($item)* };
}

#[doc(hidden)]
#[macro_export]
#[cfg(not(symfuse_guest))]
macro_rules! if_guest {
    ($($item:tt)*) => {};
}

#[doc(hidden)]
#[macro_export]
macro_rules! export_kernel {
    ($kernel:ident $(, $parameter:ident: $type:ty)*) => {
        $crate::if_guest! {
            #[allow(unused, reason = "a kernel may have no parameter, or no value among them")]
            const _: () = {
                use $crate::export::AsValue as _;

                unsafe extern "C" fn symfuse_run(comm: &$crate::DevComm, mut arguments: *const u8) {
                    // SAFETY: the host passes what was declared, and whoever launches the kernel keeps its contract.
                    $crate::export::run_as_guest(|| unsafe {
                        $kernel.cpu_entry()(*comm, ($($crate::export::next_argument::<$type>(&mut arguments),)*))
                    })
                }

                extern "C" fn symfuse_export() -> $crate::export::Export {
                    let parameters =
                        [$($crate::export::Probe::<$type>(::core::marker::PhantomData).declare(stringify!($parameter))),*];
                    $crate::export::Export::new($kernel, &parameters, symfuse_run)
                }

                #[used]
                #[unsafe(link_section = "symfuse_kernels")]
                static SYMFUSE_EXPORT: extern "C" fn() -> $crate::export::Export = symfuse_export;
            };
        }
    };
}
