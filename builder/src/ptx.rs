//! Puts into LLVM's PTX what rustc cannot say: the architecture, launch bounds and register limits.

use crate::Arch;

/// What `kernel!` leaves in the body of an entry that has `#[max_threads]`.
const BOUND_MARKER: &str = "// symfuse max_threads ";
/// What `symfuse-linkable` leaves in the body of a function.
const REGISTERS_MARKER: &str = "// symfuse max_registers ";
/// The first PTX version that can limit a function's registers.
const REGISTERS_VERSION: &str = "8.8";
/// The shared memory that a launch sizes. Its mere declaration has ptxas reserve 1 KiB for every kernel.
const SHARED_DECLARATION: &str = " symfuse_shared[];";
const SHARED_USE: &str = " symfuse_shared;";
const ENTRY: &str = ".visible .entry ";
const SINK: &str = " symfuse_fault_sink[8];";

pub(crate) fn finish(ptx: &str, arch: Arch, default_bound: Option<u32>) -> String {
    let mut lines: Vec<String> = Vec::new();
    // Where the current entry's body opens, and whether that is still to come.
    let (mut body_start, mut in_signature) = (None, false);
    let version = if ptx.contains(REGISTERS_MARKER) { REGISTERS_VERSION } else { arch.ptx_version() };
    let open_body = |bound: &str| format!(".maxntid {bound}, 1, 1\n{{");

    for line in ptx.lines() {
        let text = line.trim();
        if text.starts_with(".version ") {
            lines.push(format!(".version {version}"));
        } else if text.starts_with(".target ") {
            lines.push(format!(".target {arch}"));
        } else if in_signature && text == "{" {
            (body_start, in_signature) = (Some(lines.len()), false);
            lines.push(default_bound.map_or_else(|| line.to_owned(), |bound| open_body(&bound.to_string())));
        } else if let Some((bound, start)) = text.strip_prefix(BOUND_MARKER).zip(body_start) {
            lines[start] = open_body(bound);
        } else if let Some(limit) = text.strip_prefix(REGISTERS_MARKER) {
            // Inner blocks are indented.
            lines.iter_mut().rfind(|line| *line == "{").into_iter().for_each(|brace| {
                *brace = format!(".local_maxnreg {limit}\n{{");
            });
        } else if !text.is_empty() && !text.starts_with("//") {
            in_signature |= text.starts_with(ENTRY);
            lines.push(line.to_owned());
        }
    }
    if !ptx.contains(SHARED_USE) {
        lines.retain(|line| !line.ends_with(SHARED_DECLARATION));
    }
    if !ptx.contains(ENTRY) {
        // Only a launch fills the sink in, and a linker would find it twice.
        lines.iter_mut().filter(|line| line.ends_with(SINK)).for_each(|line| *line = line.replace(".visible ", ""));
    }
    lines.join("\n") + "\n"
}

#[cfg(test)]
mod tests {
    use super::*;

    const TWO_ENTRIES: &str = "\
.version 7.0\n.target sm_80\n\
.visible .entry bound(\n.param .u32 a\n)\n{\n\t// symfuse max_threads 256\n{\n}\nret;\n}\n\
.visible .entry free()\n{\nret;\n}\n";

    #[test]
    fn a_kernels_own_bound_beats_the_default() {
        let ptx = finish(TWO_ENTRIES, Arch::Sm90, Some(64));
        assert!(ptx.contains(")\n.maxntid 256, 1, 1\n{\n{\n}\nret;"), "{ptx}");
        assert!(ptx.contains("free()\n.maxntid 64, 1, 1\n{"), "{ptx}");
    }

    #[test]
    fn an_entry_without_a_bound_gets_none() {
        let ptx = finish(TWO_ENTRIES, Arch::Sm100f, None);
        assert!(ptx.starts_with(".version 8.8\n.target sm_100f\n"), "{ptx}");
        assert!(ptx.contains("free()\n{"), "{ptx}");
    }

    #[test]
    fn a_function_gets_its_register_limit() {
        let ptx = ".version 7.0\n.func free()\n{\n}\n.func held()\n{\n\t{\n\t}\n\t// symfuse max_registers 64\n}\n";
        let held = ".version 8.8\n.func free()\n{\n}\n.func held()\n.local_maxnreg 64\n{\n\t{\n\t}\n}\n";
        assert_eq!(finish(ptx, Arch::Sm80, None), held);
    }

    #[test]
    fn a_module_without_entries_keeps_its_fault_sink_to_itself() {
        let sink = ".global .align 8 .b8 symfuse_fault_sink[8];\n";
        assert_eq!(finish(&format!(".visible {sink}"), Arch::Sm90, None), sink);
        assert!(finish(&format!(".visible {sink}{TWO_ENTRIES}"), Arch::Sm90, None).starts_with(".visible .global"));
    }

    #[test]
    fn dynamic_shared_memory_is_declared_only_if_it_is_used() {
        let declaration = ".extern .shared .align 16 .b8 symfuse_shared[];\n";
        assert_eq!(finish(&format!("{declaration}ret;\n"), Arch::Sm90, None), "ret;\n");
        let used = format!("{declaration}cvta.shared.u64 %rd1, symfuse_shared;\n");
        assert_eq!(finish(&used, Arch::Sm90, None), used);
    }
}
