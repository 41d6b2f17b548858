//! What the kernels' code must look like, beyond what is asked of all ready-made ones.

use symfuse::moe::PTX;

use crate::common::harness::{Outcome, Suite};
use crate::device::machine_code::{entry, has_no_stack};

pub fn register(suite: &mut Suite) {
    for arch in PTX.archs() {
        suite.add_once(&format!("code::moe::{arch}::no_kernel_spills"), || has_no_stack(PTX, arch));
    }
    suite.add_once("code::moe::a_fence_stands_before_each_senders_flag", a_fence_stands_before_each_senders_flag);
    suite.add_once("code::moe::no_product_is_fused_with_its_sum", no_product_is_fused_with_its_sum);
}

fn a_fence_stands_before_each_senders_flag() -> Outcome {
    let steps = ["barrier.sync", "fence.acq_rel.sys", "st.relaxed.sys.global.b64"];
    for name in ["dispatch_u16_true", "quantise_bf16", "return", "combine_bf16_4_2_true", "send_parts"] {
        let kernel = entry(PTX, &format!("symfuse_moe_{name}"));
        let step_of = |word: &str| steps.iter().find(|&&step| word.starts_with(step));
        let found = Vec::from_iter(kernel.split_whitespace().filter_map(step_of));
        assert!(found.windows(steps.len()).any(|run| run.iter().copied().eq(&steps)), "{name}: {found:?}");
        let meets_its_peers = !["return", "send_parts"].contains(&name);
        assert!(
            !meets_its_peers || kernel.contains("ld.acquire.sys.global.b64"),
            "{name} does not acquire its peers' flags"
        );
    }
    Ok(())
}

/// The assembler may fuse those that state no rounding, and the bits would then not be the CPU back end's.
fn no_product_is_fused_with_its_sum() -> Outcome {
    for arch in PTX.archs() {
        let text = PTX.text(arch).unwrap();
        assert!(text.contains("mul.rn.f32") && text.contains("add.rn.f32"));
        assert_eq!(["fma.rn.f32", "mul.f32", "add.f32"].into_iter().find(|&name| text.contains(name)), None, "{arch}");
    }
    Ok(())
}
