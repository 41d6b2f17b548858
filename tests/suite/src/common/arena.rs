//! Runs one call on a window, and compares every byte of every rank with a model.

use std::sync::Arc;

use fastrand::Rng;
use symfuse::{DeviceCommunicator, Function, Ptx, ReduceOp, Requirements, SymBuffer, World};
use symfuse_support::reference::{Scalar, reduce_at};
use symfuse_test_kernels::Listed;

use crate::common::cases::{Case, Holder, ListedKernel, Place};
use crate::common::harness::Outcome;

const ARENA_BYTES: usize = 4 << 20;
const TABLE_ENTRIES: usize = 64;

/// The used part of the arena on each rank.
pub type Memory = Vec<Vec<u8>>;

pub struct Rank {
    pub arena: SymBuffer<u8>,
    pub table: SymBuffer<u64>,
    dev_comm: DeviceCommunicator,
    function: Function<(Listed,)>,
}

/// One kernel, and memory for it on every rank.
pub struct Arena {
    pub world: Arc<World>,
    pub ranks: Vec<Rank>,
}

impl Arena {
    pub fn new(world: Arc<World>, kernel: ListedKernel, ptx: Ptx, multimem: bool) -> Outcome<Self> {
        let ranks = world.each(|comm| {
            Ok(Rank {
                arena: comm.alloc(ARENA_BYTES)?,
                table: comm.alloc(TABLE_ENTRIES)?,
                dev_comm: comm.device_communicator(Requirements::new(0).multimem(multimem))?,
                function: comm.load(kernel, ptx)?,
            })
        })?;
        Ok(Self { world, ranks })
    }

    /// Random bytes, which serve as poison and guards, with `value`s in the sources.
    pub fn fill<T: Scalar>(&self, case: &Case, rng: &mut Rng, mut value: impl FnMut(&mut Rng) -> T) -> Memory {
        let last = case.sources.iter().chain(&case.destinations).map(|place| place.1).max().unwrap_or(0);
        let mut memory = vec![vec![0; last + case.count * size_of::<T>() + 64]; self.ranks.len()];
        memory.iter_mut().for_each(|bytes| rng.fill(bytes));
        for (rank, offset) in case.sources.iter().flat_map(|&place| expand(place, self.ranks.len())) {
            put(&mut memory[rank], offset, &(0..case.count).map(|_| value(rng)).collect::<Vec<_>>());
        }
        memory
    }

    /// The memory after the kernel has run on `before`.
    pub fn run(&mut self, case: &Case, before: &Memory) -> Outcome<Memory> {
        self.run_with(case, before, |rank| {
            let call = Listed {
                arena: rank.arena.sym_ptr().window(),
                table: rank.table.sym_ptr(),
                sources: case.sources.len() as u32,
                destinations: case.destinations.len() as u32,
                count: case.count as u64,
                variant: case.variant,
                source_team: case.teams[0],
                destination_team: case.teams[1],
            };
            // SAFETY: the case's places are inside the arena, and only this rank launches.
            Ok(unsafe { rank.function.launch(&rank.dev_comm, case.grid, (call,)) }?)
        })
    }

    /// Like [`run`](Self::run), with another launch by the calling rank.
    pub fn run_with(&mut self, case: &Case, before: &Memory, launch: impl FnOnce(&Rank) -> Outcome) -> Outcome<Memory> {
        let used = ..before[0].len();
        for (rank, bytes) in self.ranks.iter_mut().zip(before) {
            rank.arena.slice_mut(used)?.write(bytes)?;
        }
        let table: Vec<_> = case.sources.iter().chain(&case.destinations).map(|place| place.table_entry()).collect();
        let caller = &mut self.ranks[case.caller as usize];
        caller.table.slice_mut(..table.len())?.write(&table)?;
        launch(caller)?;
        self.world.ranks()[case.caller as usize].synchronize()?;
        Ok(self.ranks.iter().map(|rank| rank.arena.slice(used)?.read()).collect::<Result<_, _>>()?)
    }

    /// Runs `case` on fresh `value`s, and compares it with the reference.
    pub fn check<T: Scalar>(
        &mut self,
        case: &Case,
        op: ReduceOp,
        rng: &mut Rng,
        value: impl FnMut(&mut Rng) -> T,
    ) -> Outcome {
        let before = self.fill(case, rng, value);
        self.check_model::<T>(case, &before, |sources, index| reduce_at(op, sources, index))
    }

    /// Runs `case` on `before`. Each destination must hold what `model` makes of the sources, and
    /// all other bytes must be as they were.
    pub fn check_model<T: Scalar>(
        &mut self,
        case: &Case,
        before: &Memory,
        model: impl Fn(&[Vec<T>], usize) -> T,
    ) -> Outcome {
        let (mut after, ranks) = (self.run(case, before)?, before.len());
        let source = |&place: &Place| -> Vec<T> {
            let members: Vec<Vec<T>> =
                expand(place, ranks).map(|(rank, offset)| get(&before[rank], offset, case.count)).collect();
            (0..case.count).map(|index| reduce_at(ReduceOp::Sum, &members, index)).collect()
        };
        let sources: Vec<_> = case.sources.iter().map(source).collect();
        let expected: Vec<T> = (0..case.count).map(|index| model(&sources, index)).collect();

        for (rank, offset) in case.destinations.iter().flat_map(|&place| expand(place, ranks)) {
            for (index, (actual, right)) in
                get::<T>(&after[rank], offset, case.count).into_iter().zip(&expected).enumerate()
            {
                // A copy keeps even a NaN's bits.
                let same = if sources.len() == 1 {
                    bytemuck::bytes_of(&actual) == bytemuck::bytes_of(right)
                } else {
                    actual.matches(*right)
                };
                let inputs = || sources.iter().map(|source| source[index]).collect::<Vec<_>>();
                assert!(
                    same,
                    "rank {rank}, element {index}: {actual:?}, not {right:?}, from {:?} in {case:?}",
                    inputs()
                );
            }
            let range = offset..offset + case.count * size_of::<T>();
            after[rank][range.clone()].copy_from_slice(&before[rank][range]);
        }
        assert_same(&after, before, "a byte outside the destinations changed", case);
        Ok(())
    }
}

#[track_caller]
pub fn assert_same(ours: &Memory, theirs: &Memory, problem: &str, case: &Case) {
    if let Some((rank, (ours, theirs))) = ours.iter().zip(theirs).enumerate().find(|(_, (ours, theirs))| ours != theirs)
    {
        let at = ours.iter().zip(theirs).position(|(a, b)| a != b).unwrap_or(0) & !7;
        panic!(
            "{problem}: rank {rank}, from byte {at}: {:02x?} and {:02x?} in {case:?}",
            &ours[at..at + 8],
            &theirs[at..at + 8]
        );
    }
}

/// The ranks and offsets that a place stands for.
pub fn expand(Place(holder, offset): Place, ranks: usize) -> impl Iterator<Item = (usize, usize)> {
    let members = match holder {
        Holder::Rank(rank) => rank as usize..rank as usize + 1,
        Holder::Multicast | Holder::RawMulticast => 0..ranks,
    };
    members.map(move |rank| (rank, offset))
}

pub fn put<T: Scalar>(bytes: &mut [u8], offset: usize, values: &[T]) {
    bytes[offset..][..size_of_val(values)].copy_from_slice(bytemuck::cast_slice(values));
}

pub fn get<T: Scalar>(bytes: &[u8], offset: usize, count: usize) -> Vec<T> {
    bytemuck::pod_collect_to_vec(&bytes[offset..][..count * size_of::<T>()])
}
