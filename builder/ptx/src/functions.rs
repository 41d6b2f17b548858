//! Taking whole functions and entries out of a text.

use std::collections::{HashMap, HashSet};
use std::iter;

pub(crate) const ENTRY: &str = ".visible .entry ";

/// Cuts a text into its functions, each with its name, and the lines between them.
pub(crate) fn pieces(mut text: &str) -> impl Iterator<Item = (Option<&str>, &str)> {
    iter::from_fn(move || {
        let line = text.split_inclusive('\n').next()?;
        let is_function = line.starts_with('.') && (line.contains(".func ") || line.starts_with(ENTRY));
        let name = is_function.then(|| name_in(line));
        // Only the end of a body or of a declaration starts a line with one of these.
        let is_last = |line: &str| !is_function || line.starts_with(['}', ';']) || line.starts_with(".noreturn;");
        let mut length = 0;
        for line in text.split_inclusive('\n') {
            length += line.len();
            if is_last(line) {
                break;
            }
        }
        let piece;
        (piece, text) = text.split_at(length);
        Some((name, piece))
    })
}

/// The name follows the directives and the result, as in `.func (.param .b32 result) name(`.
fn name_in(first_line: &str) -> &str {
    let after_result = first_line.split_once(" (.param ").and_then(|(_, rest)| rest.split_once(')'));
    let mut words = after_result.map_or(first_line, |(_, rest)| rest).split([' ', '(', '\n']);
    words.find(|word| !word.is_empty() && !word.starts_with('.')).unwrap_or_default()
}

/// Whether `body` names `wanted`, itself or through the functions and the tables of pointers that `ptx` has.
pub(crate) fn reaches<'a>(ptx: &'a str, body: &'a str, wanted: &str) -> bool {
    let variable = |line: &'a str| line.split_once(" = ")?.0.rsplit(' ').next()?.split('[').next();
    // A definition comes after its declaration, and so replaces it.
    let mut unvisited: HashMap<_, _> =
        pieces(ptx).filter_map(|(name, piece)| Some((name.or_else(|| variable(piece))?, piece))).collect();
    let mut pending = vec![body];
    while let Some(text) = pending.pop() {
        for word in text.split(|letter: char| !letter.is_alphanumeric() && !"_$".contains(letter)) {
            if word == wanted {
                return true;
            }
            pending.extend(unvisited.remove(word));
        }
    }
    false
}

/// Drops the functions in which the switch adds fp8, and all that call them. For a crate in which nothing
/// else depends on that ability, this turns LLVM's text for sm_100f into its text for sm_90.
pub fn without_fp8_multimem(ptx: &str) -> String {
    let pieces = Vec::from_iter(pieces(ptx));
    let mut dropped = HashSet::new();
    // What each function calls, and how it uses the switch.
    let uses = Vec::from_iter(pieces.iter().filter_map(|&(name, text)| {
        let lines = text.lines().map(str::trim_start);
        Some((name?, Vec::from_iter(lines.filter(|line| line.starts_with("call") || line.starts_with("multimem.")))))
    }));
    while let Some(&(name, _)) = uses.iter().find(|(name, lines)| {
        let is_lacking = |word: &str| word.ends_with(".e4m3x4") || word.ends_with(".e5m2x4") || dropped.contains(word);
        !dropped.contains(name) && lines.iter().any(|line| line.split([' ', ',']).any(is_lacking))
    }) {
        dropped.insert(name);
    }
    pieces.iter().filter(|(name, _)| name.is_none_or(|name| !dropped.contains(name))).map(|&(_, text)| text).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_function_is_named_and_no_text_is_lost() {
        let text = ".version 7.0\n.func  (.param .align 16 .b8 func_retval0[16]) declared\n(\n)\n;\n\
            .func diverges\n()\n.noreturn;\n.visible .func defined() // @defined\n{\n\t{\n\t}\n}\n\
            .global .u32 variable;\n.visible .entry kernel(\n)\n{\n}";
        let names = Vec::from_iter(pieces(text).map(|(name, _)| name));
        assert_eq!(names, [None, Some("declared"), Some("diverges"), Some("defined"), None, Some("kernel")]);
        assert_eq!(String::from_iter(pieces(text).map(|(_, piece)| piece)), text);
    }

    #[test]
    fn callers_and_declarations_go_with_a_function_that_adds_fp8() {
        let function = |name: &str, line: &str| format!(".func {name}()\n{{\n\t{line}\n}}\n");
        let kept = function("add_f16", "multimem.ld_reduce.add.v4.f16x2 {%r1}, [%rd1];")
            + &function("user", "call.uni add_f16, ();");
        let dropped = ".func add\n()\n;\n".to_owned()
            + &function("outer", "call.uni (retval0), inner, ();")
            + &function("inner", "call.uni add, ();")
            + &function("add", "multimem.ld_reduce.add.acc::f16.v4.e5m2x4 {%r1}, [%rd1];");
        assert_eq!(without_fp8_multimem(&(dropped + &kept)), kept);
    }
}
