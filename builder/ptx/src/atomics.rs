//! Finds the `core::sync::atomic` operations that LLVM has compiled without their order and scope.

use crate::functions::pieces;

/// The first function that has one, and its instruction. `ptx` is LLVM's text, which marks inline assembly.
///
/// Such a read-modify-write becomes a bare `atom`, which is relaxed and holds for one GPU only. Loads, stores and
/// fences keep their order, and so does whatever says its own.
pub fn unordered_atomic(ptx: &str) -> Option<(&str, &str)> {
    pieces(ptx).find_map(|(name, text)| {
        let mut is_inline_assembly = false;
        let mut instructions = text.lines().map(str::trim).filter_map(|line| {
            is_inline_assembly = line == "// begin inline asm" || is_inline_assembly && line != "// end inline asm";
            line.split_whitespace().next().filter(|_| !is_inline_assembly)
        });
        let has_order =
            |word: &str| word.split('.').any(|part| ["relaxed", "acquire", "release", "acq_rel"].contains(&part));
        Some((name?, instructions.find(|word| word.starts_with("atom.") && !has_order(word))?))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_bare_atom_of_the_compilers_is_found() {
        let kernel = |lines: &str| format!(".visible .entry sum(\n)\n{{\n\t{lines}\n}}\n");
        let own = "// begin inline asm\n\tatom.add.u32 %r1, [%rd1], 1;\n\t// end inline asm";
        assert_eq!(unordered_atomic(&kernel(&format!("{own}\n\tatom.acquire.sys.cas.b32 %r1;"))), None);
        let lost = kernel(&format!("{own}\n\tatom.global.exch.b32 \t%r1, [%rd1], 1;"));
        assert_eq!(unordered_atomic(&lost), Some(("sum", "atom.global.exch.b32")));
    }
}
