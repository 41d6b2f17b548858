//! What this crate believes of NCCL's structs and constants, checked by nvcc against each version's headers.

use std::fmt::Write;
use std::mem::offset_of;
use std::path::Path;
use std::process::Command;
use std::{env, fs, slice};

use symfuse_kernels::abi::NcclWindow;
use symfuse_kernels::{ElementType, Team};

use super::layout::{self, Buffer, FIRST_WITH_HEADER, FIRST_WITH_WINDOW_FLAGS, MAGIC, RawDevComm};
use super::sys;
use crate::Version;

type Facts = Vec<(String, u64)>;

fn offsets<const N: usize>(owner: &str, fields: [(&str, usize); N]) -> Facts {
    fields.map(|(field, offset)| (format!("offsetof({owner}, {field})"), offset as u64)).into()
}

fn words<const BYTES: usize>(buffer: &mut Buffer<BYTES>) -> &mut [u32] {
    // SAFETY: the buffer has that many bytes, and is aligned.
    unsafe { slice::from_raw_parts_mut(buffer.as_mut_ptr().cast(), BYTES / 4) }
}

/// Each word holds its own offset, so what is decoded tells where it was read.
fn dev_comm(version: Version) -> Facts {
    let mut raw = RawDevComm::zeroed();
    words(&mut raw).iter_mut().zip((0..).step_by(4)).for_each(|(word, offset)| *word = offset);
    let mut facts = vec![("sizeof(ncclDevComm) <= 1024".to_owned(), 1)];
    if version >= Version::new(2, 30, 0) {
        words(&mut raw)[..2].copy_from_slice(&[MAGIC, version.code()]);
        facts.extend(offsets("ncclDevComm", [("magic", 0), ("version", 4)]));
    }
    let read = raw.decode().unwrap();
    let fields = [
        ("rank", read.rank),
        ("nRanks", read.size),
        ("lsaRank", read.lsa_rank),
        ("lsaSize", read.lsa_size),
        ("resourceWindow", read.resource_window as u32),
        ("resourceWindow_inlined.lsaFlatBase", read.resource_flat_base as u32),
        ("lsaMultimem.mcBasePtr", read.multicast_base as u32),
        ("lsaBarrier.bufHandle", (read.barrier_offset / 128) as u32),
        ("lsaBarrier.nBarriers", read.barriers),
    ];
    [facts, offsets("ncclDevComm", fields.map(|(field, offset)| (field, offset as usize)))].concat()
}

fn requirements(version: Version) -> Facts {
    const NAME: &str = "ncclDevCommRequirements";
    let mut buffer = layout::requirements(version, version, 0x5a5a, true);
    let at = |value: u32, words: &[u32]| 4 * words.iter().position(|&word| word == value).unwrap();
    let written = words(&mut buffer);
    let fields = [("lsaMultimem", 1), ("lsaBarrierCount", 0x5a5a), ("ginContextCount", 4)];
    let mut facts = offsets(NAME, fields.map(|(field, value)| (field, at(value, written))));
    facts.push((format!("sizeof({NAME}) <= 256"), 1));
    if version >= FIRST_WITH_HEADER {
        facts.extend(offsets(
            NAME,
            [("size", 0), ("magic", at(MAGIC, written)), ("version", at(version.code(), written))],
        ));
        facts.extend([(format!("sizeof({NAME}) >= {}", written[0]), 1), ("NCCL_API_MAGIC".to_owned(), MAGIC.into())]);
    }
    facts
}

fn properties() -> Facts {
    let answers = |byte: usize| {
        let mut buffer = Buffer::zeroed();
        bytemuck::cast_slice_mut::<_, u8>(words(&mut buffer))[byte] = 1;
        layout::support(&buffer)
    };
    let at = |wanted| (0..256).find(|&byte| answers(byte) == wanted).unwrap();
    let fields = [("deviceApiSupport", at((true, false))), ("multimemSupport", at((false, true)))];
    [offsets("ncclCommProperties", fields), vec![("sizeof(ncclCommProperties) <= 256".to_owned(), 1)]].concat()
}

fn unchanging() -> Facts {
    let window = [
        ("lsaFlatBase", offset_of!(NcclWindow, flat_base)),
        ("lsaRank", offset_of!(NcclWindow, lsa_rank)),
        ("worldRank", offset_of!(NcclWindow, world_rank)),
        ("stride4G", offset_of!(NcclWindow, stride_4g)),
        ("mcOffset4K", offset_of!(NcclWindow, multicast_offset_4k)),
    ];
    let team: [u32; 3] = bytemuck::must_cast(Team::new(0, 1, 2));
    let team = [("nRanks", 0), ("rank", 1), ("stride", 2)]
        .map(|(field, value)| (field, 4 * team.iter().position(|&word| word == value).unwrap()));
    let types = "i8=Int8 u8=Uint8 i32=Int32 u32=Uint32 i64=Int64 u64=Uint64 f16=Float16 f32=Float32 f64=Float64 \
                 bf16=Bfloat16 e4m3=Float8e4m3 e5m2=Float8e5m2";
    let types = types.split(' ').filter_map(|pair| pair.split_once('='));
    let code =
        |name| ElementType::ALL.into_iter().find(|element| element.name() == name).and_then(super::codes::data_type);
    let types = types.map(|(ours, theirs)| (format!("nccl{theirs}"), code(ours).unwrap() as u64));
    let constants = [
        ("sizeof(ncclTeam)", size_of::<Team>() as u64),
        ("sizeof(ncclUniqueId)", size_of::<sys::UniqueId>() as u64),
        ("ncclInProgress", sys::IN_PROGRESS.into()),
        ("NCCL_WIN_COLL_SYMMETRIC", sys::WINDOW_COLL_SYMMETRIC as u64),
    ];
    let constants = constants.map(|(name, value)| (name.to_owned(), value));
    [offsets("ncclWindow_vidmem", window), offsets("ncclTeam", team), types.collect(), constants.into()].concat()
}

fn check(version: Version, include: &Path) {
    let mut facts = [dev_comm(version), requirements(version), unchanging()].concat();
    facts.push(("NCCL_VERSION_CODE".to_owned(), version.code().into()));
    if version >= FIRST_WITH_HEADER {
        facts.extend(properties());
    }
    if version >= FIRST_WITH_WINDOW_FLAGS {
        facts.extend(offsets("ncclWindow_vidmem", [("winFlags", layout::WINDOW_FLAGS_OFFSET as usize)]));
        facts.push(("NCCL_WIN_GIN_ONLY".to_owned(), layout::WINDOW_GIN_ONLY.into()));
    }
    // Our own headers must compile with these too.
    let mut source = "#include <symfuse_device.cuh>\n#include <symfuse_kernels.h>\n#include <symfuse.h>\n\
                      template CUresult symfuseDevCommInit(symfuseDevComm*, const ncclDevComm&, symfuseFaults, uint64_t);\n"
        .to_owned();
    for (expression, value) in facts {
        writeln!(source, "static_assert(({expression}) == {value}u, \"symfuse has {value} for {expression}\");")
            .unwrap();
    }
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("facts.cu"), source).unwrap();
    let mut nvcc = Command::new("nvcc");
    nvcc.args(["-std=c++17", "-arch=sm_90", "--extended-lambda", "-ptx", "facts.cu", "-I"]).arg(include);
    nvcc.args(
        ["include", "linkable/include"].map(|ours| format!("-I{}/../bindings/c/{ours}", env!("CARGO_MANIFEST_DIR"))),
    );
    let output = nvcc.current_dir(&folder).output().unwrap();
    assert!(output.status.success(), "NCCL {version}: {}", String::from_utf8_lossy(&output.stderr));
}

#[test]
#[ignore = "needs `make test-layouts`"]
fn every_supported_series_has_our_layouts() {
    let mut series = Vec::new();
    for folder in fs::read_dir(env::var("NCCL_HEADERS").unwrap()).unwrap().map(Result::unwrap) {
        let numbers = Vec::from_iter(folder.file_name().to_string_lossy().split('.').map(|part| part.parse().unwrap()));
        check(Version::new(numbers[0], numbers[1], numbers[2]), &folder.path());
        series.push(u32::from(numbers[1]));
    }
    assert!((28..=layout::NEWEST_KNOWN.code() / 100 % 100).all(|minor| series.contains(&minor)), "{series:?}");
}
