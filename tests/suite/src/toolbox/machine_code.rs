//! Each order and scope is in the machine code, and a scalar conversion is the hardware's.

use std::path::Path;
use std::process::Command;

use symfuse::kernels::{Order, Scope};
use symfuse_ptx::Target;
use symfuse_test_kernels::toolbox::atomics::{ORDERS, SCOPES};

use crate::common::harness::{Outcome, Suite, TOOLBOX_PTX};
use crate::device::machine_code::{assemble, entry, opcode, tool};

pub fn register(suite: &mut Suite) {
    for arch in TOOLBOX_PTX.archs() {
        suite.add_once(&format!("code::{arch}::atomics_have_their_order_and_scope"), || orders_and_scopes(arch));
    }
    suite.add_once("code::the_failure_check_overlaps_the_fence", the_failure_check_overlaps_the_fence);
    suite.add_once("code::scalars_convert_in_hardware", scalars_convert_in_hardware);
    suite.add_once("code::only_a_kernel_that_prints_needs_the_stack", only_a_kernel_that_prints_needs_the_stack);
}

/// A release is a `MEMBAR` before the access. An acquire beyond the block empties the L1 cache after it.
fn expected(operation: &str, order: Order, scope: Scope) -> Vec<String> {
    let [of_fence, of_access] = [["CTA", "SM"], ["GPU", "GPU"], ["SYS", "SYS"]][scope as usize];
    let (is_sequential, is_fence) = (order == Order::SeqCst, operation == "fence" && order != Order::Relaxed);
    let releases = matches!(order, Order::Release | Order::AcqRel) && operation != "load";
    let acquires =
        matches!(order, Order::Acquire | Order::AcqRel | Order::SeqCst) && matches!(operation, "load" | "add");
    let invalidation = |is_there: bool| (is_there && scope != Scope::Block).then(|| "CCTL.IVALL".to_owned());
    let steps = [
        (is_sequential || is_fence || releases)
            .then(|| format!("MEMBAR.{}.{of_fence}", if is_sequential { "SC" } else { "ALL" })),
        invalidation(is_sequential || is_fence),
        (operation != "fence").then(|| format!("STRONG.{of_access}")),
        invalidation(acquires),
    ];
    steps.into_iter().flatten().collect()
}

fn orders_and_scopes(arch: &str) -> Outcome {
    let listing = assemble(TOOLBOX_PTX, arch, |cubin| tool(Command::new("cuobjdump").arg("-sass").arg(cubin)))?;
    let mut kernels = 0;
    for (name, code) in listing.split("Function : ordered_").skip(1).filter_map(|kernel| kernel.split_once('\n')) {
        let code = code.split("Function : ").next().unwrap();
        let [operation, order, scope] = Vec::from_iter(name.trim().split('_'))[..] else { panic!("{name}") };
        let step = |opcode: String| match opcode.find("STRONG") {
            Some(at) => Some(opcode[at..].to_owned()),
            None => (opcode.starts_with("MEMBAR") || opcode.starts_with("CCTL")).then_some(opcode),
        };
        let found = Vec::from_iter(code.lines().filter_map(opcode).filter_map(step));
        assert_eq!(
            found,
            expected(operation, ORDERS[order.parse::<usize>()?], SCOPES[scope.parse::<usize>()?]),
            "{name}"
        );
        kernels += 1;
    }
    assert_eq!(kernels, 4 * ORDERS.len() * SCOPES.len());
    Ok(())
}

fn the_failure_check_overlaps_the_fence() -> Outcome {
    let list = |cubin: &Path| tool(Command::new("cuobjdump").args(["-sass", "-fun", "meet"]).arg(cubin));
    let listing = assemble(TOOLBOX_PTX, "sm_90", list)?;
    let (before, _) = listing.split_once("MEMBAR.ALL.SYS").unwrap();
    let (register, between) = before.rsplit_once("LDG.E.STRONG.SYS ").unwrap().1.split_once(',').unwrap();
    let mut later = between.lines().skip(1).flat_map(|line| line.split([' ', ',', '.']));
    assert!(!later.any(|word| word == register), "{register} is waited for before the fence: {between}");
    Ok(())
}

fn scalars_convert_in_hardware() -> Outcome {
    for element in ["f16", "bf16"] {
        let text = entry(TOOLBOX_PTX, &format!("scale_one_{element}"));
        let body = text.split("\n}").next().unwrap();
        let statements =
            body.lines().filter(|line| line.ends_with([';', '}']) && !line.trim().starts_with('.')).count();
        assert!(body.contains(&format!("cvt.rn.{element}x2.f32")) && statements <= 16, "{body}");
    }
    Ok(())
}

fn only_a_kernel_that_prints_needs_the_stack() -> Outcome {
    let target =
        Target { compute_capability: (9, 0), knows_families: true, may_start_next_early: true, max_threads: None };
    for (name, prints) in [("greet", true), ("meet", false), ("look_up", false)] {
        assert_eq!(TOOLBOX_PTX.extract(name, target).unwrap().prints, prints, "{name}");
    }
    Ok(())
}
