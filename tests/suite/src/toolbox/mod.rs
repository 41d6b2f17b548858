//! The device tools that are no reduction, on both back ends.

mod atomics;
mod groups;
mod machine_code;
mod numbers;
mod phases;
mod waits;

use symfuse::kernels::{Kernel, SliceMut};
use symfuse::{Args, Communicator, Grid, Plain, Requirements};

pub use self::groups::greet;
use crate::common::harness::{Suite, TOOLBOX_PTX};

pub fn register(suite: &mut Suite) {
    atomics::register(suite);
    groups::register(suite);
    machine_code::register(suite);
    numbers::register(suite);
    phases::register(suite);
    waits::register(suite);
}

/// Runs a kernel that waits for no other block on a plain buffer of `data`, and gives what it leaves there.
fn transform<T: Plain, A: Args>(
    comm: &Communicator,
    kernel: Kernel<A>,
    grid: Grid,
    data: &[T],
    args: impl FnOnce(SliceMut<T>) -> A,
) -> symfuse::Result<Vec<T>> {
    let (dev_comm, mut buffer) = (comm.device_communicator(Requirements::new(0))?, comm.alloc_local(data.len())?);
    buffer.write(data)?;
    // SAFETY: these kernels check their indices, and each test gives its ranks disjoint memory.
    unsafe { comm.load(kernel, TOOLBOX_PTX)?.launch(&dev_comm, grid, args(buffer.as_slice_mut())) }?;
    comm.host_barrier()?;
    buffer.read()
}
