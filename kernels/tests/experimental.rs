//! The `experimental` feature on the CPU back end. It has a build of its own, because the other
//! tests need the feature off.

use symfuse_kernels::{Block, MulticastPtr, abi, multimem_copy};
use symfuse_simulator::{Launch, Machine, Simulator};

#[test]
fn a_raw_multicast_store_may_start_and_end_inside_a_word() {
    let mut memory: Vec<u8> = (0..200).collect();
    let mut expected = memory.clone();
    expected.copy_within(..70, 101);

    let base = memory.as_mut_ptr() as u64;
    let window = 0..memory.len() as u64;
    let machine = Machine {
        rank: 0,
        ranks: 1,
        flat_base: base,
        stride: 1 << 32,
        windows: vec![window],
        private: vec![],
        fault_sink: 0,
    };
    let destination = MulticastPtr::<u8>::from_raw(abi::emulated_multicast_base(base, 1, 1) + 101);
    // SAFETY: both ranges are inside `memory`, and disjoint.
    let body = || unsafe { multimem_copy(Block::this(), base as *const u8, destination, 70) };
    let launch = Launch {
        machine: &machine,
        grid: [1; 3],
        block: [32, 1, 1],
        shared_bytes: 0,
        body: &body,
        traffic: Default::default(),
    };
    Simulator::default().run(&launch).unwrap();
    assert_eq!(memory, expected);
}
