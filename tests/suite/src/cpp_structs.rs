//! `symfuse_kernels.h` against the Rust definitions, by having nvcc check what Rust says.

use std::fmt::Write;
use std::fs;
use std::mem::offset_of;
use std::process::Command;

use symfuse::kernels::abi::{self, DevComm, FaultRecord, FaultSink, Window};
use symfuse::kernels::entries::{self, Parts, Pull, Push};
use symfuse::kernels::{FaultKind, SymPtr};
use symfuse_fused::rms_norm::{self, Norm};
use symfuse_fused::scaled_sum::ScaledSum;

use crate::harness::{Outcome, Suite};
use crate::machine_code::tool;

pub fn register(suite: &mut Suite) {
    suite.add_once("code::the_kernels_header_has_rusts_layouts", the_kernels_header_has_rusts_layouts);
}

fn camel_case(name: &str) -> String {
    let mut words = name.split('_');
    let first = words.next().unwrap().to_owned();
    words.fold(first, |name, word| name + &word[..1].to_uppercase() + &word[1..])
}

/// C++ expressions and their values. The pattern fails to compile if a field is left out. Those after a
/// semicolon are reserved in C++.
macro_rules! layouts {
    ($($name:ident { $($field:ident)* $(; $($hidden:ident)*)? })*) => {{
        let mut facts = Vec::new();
        $(let cpp = concat!("symfuse", stringify!($name));
        let zeroed @ $name { $($field: _,)* $($($hidden: _),*)? } = bytemuck::Zeroable::zeroed();
        facts.push((format!("sizeof({cpp})"), size_of::<$name>()));
        facts.push((format!("alignof({cpp})"), align_of::<$name>()));
        $(let (field, is_float) = (camel_case(stringify!($field)), std::any::type_name_of_val(&zeroed.$field) == "f32");
        facts.push((format!("offsetof({cpp}, {field})"), offset_of!($name, $field)));
        facts.push((format!("sizeof({cpp}::{field})"), size_of_val(&zeroed.$field)));
        facts.push((format!("std::is_same_v<decltype({cpp}::{field}), float>"), is_float.into()));)*)*
        facts
    }};
}

fn the_kernels_header_has_rusts_layouts() -> Outcome {
    let layouts = layouts! {
        Window { flat_base bytes stride_4g multicast_offset_4k lsa_rank lsa_size }
        FaultRecord { kind block details; signatures }
        FaultSink { failed record; flags }
        DevComm {
            resources barrier_offset multicast_base fault_sink timeout_ns mailbox_base rank size barriers
            mailbox_threads small_grid board_slots; desk_base signature
        }
        Pull { from to count flags reserved }
        Push { from to count from_step to_step unwanted sender shots }
        Parts { from from_step to to_step count total parts flags }
        ScaledSum { from to count scale reserved }
        Norm {
            input sums residual weight output scales tokens hidden epsilon inverse_hidden inverse_scale format
            per_block row_warps per_warp share shots reserved
        }
    };
    let constants = [
        ("sizeof(symfuseSymPtr)", size_of::<SymPtr<u8>>() as u32),
        ("symfuseFaultTimeout", FaultKind::Timeout as u32),
        ("symfuseFaultMultimemTimeout", FaultKind::MultimemTimeout as u32),
        ("symfuseToAll", entries::TO_ALL),
        ("symfuseShared", entries::SHARED),
        ("symfuseFenced", entries::FENCED),
        ("symfuseEveryRank", entries::EVERY_RANK),
        ("symfuseUnquantised", rms_norm::UNQUANTISED),
        ("symfuseStaticScale", rms_norm::STATIC_SCALE),
        ("symfuseScalePerToken", rms_norm::SCALE_PER_TOKEN),
        ("symfuseSegment", rms_norm::SEGMENT),
        ("symfuseRowSharedBytes", rms_norm::ROW_SHARED_BYTES),
        ("symfuseMailboxBytes(5, 3, 96, 7)", 5 * abi::mailbox_bytes(96, 3) + abi::board_bytes(7)),
    ];
    let mut source = format!("#include <type_traits>\n{}", include_str!("../../../include/symfuse_kernels.h"));
    for (expression, value) in layouts.into_iter().chain(constants.map(|(name, value)| (name.into(), value as usize))) {
        writeln!(source, "static_assert(({expression}) == {value}u, \"{expression} is {value} in Rust\");")?;
    }
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join("layouts.cpp"), source)?;
    tool(Command::new("nvcc").args(["-std=c++17", "-c", "layouts.cpp"]).current_dir(&folder)).map(drop)
}
