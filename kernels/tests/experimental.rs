//! The `experimental` feature on the CPU back end. It has a build of its own, because the other
//! tests need the feature off.

use std::sync::Arc;

use symfuse_kernels::{Block, MulticastPtr, abi, multimem_copy};
use symfuse_simulator::{Buffer, Job, Launch, Machine, Simulator};

#[test]
fn a_raw_multicast_store_may_start_and_end_inside_a_word() {
    let mut memory: Vec<u8> = (0..200).collect();
    let mut expected = memory.clone();
    expected.copy_within(..70, 101);

    let base = memory.as_mut_ptr() as u64;
    let simulator = Simulator::start(Machine { flat_base: base, stride_bits: 32, ..Machine::default() }).unwrap();
    let window =
        Buffer { offsets: 0..200, owner: None, role: "a window", element: "u8", element_bytes: 1, origin: None };
    // SAFETY: the memory outlives the kernel.
    unsafe { simulator.map(window) };
    let body = Box::new(move || {
        let destination = MulticastPtr::<u8>::from_raw(abi::emulated_multicast_base(base, 1, 1) + 101);
        // SAFETY: both ranges are inside `memory`, and disjoint.
        unsafe { multimem_copy(Block::this(), base as *const u8, destination, 70) }
    });
    let launch = Launch { block: [32, 1, 1], ..Launch::of_one_thread("copy", body) };
    simulator.enqueue(0, Arc::new([Job::Launch { stream: 0, launch }]), Arc::new(()));
    simulator.synchronize(0, 0);
    assert_eq!(memory, expected);
}
