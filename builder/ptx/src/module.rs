//! Cutting one kernel out of a crate's text.

use crate::finish::SHARED_USE;
use crate::functions::{ENTRY, pieces, reaches};

/// The driver's function behind `kernel_println!`.
const PRINT: &str = "vprintf";
const FAULT_SINK: &str = "symfuse_fault_sink";
/// LLVM puts a string or another constant in global memory too, under such a name.
const CONSTANT: &str = " anon_$_";

/// A text with one kernel, for the driver to compile.
#[derive(Clone, Debug)]
pub struct Module {
    /// The PTX.
    pub text: String,
    /// Whether the kernel itself waits for those before it, and so may be started early.
    pub awaits_earlier_kernels: bool,
    /// Whether it uses its fault sink, or has any other variable in global memory.
    pub uses_variables: bool,
    /// Whether it uses the shared memory that a launch sizes.
    pub uses_shared_memory: bool,
    /// Whether it can reach a `kernel_println!`.
    pub prints: bool,
}

impl Module {
    /// `None` if `ptx` has no such entry.
    pub(crate) fn cut(ptx: &str, entry: &str, max_threads: Option<u32>, may_start_next_early: bool) -> Option<Self> {
        let (mut text, mut kernel) = (String::new(), None);
        for (name, piece) in pieces(ptx) {
            if !piece.starts_with(ENTRY) {
                text += piece;
            } else if name == Some(entry) {
                kernel = Some(piece);
                text += &with_bound(piece, max_threads);
            }
        }
        // The module's functions may be other kernels'.
        let awaits_earlier_kernels = kernel?.contains("griddepcontrol.wait");
        if !may_start_next_early {
            text = text.replace("griddepcontrol.launch_dependents;", "");
        }
        if has_span_barriers(&text) {
            text = text.replace("exit; // panicked", "trap;");
        }
        let is_variable = |line: &&str| line.starts_with('.') && line.contains(".global ") && !line.contains(CONSTANT);
        let uses_variables = text.lines().filter(is_variable).count() > 1 || reaches(&text, kernel?, FAULT_SINK);
        let uses_shared_memory = text.contains(SHARED_USE);
        let prints = text.contains(PRINT) && reaches(&text, kernel?, PRINT);
        Some(Self { text, awaits_earlier_kernels, uses_variables, uses_shared_memory, prints })
    }
}

/// Whether some of a block's warps sync. Unlike the block's own barrier, theirs would wait for ever
/// for a warp that a panic has ended, so there the panic must end the whole kernel.
fn has_span_barriers(module: &str) -> bool {
    module.contains("barrier.sync %") || module.contains("barrier.red.and.pred p, %")
}

fn with_bound(kernel: &str, bound: Option<u32>) -> String {
    let old = kernel.lines().find(|line| line.starts_with(".maxntid "));
    old.zip(bound)
        .map_or_else(|| kernel.to_owned(), |(old, new)| kernel.replacen(old, &format!(".maxntid {new}, 1, 1"), 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SINK: &str = ".visible .global .align 8 .b8 symfuse_fault_sink[8];\n";

    fn entry(name: &str, body: &str) -> String {
        format!("{ENTRY}{name}(\n)\n.maxntid 512, 1, 1\n{{\n\t{{\n\t{body}\n\t}}\n}}\n")
    }

    /// The module of a kernel with `body`, which `rest` follows.
    fn module(body: &str, rest: &str) -> Module {
        Module::cut(&[SINK, &entry("sum", body), rest].concat(), "sum", None, true).unwrap()
    }

    #[test]
    fn one_whole_entry_is_kept_with_the_functions_and_its_new_bound() {
        let function = ".func f()\n{\n}\n";
        let ptx = [SINK, &entry("sum_f32", "one;"), function, &entry("sum", "two;"), &entry("max", "three;")].concat();
        let kept = [SINK, function, &entry("sum", "two;").replace("512", "1024")].concat();
        assert_eq!(Module::cut(&ptx, "sum", Some(1024), true).unwrap().text, kept);
        assert!(["su", "f"].iter().all(|name| Module::cut(&ptx, name, None, true).is_none()));
    }

    #[test]
    fn the_next_kernel_starts_early_only_if_it_may() {
        let ptx = entry("sum", "griddepcontrol.wait; griddepcontrol.launch_dependents;");
        for may in [false, true] {
            let module = Module::cut(&ptx, "sum", None, may).unwrap();
            assert!(module.text.contains("launch_dependents") == may && module.awaits_earlier_kernels);
        }
    }

    #[test]
    fn only_a_wait_in_the_entry_itself_counts() {
        assert!(!module("ret;", ".func f()\n{\n\tgriddepcontrol.wait;\n}\n").awaits_earlier_kernels);
    }

    #[test]
    fn a_kernel_prints_only_if_it_can_reach_a_print() {
        let functions = ".extern .func vprintf\n()\n;\n.func print\n()\n;\n.global .u64 table$1[1] = {outer};\n\
            .func outer()\n{\n\tcall.uni print, ();\n}\n.func print()\n{\n\tcall.uni vprintf, ();\n}\n\
            .func printer()\n{\n\tcall.uni printer, ();\n}\n";
        let bodies = ["ret;", "call.uni printer, ();", "call.uni outer, ();", "mov.b64 %rd1, table$1;"];
        assert_eq!(bodies.map(|body| module(body, functions).prints), [false, false, true, true]);
    }

    #[test]
    fn a_fault_sink_in_use_and_a_static_are_variables() {
        let uses_sink = "ld.global.b64 %rd1, [symfuse_fault_sink];";
        assert!(!module("ret;", &entry("other", uses_sink)).uses_variables);
        assert!(module(uses_sink, "").uses_variables);
        assert!(module("ret;", ".global .align 4 .b8 COUNTER[4];\n").uses_variables);
    }

    #[test]
    fn a_string_and_another_kernels_panic_are_no_variables() {
        let rest = ".global .align 1 .b8 anon_$_05ea_$_2[2] = {104, 105};\n\
            .func panic()\n{\n\tld.global.b64 %rd1, [symfuse_fault_sink];\n}\n";
        assert!(!module("mov.b64 %rd1, anon_$_05ea_$_2;", rest).uses_variables);
        assert!(module("call.uni panic, ();", rest).uses_variables);
    }

    #[test]
    fn a_panic_traps_only_beside_a_barrier_of_some_warps() {
        assert!(module("barrier.sync %r1, %r2; exit; // panicked", "").text.contains("trap;"));
        assert!(!module("barrier.sync 0; exit; // panicked", "").text.contains("trap;"));
    }
}
