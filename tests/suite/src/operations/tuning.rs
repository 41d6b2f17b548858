//! Tuning files: what they choose, and which are refused.

use std::fs;
use std::path::{Path, PathBuf};

use symfuse::Algorithm::{OneShot, Pull, TwoShot};
use symfuse::BufferKind::{Plain, Symmetric};
use symfuse::Collective::{AllGather, AllReduce};
use symfuse::collectives::tuning_file::Machine;
use symfuse::{Algorithm, CollectiveOptions, Collectives, ElementType, Options, ReduceOp, Result, Sum, World};
use tempfile::{TempDir, tempdir};

use crate::common::harness::{BOTH, CPU, Outcome, Suite, Target, assert_error, tests};

const VERSION_1: &str = include_str!("../../samples/tuning-v1.json");

pub fn register(suite: &mut Suite) {
    tests!(suite, BOTH, a_file_changes_plans_and_no_bits);
    tests!(suite, CPU, options_win_over_a_file, a_file_may_be_saved_in_other_ways, a_bad_file_is_refused_at_set_up);
    tests!(suite, CPU, ranks_must_have_the_same_file, nodes_and_nccl_read_no_file);
}

fn saved(folder: &TempDir, name: &str, text: impl AsRef<[u8]>) -> PathBuf {
    fs::write(folder.path().join(name), text).unwrap();
    folder.path().join(name)
}

fn with(file: impl AsRef<Path>) -> CollectiveOptions {
    CollectiveOptions::new().tuning_file(file)
}

/// Those of the sample's rows and of the sizes around them.
fn plans(world: &World, options: CollectiveOptions) -> Result<[(Algorithm, u32, u32); 7]> {
    let [a, b, c, d, e] = [96, 97, 1536, 1537, 3073].map(|bytes| (AllReduce, Symmetric, bytes));
    let all = world.each(|comm| {
        let on = Collectives::new(comm, &options)?;
        let plans =
            [a, b, c, d, e, (AllReduce, Plain, 8), (AllGather, Symmetric, 8)].map(|(collective, kind, bytes)| {
                on.plan_for(collective, kind, bytes, ReduceOp::Sum, ElementType::F32).unwrap()
            });
        Ok(plans.map(|plan| (plan.algorithm, plan.blocks, plan.block_threads)))
    })?;
    assert!(all.iter().all(|plans| *plans == all[0]));
    Ok(all[0])
}

fn a_file_changes_plans_and_no_bits(target: Target) -> Outcome {
    let (world, folder) = (target.world(2)?, tempdir()?);
    let Machine { gpu, ranks_per_gpu, .. } = &world.each(|comm| Machine::of(comm, comm.begin_set_up("machine")?))?[0];
    let here = format!("\"{gpu}\", \"ranks\": 2, \"ranks_per_gpu\": {ranks_per_gpu}");
    let file = saved(&folder, "a.json", VERSION_1.replace(r#""CPU back end", "ranks": 2, "ranks_per_gpu": 1"#, &here));
    let (built_in, two_shots) = (plans(&world, with(""))?, plans(&world, with("").algorithm(TwoShot))?);
    let (pull, gather) = ((Pull, 2, 64), (built_in[6].0, 1, 96));
    let expected = [built_in[0], pull, pull, two_shots[3], built_in[4], (TwoShot, 1, 32), gather];
    assert_eq!(plans(&world, with(&file))?, expected);
    world.each(|comm| {
        let (mut send, mut recv) = (comm.alloc::<f32>(700)?, comm.alloc::<f32>(700)?);
        send.write(&Vec::from_iter((0..700).map(|index| 1.0 / (index + 3 + comm.rank()) as f32)))?;
        let (tuned, loaded) = (Collectives::new(comm, &with(&file))?, || comm.remote_traffic().map(|it| it.loaded));
        let before = loaded();
        for len in [20, 380, 700] {
            tuned.all_reduce(send.slice(..len)?, recv.slice_mut(..len)?, Sum)?;
            let sums = (0..len).map(|index| 1.0 / (index + 3) as f32 + 1.0 / (index + 4) as f32);
            assert_eq!(recv.slice(..len)?.read()?, Vec::from_iter(sums));
        }
        // Only a pull loads from its peer, and rank 0 has a share of the smallest.
        assert!(target != Target::Cpu || comm.rank() > 0 || loaded() > before);
        comm.host_barrier()
    })?;
    Ok(())
}

fn options_win_over_a_file(target: Target) -> Outcome {
    let (world, folder) = (target.world(2)?, tempdir()?);
    let file = with(saved(&folder, "a.json", VERSION_1));
    assert_eq!(plans(&world, file.blocks(1))?[1], (Pull, 1, 64));
    assert_eq!(plans(&world, file.max_blocks(1))?.map(|plan| plan.1), [1; 7]);
    assert_eq!(plans(&world, file.block_threads(32))?[1], (Pull, 2, 32));
    assert_eq!(plans(&world, file.algorithm(Pull))?[1], (Pull, 2, 64));
    assert_eq!(plans(&world, file.algorithm(OneShot))?, plans(&world, with("").algorithm(OneShot))?);
    Ok(())
}

fn a_file_may_be_saved_in_other_ways(target: Target) -> Outcome {
    let (world, folder) = (target.world(2)?, tempdir()?);
    let mut lines = Vec::from_iter(VERSION_1.lines());
    lines.swap(5, 7);
    let edited = format!("\u{feff}{}", lines.join("\r\n")).replace("two-shot", "TwoShot").replace("1536", "1.536e3");
    let [edited, clean] = [("a.json", &*edited), ("b.json", VERSION_1)].map(|(name, text)| saved(&folder, name, text));
    assert_eq!(plans(&world, with(&edited))?, plans(&world, with(&clean))?);
    world.each(|comm| Collectives::new(comm, &with([&edited, &clean][comm.rank() as usize])))?;
    Ok(())
}

fn a_bad_file_is_refused_at_set_up(target: Target) -> Outcome {
    let (world, folder) = (target.world(2)?, tempdir()?);
    for (old, new, words) in [
        ("\n]}", "", "is damaged: Unterminated array on line 1"),
        ("\"version\": 1", "\"version\": 2, \"news\": 0", "has version 2, and this symfuse reads version 1"),
        ("\"version\": 1, ", "", "`version` is missing"),
        ("CPU back end", "NVIDIA A100", "no table for 2 ranks on CPU back end, and has these: 8 ranks on NVIDIA H100"),
        ("\"ranks\": 2", "\"ranks\": 4", "4 ranks on CPU back end, 3 ranks"),
        ("2, \"ranks_per_gpu\": 1", "2, \"ranks_per_gpu\": 2", "2 ranks on CPU back end (2 to a GPU)"),
        ("\"ranks\": 3", "\"ranks\": 2", "two tables for 2 ranks"),
        ("3072", "96", "two rows for all-reduce on symmetric buffers up to 96"),
        ("two-shot", "nccl", "on line 8, `algorithm` is \"nccl\" and must be one of one-shot"),
        ("two-shot", "multimem", "`algorithm` is \"multimem\""),
        ("\"blocks\": 2", "\"blocks\": 3", "more than the 2 blocks that these ranks can run"),
        ("\"blocks\": 2", "\"blocks\": 0", "`blocks` is 0"),
        ("\"blocks\": 2", "\"blocks\": 1.5", "`blocks` is 1.5"),
        ("\"blocks\": 2", "\"blocks\": 2, \"blocks\": 1", "`blocks` is given twice"),
        ("\"blocks\": 2", "\"block\": 2", "no field `block`"),
        ("\": 64", "\": 1024", "`block_threads` is 1024 and must be a whole number from 1 to 512"),
    ] {
        let file = saved(&folder, "bad.json", VERSION_1.replace(old, new));
        assert_error(plans(&world, with(file)), &["bad.json", words, "`symfuse tune"]);
    }
    assert_error(plans(&world, with(folder.path().join("none.json"))), &["none.json", "cannot be read"]);
    assert_error(plans(&world, with(folder.path())), &["is not a regular file"]);
    Ok(())
}

fn ranks_must_have_the_same_file(target: Target) -> Outcome {
    let (world, folder) = (target.world(2)?, tempdir()?);
    let first = saved(&folder, "a.json", VERSION_1);
    for (second, words) in [
        (PathBuf::new(), ["rank 0 has a tuning file and rank 1 has none"; 2]),
        (saved(&folder, "b.json", VERSION_1.replace("3072", "3073")), ["differs from rank 1's", "b.json` on rank 1"]),
        (folder.path().join("none.json"), ["failed on rank 1", "none.json` cannot be read"]),
    ] {
        // Both ranks stay, so each must have been told.
        let outcomes = world.each(|comm| {
            let outcome = Collectives::new(comm, &with([&first, &second][comm.rank() as usize]));
            comm.host_barrier().map(|()| outcome)
        })?;
        outcomes.into_iter().zip(words).for_each(|(outcome, words)| assert_error(outcome, &[words]));
    }
    Ok(())
}

fn nodes_and_nccl_read_no_file(target: Target) -> Outcome {
    let missing = with("no such file");
    target.world(2)?.each(|comm| Collectives::new(comm, &missing.algorithm(Algorithm::Nccl)))?;
    let nodes = target.world_with(4, &Options::new().ranks_per_node(2))?;
    assert_eq!(plans(&nodes, missing)?, plans(&nodes, with(""))?);
    Ok(())
}
