//! Every kernel of the mixture of experts runs clean with its raw accesses checked.

use symfuse::kernels::ElementType;
use symfuse::moe::{AllToAll, AllToAllOptions, Layout, Moe, MoeOptions, Received, Results, Routes, Shape, Tokens};
use symfuse::{Communicator, F8E4M3, LocalBuffer, Options, Plain, Result, World};

const RANKS: usize = 3;
/// Rows of whole fragments have kernels of their own. Either is cut in two where there are warps to spare.
const HIDDEN: [usize; 2] = [131, 136];
const SHAPE: Shape = Shape { max_tokens: 5, hidden: HIDDEN[0], experts: 4, top_k: 2 };
const IDS: [i32; 10] = [0, 3, 2, -1, 1, 0, -1, -1, 3, 2];

fn on_every_seed(test: impl Fn(&Communicator) -> Result<()> + Sync) {
    for seed in 0..2 {
        World::cpu(RANKS, &Options::new().seed(seed))
            .and_then(|world| world.each(&test))
            .unwrap_or_else(|error| panic!("{error}"));
    }
}

fn holding<T: Plain>(comm: &Communicator, values: &[T]) -> Result<LocalBuffer<T>> {
    let mut buffer = comm.alloc_local(values.len())?;
    buffer.write(values).map(|()| buffer)
}

fn weighted<'a>(ids: &'a LocalBuffer<i32>, weights: &'a LocalBuffer<f32>) -> Routes<'a> {
    Routes::new(ids).weights(weights)
}

fn dispatch<'a>(moe: &'a Moe, is_split: bool, tokens: Tokens<'a>, routes: Routes<'a>, to: Received<'a>) -> Result<()> {
    match is_split {
        true => moe.send_tokens(tokens, routes).and_then(|()| moe.receive_tokens(to)),
        false => moe.dispatch(tokens, routes, to),
    }
}

/// The experts return each row as it came, so `terms` says how many times a token's sum has it.
fn round_trips(comm: &Communicator, hidden: usize, layout: Layout, terms: [u8; 5]) -> Result<()> {
    let moe = Moe::new(comm, &MoeOptions::new(Shape { hidden, ..SHAPE }, layout).element(ElementType::F32).blocks(2))?;
    let (count, experts) = ([5, 1, 3][comm.rank() as usize], moe.local_experts().len());
    let values = Vec::from_iter((0..count * hidden).map(|index| (index + comm.rank() as usize) as f32));
    let (tokens, ids) = (holding(comm, &values)?, holding(comm, &IDS[..count * SHAPE.top_k])?);
    let (weights, mut output) = (holding(comm, &vec![1.0; ids.len()])?, comm.alloc_local::<f32>(values.len())?);
    let (mut counts, mut offsets) = (comm.alloc_local(experts)?, comm.alloc_local(experts + 1)?);

    // Windows have one length on all ranks.
    let most = RANKS * SHAPE.max_tokens * SHAPE.top_k;
    let room = if layout == Layout::ByRank { moe.max_rows() } else { most };
    let (mut rows, mut bytes) = (comm.alloc::<f32>(room * hidden)?, comm.alloc::<F8E4M3>(room * hidden)?);
    let (mut labels, mut row_weights, mut scales) = (comm.alloc(most)?, comm.alloc(most)?, comm.alloc(2 * room)?);
    macro_rules! received {
        ($rows:expr) => {
            match layout {
                Layout::ByRank => Received::by_rank($rows, &mut labels),
                Layout::ByExpert => Received::by_expert($rows, &mut counts, &mut offsets, &mut labels),
            }
            .weights(&mut row_weights)
        };
    }

    for is_split in [false, true] {
        dispatch(
            &moe,
            is_split,
            Tokens::quantise(&tokens),
            weighted(&ids, &weights),
            received!(&mut bytes).scales(&mut scales),
        )?;
        dispatch(&moe, is_split, Tokens::new(&tokens), weighted(&ids, &weights), received!(&mut rows))?;
        let (results, routes) = match layout {
            Layout::ByRank => (Results::by_rank(&rows, &labels), Routes::new(&ids)),
            Layout::ByExpert => (Results::by_expert(&rows, &offsets, &labels), weighted(&ids, &weights)),
        };
        match is_split {
            true => moe.send_results(results).and_then(|()| moe.receive_results(routes, &mut output))?,
            false => moe.combine(results, routes, &mut output)?,
        }
        let sums = values.iter().enumerate().map(|(index, value)| value * f32::from(terms[index / hidden]));
        assert_eq!(output.read()?, Vec::from_iter(sums));
        output.write(&vec![f32::NAN; values.len()])?;
    }
    comm.host_barrier()
}

/// Rank 0 has experts 0 and 1, so the third token has one row there.
#[test]
fn rows_by_rank_run_clean() {
    on_every_seed(|comm| {
        HIDDEN.into_iter().try_for_each(|hidden| round_trips(comm, hidden, Layout::ByRank, [2, 1, 1, 0, 2]))
    });
}

#[test]
fn rows_by_expert_run_clean() {
    on_every_seed(|comm| {
        HIDDEN.into_iter().try_for_each(|hidden| round_trips(comm, hidden, Layout::ByExpert, [2, 1, 2, 0, 2]))
    });
}

/// Each rank sends rank `i` a part of `i` rows. The third call has the first one's bank again.
#[test]
fn an_all_to_all_runs_clean() {
    const WIDTH: usize = 301;
    on_every_seed(|comm| {
        let (on, rank) = (AllToAll::new(comm, &AllToAllOptions::new(2 * 4 * WIDTH))?, comm.rank() as usize);
        let (send, counts) = (holding(comm, &[comm.rank(); 3 * WIDTH])?, holding(comm, &[0, 1, 2])?);
        let (mut recv, mut received) = (comm.alloc_local(RANKS * rank * WIDTH)?, comm.alloc_local(RANKS)?);
        (0..3).try_for_each(|_| on.run(&send, &counts, &mut recv, &mut received, WIDTH))?;
        assert_eq!(received.read()?, [rank as i32; RANKS]);
        assert_eq!(recv.read()?, [0, 1, 2].map(|sender| vec![sender; rank * WIDTH]).concat());
        comm.host_barrier()
    });
}
