//! Under `symfuse sanitize`, a kernel's raw accesses are checked like any other.

#![cfg(test)]

mod moe;

use sanitized_kernels::{count, idle, pass, poke, reverse, swap};
use symfuse::ReportKind::{self, Deadlock, OutOfBounds, Race};
use symfuse::kernels::{Kernel, SymPtr};
use symfuse::{Grid, Options, Ptx, Requirements, Result, World};

type Case = (Kernel<(SymPtr<u32>, u32, u32)>, usize, Grid);

const LEN: u32 = 100;

fn run(seed: u64, (kernel, ranks, grid): Case, [first, second]: [u32; 2]) -> Result<Vec<Vec<u32>>> {
    World::cpu(ranks, &Options::new().seed(seed))?.each(|comm| {
        let (data, next) = (comm.alloc(LEN as usize)?, comm.alloc::<u32>(LEN as usize)?);
        let (dev_comm, function) =
            (comm.device_communicator(Requirements::new(2))?, comm.load(kernel, Ptx::from_packed(&[]))?);
        let first = if first == u32::MAX { (next.address() - data.address()) as u32 / 4 } else { first };
        // SAFETY: the simulator, which is under test, catches the mistakes.
        unsafe { function.launch(&dev_comm, grid, (data.sym_ptr(), first, second)) }?;
        data.read()
    })
}

/// On every seed the report has the kernel's lines that end in `comments`.
#[track_caller]
fn assert_reported(case: Case, arguments: [u32; 2], kind: ReportKind, comments: &[&str], words: &str) {
    for seed in 0..16 {
        let error = run(seed, case, arguments).expect_err("run this with `symfuse sanitize test`");
        let report = error.report().unwrap_or_else(|| panic!("{error}"));
        let comment = |(file, line): &(String, u32)| {
            let text = include_str!("../kernels/src/lib.rs").lines().nth(*line as usize - 1)?;
            Some(text.split_once("; // ")?.1).filter(|_| file.ends_with("kernels/src/lib.rs"))
        };
        let mut found = Vec::from_iter(report.parties.iter().filter_map(|party| comment(party.source.as_ref()?)));
        found.sort_unstable();
        assert!(report.kind == kind && found == comments && error.to_string().contains(words), "{error}");
    }
}

#[test]
fn a_peers_word_needs_a_barrier() {
    for copies in [0, 1] {
        let case = (swap, 2, Grid::new(1, 1));
        assert_reported(case, [0, copies], Race, &["reads", "writes"], "element 0 (byte 0) of `data`");
        assert_eq!(run(0, case, [1, copies]).unwrap()[1][16], 7);
    }
}

#[test]
fn shared_memory_needs_a_sync_and_its_bytes() {
    for (kernel, first) in [(reverse::<u8>(), 0x2425_2627), (reverse::<u32>(), 39)] {
        let case = |bytes| (kernel, 1, Grid::new(1, 40).shared_bytes(bytes));
        assert_reported(case(160), [0, 0], Race, &["reads", "writes"], "the block's shared memory");
        assert_reported(case(0), [1, 0], OutOfBounds, &["writes"], "shared memory, which has 0 bytes");
        assert_eq!(run(0, case(160), [1, 0]).unwrap()[0][0], first);
    }
}

#[test]
fn a_write_stays_in_its_window() {
    let case = (poke, 2, Grid::new(1, 1));
    for arguments in [[LEN, 0], [LEN, 1], [100_000, 0], [100_000, 1], [u32::MAX, 0]] {
        assert_reported(case, arguments, OutOfBounds, &["writes"], "of `data` on rank");
    }
    assert_eq!(run(0, case, [LEN - 1, 1]).unwrap()[0][LEN as usize - 1], 7);
}

#[test]
fn a_flag_of_ones_own_needs_its_order() {
    for is_volatile in [0, 1] {
        let case = (pass, 1, Grid::new(2, 1));
        assert_reported(case, [0, is_volatile], Race, &["reads", "writes"], "element 0");
        assert!((0..16).all(|seed| run(seed, case, [1, is_volatile]).unwrap()[0][16] == 7));
    }
}

#[test]
fn a_lock_needs_its_acquire() {
    for is_cores in [0, 1] {
        let case = (count, 1, Grid::new(2, 1));
        assert_reported(case, [0, is_cores], Race, &["counts", "counts"], "element 0");
        assert_eq!(run(0, case, [1, is_cores]).unwrap()[0][0], 2);
    }
}

#[test]
fn a_raw_write_does_not_hide_a_deadlock() {
    let error = run(0, (idle, 1, Grid::new(1, 1)), [7, 0]).unwrap_err();
    assert_eq!(error.report().map(|report| report.kind), Some(Deadlock), "{error}");
}
