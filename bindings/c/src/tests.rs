//! The C functions, on ranks of the CPU back end.

use std::ffi::{CStr, c_void};
use std::ptr::{null, null_mut};
use std::thread;

use symfuse_collectives::CollectiveOptions;
use symfuse_host::{Communicator, Options, Plain, Result, SymBuffer, World, on_threads};
use symfuse_kernels::{F8E4M3, bf16};

use crate::collectives::*;
use crate::comm::*;
use crate::config::Config;
use crate::group::{symfuseGroupEnd, symfuseGroupStart};
use crate::norm::*;
use crate::norm_options::{NormFormatCode, NormOptions};
use crate::status::*;

pub const RANKS: usize = 3;
pub const SUCCESS: Status = 0;
const INTERNAL_ERROR: Status = 3;
const INVALID_ARGUMENT: Status = 4;
pub const INVALID_USAGE: Status = 5;
const INT16: i32 = 256;
const BFLOAT16: i32 = 9;
const SUM: i32 = 0;
const MAX: i32 = 2;

pub fn last_error() -> String {
    // SAFETY: it lives until the next failure.
    unsafe { CStr::from_ptr(symfuseGetLastError()) }.to_string_lossy().into_owned()
}

#[track_caller]
pub fn assert_refused(status: Status, words: &str) {
    assert!(status == INVALID_ARGUMENT && last_error().contains(words), "{status}: {}", last_error());
}

pub fn on_each_rank(test: impl Fn(&Communicator, Comm) -> Result<()> + Sync) {
    let options = CollectiveOptions::new().block_threads(64).staging_bytes(1 << 13);
    let ran = on_threads(World::cpu(RANKS, &Options::new()).unwrap().into_ranks(), |comm| {
        let handle = Box::into_raw(Box::new(Rank::new(comm, &options)?));
        // SAFETY: it is live.
        test(unsafe { &(*handle).comm }, handle)?;
        // SAFETY: it is live, and is then not used again.
        assert_eq!(unsafe { [symfuseCommGetAsyncError(handle), symfuseCommDestroy(handle)] }, [SUCCESS; 2]);
        Ok(())
    });
    ran.unwrap();
}

pub fn filled<T: Plain>(comm: &Communicator, values: &[T]) -> Result<(SymBuffer<T>, *mut c_void)> {
    let mut buffer = comm.alloc(values.len())?;
    buffer.write(values)?;
    let address = buffer.sym_ptr().local().cast();
    Ok((buffer, address))
}

#[test]
fn the_collectives_give_nccls_results_in_windows_and_outside() {
    const COUNT: usize = 1501;
    const ROOT: usize = 1;
    let value = |rank: usize, index: usize| (index * 7 % 1009) as i16 * [1, -2, 3][rank];
    let sum = |index| (0..RANKS).map(|rank| value(rank, index)).sum();
    on_each_rank(|comm, handle| {
        let (own, stream, root) = (comm.rank() as usize, null_mut(), ROOT as i32);
        let (_input, send) = filled(comm, &Vec::from_iter((0..RANKS * COUNT).map(|index| value(own, index))))?;
        let (mut output, recv) = filled(comm, &[-1i16; RANKS * COUNT])?;
        let windows = [send, recv];
        let mut check = |status, chunks: usize, right: &dyn Fn(usize) -> i16| {
            assert_eq!(status, SUCCESS, "{}", last_error());
            let expected = (0..RANKS * COUNT).map(|index| if index < chunks * COUNT { right(index) } else { -1 });
            comm.host_barrier()?;
            assert_eq!(output.read()?, Vec::from_iter(expected));
            output.write(&[-1; RANKS * COUNT])?;
            comm.host_barrier()
        };
        let gathered = |index| value(index / COUNT, index % COUNT);
        let at_root = |chunks| if own == ROOT { chunks } else { 0 };
        let only_root = |buffer| if own == ROOT { buffer } else { null_mut() };
        // SAFETY: the buffers have a chunk for each rank, and outlive the calls.
        unsafe {
            for windows in [&[][..], &windows] {
                for &start in windows {
                    assert_eq!(symfuseCommAddWindow(handle, start, 2 * RANKS * COUNT, start), SUCCESS);
                }
                check(symfuseAllReduce(send, recv, COUNT, INT16, SUM, handle, stream), 1, &sum)?;
                let status = symfuseBroadcast(only_root(send), recv, COUNT, INT16, root, handle, stream);
                check(status, 1, &|index| value(ROOT, index))?;
                let status = symfuseReduce(send, only_root(recv), COUNT, INT16, MAX, root, handle, stream);
                check(status, at_root(1), &|index| value(2, index))?;
                check(symfuseAllGather(send, recv, COUNT, INT16, handle, stream), RANKS, &gathered)?;
                let status = symfuseReduceScatter(send, recv, COUNT, INT16, SUM, handle, stream);
                check(status, 1, &|index| sum(own * COUNT + index))?;
                let status = symfuseAlltoAll(send, recv, COUNT, INT16, handle, stream);
                check(status, RANKS, &|index| value(index / COUNT, own * COUNT + index % COUNT))?;
                let status = symfuseGather(send, only_root(recv), COUNT, INT16, root, handle, stream);
                check(status, at_root(RANKS), &gathered)?;
                let status = symfuseScatter(only_root(send), recv, COUNT, INT16, root, handle, stream);
                check(status, 1, &|index| value(ROOT, own * COUNT + index))?;
                check(symfuseAllReduce(null(), null_mut(), 0, INT16, SUM, handle, stream), 0, &sum)?;
            }
            assert_eq!(symfuseCommRemoveWindow(handle, send), SUCCESS);
            assert_refused(symfuseCommRemoveWindow(handle, send), "was not added");
        }
        Ok(())
    });
}

#[test]
fn the_norm_is_right_and_refuses_overlaps() {
    on_each_rank(|comm, handle| {
        let [input, residual, weight, output] =
            [1.0, 5.0, 0.5, 0.0].map(|value| filled(comm, &[bf16::from_f32(value); 2 * 40]));
        let (input, residual, weight, output) = (input?, residual?, weight?, output?);
        // SAFETY: the buffers have two tokens, and outlive the calls.
        let norm = |output, data_type| unsafe {
            symfuseAllReduceRmsNorm(input.1, residual.1, weight.1, output, 2, 40, 0.0, data_type, handle, null_mut())
        };
        for written_twice in [input.1, residual.1.wrapping_byte_add(158), weight.1] {
            assert_refused(norm(written_twice, BFLOAT16), "overlap");
        }
        assert_refused(norm(output.1, INT16), "takes f16 or bf16");
        assert_eq!(norm(output.1, BFLOAT16), SUCCESS, "{}", last_error());
        assert_eq!([residual.0.read()?, output.0.read()?], [8.0, 0.5].map(|value| [bf16::from_f32(value); 2 * 40]));
        Ok(())
    });
}

const NO_OPTIONS: NormOptions = NormOptions {
    size: size_of::<NormOptions>(),
    format: 0,
    scale: 0.0,
    device_scale: null(),
    scales: null_mut(),
    weight_bias: 0.0,
    has_float_weight: 0,
    is_summed: 0,
    reserved: 0,
};

/// On two tokens of 136 elements.
fn norm_with(
    handle: Comm,
    [input, residual, weight, output]: [*mut c_void; 4],
    options: Option<NormOptions>,
) -> Status {
    let options = options.as_ref().map_or(null(), std::ptr::from_ref);
    // SAFETY: the tests' buffers have these tokens, and outlive the calls.
    unsafe {
        symfuseAllReduceRmsNormWith(input, residual, weight, output, 2, 136, 0.0, BFLOAT16, options, handle, null_mut())
    }
}

#[test]
fn the_norm_takes_its_options() {
    use NormFormatCode::*;

    on_each_rank(|comm, handle| {
        let rows = |value| filled(comm, &[bf16::from_f32(value); 2 * 136]);
        let (input, residual, weight) = (rows(1.0)?, rows(5.0)?, rows(0.5)?);
        let float_weight = filled(comm, &[[6f32; 128].as_slice(), &[2.5; 8]].concat())?;
        let (fp8, scales) = (filled(comm, &[F8E4M3::NAN; 2 * 136])?, filled(comm, &[0.25f32; 5])?);
        let gemma = NormOptions { weight_bias: 1.0, has_float_weight: 1, ..NO_OPTIONS };
        for (options, values, expected_scales) in [
            (NormOptions { format: NormFp8 as u32, scale: 0.5, ..gemma }, [14.0, 7.0], [0.25; 5]),
            (NormOptions { format: NormFp8 as u32, device_scale: scales.1.cast(), ..gemma }, [28.0, 14.0], [0.25; 5]),
            (
                NormOptions { format: NormFp8PerToken as u32, scales: scales.1.cast(), ..gemma },
                [448.0, 224.0],
                [1.0 / 64.0, 1.0 / 64.0, 0.25, 0.25, 0.25],
            ),
            (
                NormOptions { format: NormFp8PerGroup as u32, scales: scales.1.cast(), ..gemma },
                [448.0, 448.0],
                [1.0 / 64.0, 1.0 / 128.0, 1.0 / 64.0, 1.0 / 128.0, 0.25],
            ),
        ] {
            let status = norm_with(handle, [input.1, null_mut(), float_weight.1, fp8.1], Some(options));
            assert_eq!(status, SUCCESS, "{}", last_error());
            let found = fp8.0.read()?;
            assert_eq!([found[136].to_f32(), found[271].to_f32()], values);
            assert_eq!(scales.0.read()?, expected_scales);
        }

        // The ranks' plain buffers need not all be in place.
        let apart = rows(0.0)?;
        let output = if comm.rank() == 0 { &input } else { &apart };
        assert_eq!(norm_with(handle, [input.1, residual.1, weight.1, output.1], None), SUCCESS, "{}", last_error());
        assert_eq!([residual.0.read()?, output.0.read()?], [8.0, 0.5].map(|value| [bf16::from_f32(value); 2 * 136]));
        if comm.rank() == 0 {
            let alone = Some(NormOptions { is_summed: 1, ..NO_OPTIONS });
            assert_eq!(norm_with(handle, [input.1, residual.1, weight.1, input.1], alone), SUCCESS, "{}", last_error());
            assert_eq!(residual.0.read()?, [bf16::from_f32(8.5); 2 * 136]);
            let bad = Some(NormOptions { is_summed: 1, format: 9, ..NO_OPTIONS });
            assert_refused(norm_with(handle, [input.1, residual.1, weight.1, input.1], bad), "no format");
        }
        // Neither has put this rank out of step.
        assert_eq!(norm_with(handle, [input.1, null_mut(), weight.1, input.1], None), SUCCESS, "{}", last_error());
        comm.synchronize()
    });
}

#[test]
fn the_norm_refuses_bad_options() {
    on_each_rank(|comm, handle| {
        let [input, weight, output] = [(); 3].map(|()| filled(comm, &[bf16::ONE; 2 * 136]).unwrap());
        let fp8 = NormOptions { format: NormFormatCode::NormFp8 as u32, ..NO_OPTIONS };
        let per_group = NormOptions { format: NormFormatCode::NormFp8PerGroup as u32, ..NO_OPTIONS };
        for (options, words) in [
            (NormOptions { size: 0, ..NO_OPTIONS }, "SYMFUSE_NORM_OPTIONS_INITIALIZER"),
            (NormOptions { format: 4, ..NO_OPTIONS }, "`options->format` is 4"),
            (NormOptions { has_float_weight: 7, ..NO_OPTIONS }, "`options->hasFloatWeight` is 7"),
            (NormOptions { reserved: 1, ..NO_OPTIONS }, "`options->reserved` is 1"),
            (NormOptions { scale: 1.0, ..NO_OPTIONS }, "`options->scale` is set"),
            (NormOptions { scale: 1.0, device_scale: weight.1.cast(), ..fp8 }, "`options->scale` is set"),
            (NormOptions { device_scale: output.1.cast(), ..fp8 }, "overlap"),
            (fp8, "scale is 0"),
            (per_group, "`scales` is null"),
            (NormOptions { scales: input.1.cast(), ..per_group }, "overlap"),
        ] {
            assert_refused(norm_with(handle, [input.1, null_mut(), weight.1, output.1], Some(options)), words);
        }
        let fp8 = Some(NormOptions { scale: 1.0, ..fp8 });
        for (output, options) in [(input.1, fp8), (input.1.wrapping_byte_add(2), None)] {
            assert_refused(norm_with(handle, [input.1, null_mut(), weight.1, output], options), "overlap");
        }
        assert!([input, output].iter().all(|buffer| buffer.0.read().unwrap() == [bf16::ONE; 2 * 136]));
        Ok(())
    });
}

#[test]
fn bad_arguments_are_refused_and_nothing_is_written() {
    on_each_rank(|comm, handle| {
        let (buffer, data) = filled(comm, &[7i16; 16])?;
        let [odd, next] = [1, 2].map(|bytes| data.wrapping_byte_add(bytes));
        for (send, recv, count, data_type, op, root, handle, words) in [
            (null_mut(), data, 4, INT16, SUM, 0, handle, "symfuseReduce: `send` is null"),
            (odd, data, 4, INT16, SUM, 0, handle, "misaligned"),
            (data, data, usize::MAX, INT16, SUM, 0, handle, "beyond the address space"),
            (data, data, 4, 12, SUM, 0, handle, "`dataType` is 12"),
            (data, data, 4, INT16, 5, 0, handle, "`op` is 5"),
            (data, data, 4, INT16, SUM, -1, handle, "`root` is -1"),
            (data, data, 4, INT16, SUM, 3, handle, "`root` is 3"),
            (data, next, 4, INT16, SUM, comm.rank() as i32, handle, "overlap"),
            (data, data, 4, INT16, SUM, 0, null_mut(), "`comm` is null"),
            (data, data, 4, INT16, SUM, 0, handle.wrapping_byte_add(1), "`comm` is misaligned"),
        ] {
            // SAFETY: each call is refused before it touches anything.
            assert_refused(unsafe { symfuseReduce(send, recv, count, data_type, op, root, handle, null_mut()) }, words);
        }
        assert_eq!(buffer.read()?, [7; 16]);
        Ok(())
    });
}

#[test]
fn one_thread_drives_its_ranks_in_groups_that_run_whole_or_not_at_all() {
    let ranks = on_threads(World::cpu(RANKS, &Options::new()).unwrap().into_ranks(), |comm| {
        let mut data = comm.alloc(RANKS)?;
        data.write(&[1 + comm.rank() as i16; RANKS])?;
        Ok((Rank::new(comm, &CollectiveOptions::new())?, data))
    });
    let mut ranks = ranks.unwrap();
    let handles = Vec::from_iter(ranks.iter_mut().map(|(rank, data)| (&raw mut *rank, data.sym_ptr().local().cast())));
    let all_hold =
        |values: [i16; RANKS]| ranks.iter().zip(values).all(|((_, data), it)| data.read().unwrap() == [it; RANKS]);
    // SAFETY: the ranks and the buffers outlive the calls.
    unsafe {
        let reduce = |op| {
            Vec::from_iter(
                handles.iter().map(|&(comm, data)| symfuseAllReduce(data, data, RANKS, INT16, op, comm, null_mut())),
            )
        };
        assert_refused(symfuseGroupEnd(), "no open group");
        assert_eq!(
            (symfuseGroupStart(), reduce(SUM), reduce(9)),
            (SUCCESS, vec![SUCCESS; RANKS], vec![INVALID_ARGUMENT; RANKS])
        );
        assert_refused(symfuseGroupEnd(), "`op` is 9");
        symfuseGroupStart();
        reduce(SUM);
        handles.iter().for_each(|&(comm, data)| assert_eq!(norm_with(comm, [data; 4], None), INVALID_USAGE));
        assert!(symfuseGroupEnd() == INVALID_USAGE && last_error().contains("a norm cannot be part of a group"));

        assert_eq!([symfuseGroupStart(), symfuseCommLoad(handles[0].0, INT16, MAX), symfuseGroupStart()], [SUCCESS; 3]);
        assert_eq!([reduce(MAX), reduce(SUM), vec![symfuseGroupEnd()]].concat(), [SUCCESS; 2 * RANKS + 1]);
        assert!(all_hold([1, 2, 3]));
        assert_eq!(symfuseGroupEnd(), SUCCESS, "{}", last_error());
    }
    assert!(all_hold([9; RANKS]));
}

#[test]
fn a_mismatch_and_an_abort_are_statuses() {
    let ran = on_threads(World::cpu(2, &Options::new()).unwrap().into_ranks(), |comm| {
        let (count, (buffer, data)) = (1 + comm.rank() as usize, filled(&comm, &[0i16; 2])?);
        let mut rank = Rank::new(comm, &CollectiveOptions::new())?;
        // SAFETY: the rank and the buffer outlive the calls.
        unsafe {
            symfuseAllReduce(data, data, count, INT16, SUM, &raw mut rank, null_mut());
            buffer.read().unwrap_err();
            assert_eq!(
                [symfuseCommAbort(&raw mut rank), symfuseCommGetAsyncError(&raw mut rank)],
                [SUCCESS, INVALID_USAGE]
            );
        }
        assert!(last_error().contains("all_reduce(1 i16") && last_error().contains("all_reduce(2 i16"));
        Ok(())
    });
    ran.unwrap();

    let world = World::cpu(1, &Options::new()).unwrap();
    let mut rank = Rank::new(world.into_ranks().remove(0), &CollectiveOptions::new()).unwrap();
    // SAFETY: the rank outlives the calls.
    let statuses = unsafe { [symfuseCommAbort(&raw mut rank), symfuseCommGetAsyncError(&raw mut rank)] };
    assert!(statuses == [SUCCESS, INVALID_USAGE] && last_error().contains("was aborted"));
}

#[test]
fn a_bad_set_up_is_refused() {
    let (mut comm, mut pretended, config) = (null_mut(), 0u64, Config { size: 12, ..Config::default() });
    let nccl = (&raw mut pretended).cast();
    // SAFETY: each call is refused before it uses NCCL.
    unsafe {
        assert_refused(symfuseCommCreate(null_mut(), nccl, null()), "`comm` is null");
        assert_refused(symfuseCommCreate(&raw mut comm, null_mut(), null()), "`nccl` is null");
        assert_refused(symfuseCommCreate(&raw mut comm, nccl, &raw const config), "SYMFUSE_CONFIG_INITIALIZER");
        assert_refused(symfuseCommCreateAll(&raw mut comm, &raw const nccl, 0, null()), "`ranks` is 0");
        assert_eq!((symfuseCommDestroy(null_mut()), comm), (SUCCESS, null_mut()));
    }
}

#[test]
fn a_config_names_a_tuning_file_if_it_is_long_enough_to() {
    let config = Config { tuning_file: c"no such file".as_ptr(), ..Config::default() };
    let is_read = |size| {
        // SAFETY: the config has at least that size, and its string is static.
        let (_, options) = unsafe { Config::read(&Config { size, ..config }).unwrap().options() };
        let rank = Rank::new(World::cpu(1, &Options::new()).unwrap().into_ranks().remove(0), &options);
        rank.is_err_and(|error| error.to_string().contains("`no such file` cannot be read"))
    };
    assert_eq!([32, 40, size_of::<Config>()].map(is_read), [false, false, true]);
}

#[test]
fn a_panic_becomes_a_status_of_its_own_thread() {
    assert_eq!(report("symfuseTest", || panic!("on {}", "purpose")), INTERNAL_ERROR);
    assert!(last_error().starts_with("symfuseTest: ") && last_error().ends_with("on purpose"));
    assert_eq!(thread::spawn(last_error).join().unwrap(), "");
}

#[test]
fn each_status_has_its_own_words() {
    // SAFETY: the texts are static.
    let mut texts = [0, 1, 2, 3, 4, 5, 6, 8, -1].map(|code| unsafe { CStr::from_ptr(symfuseGetErrorString(code)) });
    texts.sort();
    assert!(texts.windows(2).all(|pair| pair[0] != pair[1]), "{texts:?}");
}

#[test]
fn the_version_code_is_the_packages() {
    let code = symfuseGetVersion();
    assert_eq!(format!("{}.{}.{}", code / 10000, code / 100 % 100, code % 100), env!("CARGO_PKG_VERSION"));
}
