//! Arguments whose types are known only at run time.

use std::ffi::c_void;
use std::{fmt, iter, ptr};

use symfuse_kernels::DevComm;

use super::{NamedKernel, Parameter};
use crate::launch::function::Parameters;
use crate::{Args, Result, require};

/// Each simulated thread has a copy.
const MAX_BYTES: usize = 1024;

/// The arguments of a [`NamedKernel`], from [`pack`](NamedKernel::pack).
#[derive(Clone, Copy)]
pub struct PackedArgs {
    kernel: &'static NamedKernel,
    bytes: [u8; MAX_BYTES],
}

impl NamedKernel {
    /// Takes the bytes of an argument for each parameter, end to end.
    ///
    /// # Errors
    ///
    /// If they are not as many as the parameters have, or more than 1 KiB.
    pub fn pack(&'static self, arguments: &[u8]) -> Result<PackedArgs> {
        let (name, given) = (self.kernel.name(), arguments.len());
        let declared: usize = self.parameters.iter().map(Parameter::bytes).sum();
        require!(given == declared, "the parameters of `{name}` have {declared} bytes, not {given}");
        require!(
            given <= MAX_BYTES,
            "the parameters of `{name}` have {given} bytes, and the limit is {MAX_BYTES}; pass the large ones as slices"
        );
        let mut bytes = [0; MAX_BYTES];
        bytes[..given].copy_from_slice(arguments);
        Ok(PackedArgs { kernel: self, bytes })
    }
}

impl PackedArgs {
    /// # Safety
    ///
    /// The kernel's contract holds.
    pub(super) unsafe fn run(comm: DevComm, arguments: Self) {
        // SAFETY: the same contract, and `pack` has checked the size.
        unsafe { (arguments.kernel.run)(&comm, arguments.bytes.as_ptr()) };
    }
}

impl Args for PackedArgs {}

impl Parameters for PackedArgs {
    /// The driver copies each argument, so they need no alignment.
    fn with_addresses<R>(&self, comm: &DevComm, launch: impl FnOnce(&mut [*mut c_void]) -> R) -> R {
        let addresses = iter::once(ptr::from_ref(comm).cast()).chain(self.bytes().into_iter().map(<[u8]>::as_ptr));
        launch(&mut Vec::from_iter(addresses.map(|address| address.cast_mut().cast())))
    }

    fn bytes(&self) -> Vec<&[u8]> {
        let mut rest = &self.bytes[..];
        self.kernel.parameters.iter().filter_map(|parameter| rest.split_off(..parameter.bytes())).collect()
    }
}

impl fmt::Debug for PackedArgs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PackedArgs").field(&self.bytes()).finish()
    }
}
