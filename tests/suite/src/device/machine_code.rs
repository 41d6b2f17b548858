//! What the PTX and the machine code must look like. These need no GPU, only ptxas and cuobjdump.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::{fs, io};

use symfuse::Ptx;
use symfuse::collectives::{FUSED_PTX, PTX};
use symfuse::moe::PTX as MOE_PTX;

use crate::common::harness::{
    BENCHMARK_PTX, CHECKED_PTX, EMULATED_PTX, EXPERIMENTAL_PTX, FUSION_PTX, LSA_PTX, MULTIMEM_PTX, Outcome, Stop,
    Suite, TOOLBOX_PTX,
};

pub fn register(suite: &mut Suite) {
    suite.add_once("code::flags_have_system_scope", flags_have_system_scope);
    suite.add_once("code::every_order_has_system_scope", every_order_has_system_scope);
    suite.add_once("code::a_fence_stands_between_a_sync_and_its_flag", a_fence_stands_between_a_sync_and_its_flag);
    suite.add_once("code::packets_have_system_scope", packets_have_system_scope);
    suite.add_once("code::no_ready_made_kernel_can_panic", no_ready_made_kernel_can_panic);
    suite.add_once("code::a_call_keeps_its_footprint", a_call_keeps_its_footprint);
    suite.add_once("code::no_ready_made_kernel_spills", no_ready_made_kernel_spills);
    suite.add_once("code::a_tile_is_loaded_before_it_is_folded", a_tile_is_loaded_before_it_is_folded);
    suite.add_once("code::unused_hooks_cost_nothing", unused_hooks_cost_nothing);
    suite.add_once("code::checks_cost_nothing_when_off", checks_cost_nothing_when_off);
    suite.add_once("code::test_kernels_assemble", test_kernels_assemble);
    for arch in PTX.archs() {
        suite.add_once(&format!("code::{arch}::sums_are_vectorised_in_registers"), || {
            sums_are_vectorised_in_registers(arch)
        });
        suite.add_once(&format!("code::{arch}::multimem_has_its_forms"), || multimem_has_its_forms(arch));
    }
}

pub fn entry(ptx: Ptx, name: &str) -> String {
    let text = ptx.text("sm_90").unwrap();
    text.split(".visible .entry ").find(|entry| entry.starts_with(&format!("{name}("))).unwrap().to_owned()
}

pub fn tool(command: &mut Command) -> Outcome<String> {
    match command.output() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            Err(Stop::Skipped("needs `make cuda-tools`".to_owned()))
        }
        Ok(output) if !output.status.success() => {
            Err(Stop::Failed(String::from_utf8_lossy(&output.stderr).into_owned()))
        }
        output => Ok(String::from_utf8_lossy(&output?.stdout).into_owned()),
    }
}

/// Assembles one architecture's part, and hands the cubin's path to `then`.
pub fn assemble<R>(ptx: Ptx, arch: &str, then: impl FnOnce(&Path) -> Outcome<R>) -> Outcome<R> {
    let folder = tempfile::tempdir()?;
    let [source, cubin] = ["kernels.ptx", "kernels.cubin"].map(|name| folder.path().join(name));
    fs::write(&source, ptx.text(arch).unwrap())?;
    tool(
        Command::new("ptxas")
            .args(["--warning-as-error", "--split-compile=0", "-arch", arch, "-o"])
            .args([&cubin, &source]),
    )?;
    then(&cubin)
}

/// The instructions' names with their modifiers, by ready-made kernel.
type Opcodes = BTreeMap<String, Vec<String>>;

const INSTRUCTION_BYTES: usize = 16;

pub fn opcode(line: &str) -> Option<String> {
    let mut words = line.trim_start().strip_prefix("/*")?.split_once("*/")?.1.split_whitespace();
    words.find(|word| !word.starts_with('@')).map(str::to_owned)
}

fn opcodes(arch: &'static str) -> Outcome<Arc<Opcodes>> {
    static CACHE: Mutex<BTreeMap<&str, Arc<Opcodes>>> = Mutex::new(BTreeMap::new());
    if let Some(opcodes) = CACHE.lock().unwrap().get(arch) {
        return Ok(opcodes.clone());
    }
    let listing = assemble(PTX, arch, |cubin| tool(Command::new("cuobjdump").arg("-sass").arg(cubin)))?;

    let kernels = listing.split("Function : symfuse_").skip(1).filter_map(|kernel| kernel.split_once('\n'));
    let opcodes = Arc::new(
        kernels
            .map(|(name, code)| (name.trim().to_owned(), code.lines().filter_map(opcode).collect()))
            .collect::<Opcodes>(),
    );
    CACHE.lock().unwrap().insert(arch, opcodes.clone());
    Ok(opcodes)
}

fn sums_are_vectorised_in_registers(arch: &'static str) -> Outcome {
    let opcodes = opcodes(arch)?;
    for element in ["f32", "f64", "f16", "bf16", "e4m3", "e5m2", "u8", "u16", "u32", "u64"] {
        let count = |prefix: &str| {
            opcodes[&format!("pull_sum_{element}")].iter().filter(|opcode| opcode.starts_with(prefix)).count()
        };
        // These have a smaller unroll.
        let (loads, stores) = if element == "e5m2" || (arch, element) == ("sm_80", "e4m3") { (16, 4) } else { (32, 8) };
        assert!(
            count("LDG.E.128") >= loads && count("STG.E.128") >= stores,
            "{element} does not move 16 bytes at a time"
        );
        for family in ["pull", "push"] {
            let is_local = |opcode: &String| opcode.starts_with("LDL") || opcode.starts_with("STL");
            assert!(
                !opcodes[&format!("{family}_sum_{element}")].iter().any(is_local),
                "the {family} of {element} uses local memory"
            );
        }
    }
    Ok(())
}

fn multimem_has_its_forms(arch: &'static str) -> Outcome {
    let opcodes = opcodes(arch)?;
    // The disassembler's name for adding in a wider type than the elements'.
    let wide = if arch == "sm_90" { "F32ADD" } else { "HPADD" };
    // Signed integers use the unsigned kernels and instructions.
    let forms = [
        ("f32", "sm_90", "ADD.F32x4.RN".to_owned()),
        ("f64", "sm_90", "ADD.F64.RN".to_owned()),
        ("f16", "sm_90", format!("{wide}.F16x8.RN")),
        ("bf16", "sm_90", format!("{wide}.BF16x8.RN")),
        ("u32", "sm_90", "ADD.32".to_owned()),
        ("u64", "sm_90", "ADD.64".to_owned()),
        ("e4m3", "sm_100f", format!("{wide}.E4M3x16.RN")),
        ("e5m2", "sm_100f", format!("{wide}.E5M2x16.RN")),
    ];
    for (element, since, form) in forms {
        let kernel = opcodes.get(&format!("multimem_sum_{element}"));
        assert_eq!(kernel.is_some(), arch == "sm_100f" || arch == since, "{element}");
        if let Some(kernel) = kernel {
            let form = &format!("LDGMC.E.{form}.STRONG.SYS");
            let found: Vec<_> = kernel.iter().filter(|opcode| opcode.starts_with("LDGMC")).collect();
            assert!(found.iter().filter(|&&opcode| opcode == form).count() >= 8, "{element} lacks {form}: {found:?}");
            assert!(
                kernel.iter().any(|opcode| opcode == "STG.E.128.STRONG.SYS"),
                "{element} lacks the 16-byte multicast store"
            );
        }
    }
    Ok(())
}

fn test_kernels_assemble() -> Outcome {
    let builds = [LSA_PTX, MULTIMEM_PTX, EMULATED_PTX, CHECKED_PTX, EXPERIMENTAL_PTX, TOOLBOX_PTX];
    builds.into_iter().try_for_each(|ptx| ptx.archs().try_for_each(|arch| assemble(ptx, arch, |_| Ok(()))))
}

/// Spills and local memory both take some.
pub fn has_no_stack(ptx: Ptx, arch: &str) -> Outcome {
    let usage = assemble(ptx, arch, |cubin| tool(Command::new("cuobjdump").arg("-res-usage").arg(cubin)))?;
    let kernels = Vec::from_iter(usage.split("Function ").skip(1));
    assert_eq!(kernels.len(), ptx.text(arch).unwrap().matches(".visible .entry ").count());
    let spilling = Vec::from_iter(kernels.into_iter().filter(|kernel| !kernel.contains(" STACK:0 ")));
    assert!(spilling.is_empty(), "{spilling:#?}");
    Ok(())
}

/// On sm_90. The fused ones assemble for the other architectures too.
fn no_ready_made_kernel_spills() -> Outcome {
    FUSED_PTX.archs().filter(|&arch| arch != "sm_90").try_for_each(|arch| assemble(FUSED_PTX, arch, |_| Ok(())))?;
    has_no_stack(FUSED_PTX, "sm_90")?;
    let plain = opcodes("sm_90")?;
    let spilling =
        Vec::from_iter(plain.keys().filter(|&name| plain[name].iter().any(|opcode| opcode.starts_with("STL"))));
    assert!(spilling.is_empty(), "{spilling:?}");
    Ok(())
}

/// One GPU would hide a narrower scope.
fn flags_have_system_scope() -> Outcome {
    for (name, needed) in [("pull_sum_f32", "st.relaxed.sys"), ("multimem_sum_f32", "multimem.red.relaxed.sys")] {
        let kernel = entry(PTX, &format!("symfuse_{name}"));
        for instruction in [needed, "fence.acq_rel.sys", "ld.acquire.sys", ".maxntid 512"] {
            assert!(kernel.contains(instruction), "{name} lacks {instruction}");
        }
        assert!(![".gpu", ".cta.", ".cluster", "volatile"].iter().any(|scope| kernel.contains(scope)), "{name}");
    }
    Ok(())
}

fn every_order_has_system_scope() -> Outcome {
    for (ptx, arch) in [PTX, FUSED_PTX, MOE_PTX].into_iter().flat_map(|ptx| ptx.archs().map(move |arch| (ptx, arch))) {
        let text = ptx.text(arch).unwrap();
        let marks = [".relaxed", ".acquire", ".release", ".acq_rel", "atom.", "membar"];
        let ordered =
            Vec::from_iter(text.split_whitespace().filter(|word| marks.iter().any(|mark| word.contains(mark))));
        assert!(ordered.len() > 100);
        // A dispatch counts its routes in shared memory.
        let is_allowed = |word: &str| text.contains("symfuse_moe_dispatch") && word == "atom.relaxed.cta.add.u32";
        let is_narrow = |word: &&str| !word.contains(".sys") && !is_allowed(word);
        assert_eq!(ordered.into_iter().find(is_narrow), None, "{arch}");
    }
    Ok(())
}

/// The closing barrier of a pull, and the same in a user's kernel.
fn a_fence_stands_between_a_sync_and_its_flag() -> Outcome {
    let steps = ["barrier.sync", "fence.acq_rel.sys", "st.relaxed.sys.global.u32", "ld.acquire.sys.global.u32"];
    for kernel in [entry(PTX, "symfuse_pull_sum_f32"), entry(LSA_PTX, "take_turns")] {
        let found = Vec::from_iter(
            kernel.split_whitespace().filter_map(|word| steps.iter().find(|&&step| word.starts_with(step))),
        );
        assert!(found.windows(steps.len()).any(|run| run.iter().copied().eq(&steps)), "{found:?}");
    }
    Ok(())
}

/// Also, each half of a packet is one access, and the kernel waits for its input.
fn packets_have_system_scope() -> Outcome {
    let kernel = entry(PTX, "symfuse_push_sum_f32");
    for instruction in ["st.relaxed.sys.global.v2.b64", "ld.relaxed.sys.global.v2.b64", "griddepcontrol.wait"] {
        assert!(kernel.contains(instruction), "no {instruction}");
    }
    assert!(![".gpu", ".cta.", ".cluster", "volatile", ".v4."].iter().any(|other| kernel.contains(other)));
    Ok(())
}

fn no_ready_made_kernel_can_panic() -> Outcome {
    for ptx in [PTX, FUSED_PTX, MOE_PTX] {
        assert!(ptx.archs().all(|arch| !ptx.text(arch).unwrap().contains("panic")));
    }
    Ok(())
}

/// The limits for a kernel that has one call and no launch bounds, with the default unroll and with 8.
fn a_call_keeps_its_footprint() -> Outcome {
    let dump = |flag| assemble(BENCHMARK_PTX, "sm_90", |cubin| tool(Command::new("cuobjdump").arg(flag).arg(cubin)));
    let (resources, listing) = (dump("-res-usage")?, dump("-sass")?);
    for (family, most_registers) in [("sum_copy", 96), ("lean", 64)] {
        for name in ["f32", "bf16", "e4m3", "i8"].map(|element| format!("{family}_{element}")) {
            let usage = resources.split_once(&format!("Function {name}:")).unwrap().1;
            let amount = |label: &str| usage.split_once(label).unwrap().1.split(' ').next().unwrap().parse::<u32>();
            let code = listing.split("Function : ").find(|code| code.starts_with(&format!("{name}\n"))).unwrap();
            let (registers, bytes) = (amount("REG:")?, INSTRUCTION_BYTES * code.lines().filter_map(opcode).count());
            println!("{name}: {registers} registers, {:.1} KiB", bytes as f64 / 1024.0);
            assert!(!entry(BENCHMARK_PTX, &name).contains(".maxntid"), "{name} has launch bounds");
            assert!(registers <= most_registers && (1..=32 << 10).contains(&bytes), "{name} is too large");
            assert_eq!([amount("STACK:")?, amount("SHARED:")?], [0, 0], "{name} spills, or takes shared memory");
        }
    }
    Ok(())
}

/// The assembler may put a fold among the loads, which then take two trips to memory instead of one.
fn a_tile_is_loaded_before_it_is_folded() -> Outcome {
    let dump = |cubin: &Path| tool(Command::new("cuobjdump").args(["-sass", "-fun", "sum_copy_f32"]).arg(cubin));
    let opcodes: Vec<_> = assemble(BENCHMARK_PTX, "sm_90", dump)?.lines().filter_map(opcode).collect();
    let runs = opcodes.split(|opcode| opcode.starts_with("FADD") || opcode.starts_with("STG"));
    let full_runs = runs.filter(|run| run.iter().filter(|opcode| opcode.starts_with("LDG.E.128")).count() >= 16);
    // The copy has one, and eight sources have one for the first tile and one for the others.
    assert!(full_runs.count() >= 3);

    let ready_made = self::opcodes("sm_90")?;
    for name in ["ring_sum_f32", "ring_average_f32"] {
        let runs = ready_made[name].split(|opcode| opcode.starts_with("FADD") || opcode.starts_with("STG"));
        let loads = Vec::from_iter(runs.map(|run| run.iter().filter(|opcode| opcode.starts_with("LDG.E.128")).count()));
        assert!(loads.contains(&8) && !loads.contains(&1), "{name} waits for its loads one by one");
    }
    Ok(())
}

/// The two differ in a few branches, which keep the hooks from the packs past a call's end.
fn unused_hooks_cost_nothing() -> Outcome {
    let listing = assemble(FUSION_PTX, "sm_90", |cubin| tool(Command::new("cuobjdump").arg("-sass").arg(cubin)))?;
    let [plain, hooked] = ["without_hooks", "with_unused_hooks"].map(|name| {
        let code = listing.split("Function : ").find(|code| code.starts_with(&format!("{name}\n"))).unwrap();
        ["", "LDG.E.128", "STG.E.128", "FADD", "STL"]
            .map(|prefix| code.lines().filter_map(opcode).filter(|opcode| opcode.starts_with(prefix)).count())
    });
    assert!(hooked[0] * 100 <= plain[0] * 105 && hooked[1..] == plain[1..], "{hooked:?} against {plain:?}");
    Ok(())
}

fn checks_cost_nothing_when_off() -> Outcome {
    assert!(entry(CHECKED_PTX, "copy_raw").contains("symfuse_fault_sink"));
    assert!(!entry(EMULATED_PTX, "copy_raw").contains("symfuse_fault_sink"));
    Ok(())
}
