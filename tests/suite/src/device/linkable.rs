//! The functions of `symfuse_device.ptx`, on the CPU back end. It has a switch, which the GPU that
//! runs `tests/cuda` may lack.

use fastrand::Rng;
use symfuse::kernels::{Coop, DevComm, Warp, abi, kernel};
use symfuse::{Grid, ReduceOp, bf16};
use symfuse_linkable::{Scope, functions};
use symfuse_support::reference::{Scalar, reduce_at};
use symfuse_test_kernels::Listed;

use crate::common::arena::put;
use crate::common::cases::{Case, Holder, Place};
use crate::common::harness::{CPU, Outcome, Suite, Target, tests};
use crate::device::multimem;

pub fn register(suite: &mut Suite) {
    tests!(suite, CPU, each_function_moves_what_it_names);
}

const RANKS: u32 = 3;
const SCOPES: u64 = 5;
const COUNT: usize = 1002;
/// In bytes. The arena starts with what an `ncclWindow_t` points to.
const FROM: usize = 70;
const TO: usize = 16_388;
const STRIDE: usize = 2_052;

#[derive(Clone, Copy)]
enum Side {
    Own,
    Strided,
    Team,
    Switch,
}

/// The sources and destinations of each of the kernel's calls.
const CALLS: [[Side; 2]; 11] = {
    use Side::*;
    [
        [Team, Own],
        [Own, Team],
        [Team, Team],
        [Strided, Own],
        [Own, Strided],
        [Strided, Strided],
        [Own, Switch],
        [Team, Switch],
        [Switch, Own],
        [Switch, Switch],
        [Switch, Team],
    ]
};

kernel! {
    unsafe fn call_one(comm: DevComm, call: Listed) {
        let scope = match call.variant % SCOPES {
            0 if symfuse::kernels::Block::this().thread_rank() == 37 => Scope::Thread,
            1 if Warp::this().index() == 1 => Scope::Warp,
            2 => Scope::Block,
            3 if Warp::this().index() == 2 => Scope::LeanWarp,
            4 => Scope::LeanBlock,
            _ => return,
        };
        let (team, window, count) = (comm.lsa_team(), call.arena.at_byte::<u8>(0).local() as u64, call.count);
        let (from, to, stride) = (FROM as u64, TO as u64, (STRIDE / size_of::<bf16>()) as u64);
        let [src, dst] = [from, to].map(|offset| call.arena.at_byte::<bf16>(offset).local());
        let [all_src, all_dst] =
            [from, to].map(|offset| call.arena.at_byte::<bf16>(offset).multimem(comm.multimem().unwrap()).address() as *mut bf16);
        // SAFETY: all places are apart and inside the arena, and only this rank launches.
        unsafe {
            match call.variant / SCOPES {
                0 => functions::lsa_reduce_sum(scope, window, from, team, dst, count),
                1 => functions::lsa_copy(scope, src, window, to, team, count),
                2 => functions::lsa_reduce_sum_copy::<bf16>(scope, window, from, team, window, to, team, count),
                3 => functions::local_reduce_sum(scope, 2, src, stride, dst, count),
                4 => functions::local_copy(scope, src, 2, dst, stride, count),
                5 => functions::local_reduce_sum_copy(scope, 2, src, stride, 2, dst, stride, count),
                6 => functions::multimem_copy(scope, src, all_dst, count),
                7 => functions::lsa_reduce_sum_multimem_copy(scope, window, from, team, all_dst, count),
                8 => functions::multimem_reduce_sum(scope, all_src, dst, count),
                9 => functions::multimem_reduce_sum_copy(scope, all_src, all_dst, count),
                _ => functions::multimem_reduce_sum_lsa_copy(scope, all_src, window, to, team, count),
            }
        }
    }
}

fn places(side: Side, caller: u32, start: usize) -> Vec<Place> {
    match side {
        Side::Own => vec![Place(Holder::Rank(caller), start)],
        Side::Strided => [start, start + STRIDE].map(|offset| Place(Holder::Rank(caller), offset)).into(),
        Side::Team => (0..RANKS).map(|rank| Place(Holder::Rank(rank), start)).collect(),
        Side::Switch => vec![Place(Holder::RawMulticast, start)],
    }
}

fn each_function_moves_what_it_names(target: Target) -> Outcome {
    let (mut arena, rng) = (multimem::arena(target, RANKS as usize, call_one)?, &mut Rng::with_seed(70));
    (0..SCOPES * CALLS.len() as u64).try_for_each(|variant| {
        let ([from, to], caller) = (CALLS[(variant / SCOPES) as usize], rng.u32(..RANKS));
        let case = Case::new(places(from, caller, FROM), places(to, caller, TO), COUNT);
        let case = Case { caller, variant, grid: Grid::new(1, 100), ..case };
        let mut memory = arena.fill(&case, rng, bf16::random_exact);
        let abi::Window { flat_base, stride_4g, multicast_offset_4k, lsa_rank, .. } =
            bytemuck::must_cast(arena.ranks[caller as usize].arena.sym_ptr().window());
        let window =
            abi::NcclWindow { host_handle: 0, flat_base, lsa_rank, world_rank: caller, stride_4g, multicast_offset_4k };
        put(&mut memory[caller as usize], 0, bytemuck::bytes_of(&window));
        arena.check_model::<bf16>(&case, &memory, |sources, index| reduce_at(ReduceOp::Sum, sources, index))
    })
}
