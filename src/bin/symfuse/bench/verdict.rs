//! What a run may claim. It is OK only if it ran to its end, and every result was checked and right.

use serde_json::{Value, json};

use crate::console::comment;

pub struct Verdict {
    pub failed: usize,
    unchecked: usize,
    results: usize,
    /// Why the run did not reach its end.
    cut_short: Option<String>,
}

impl Verdict {
    /// `checks` has each result's wrong elements, or `None` if it was not checked.
    pub fn new(checks: impl Iterator<Item = Option<u64>>, cut_short: Option<String>) -> Self {
        let mut verdict = Self { failed: 0, unchecked: 0, results: 0, cut_short };
        for wrong in checks {
            verdict.results += 1;
            verdict.unchecked += usize::from(wrong.is_none());
            verdict.failed += usize::from(wrong.is_some_and(|wrong| wrong > 0));
        }
        verdict
    }

    pub fn is_complete(&self) -> bool {
        self.cut_short.is_none()
    }

    fn word(&self) -> &'static str {
        match self {
            Self { failed: 1.., .. } => "FAILED",
            Self { cut_short: Some(_), .. } => "INCOMPLETE",
            Self { unchecked: 1.., .. } => "UNCHECKED",
            _ => "OK",
        }
    }

    pub fn print(&self) {
        if let Some(why) = &self.cut_short {
            comment(format_args!("The run is incomplete: {why}"));
        }
        if self.unchecked > 0 {
            comment(format_args!("{} of the {} results were not checked", self.unchecked, self.results));
        }
        comment(format_args!("Out of bounds values : {} {}", self.failed, self.word()));
    }

    pub fn add_to(&self, document: &mut Value) {
        document["out_of_bounds"] =
            json!({ "count": self.failed, "unchecked": self.unchecked, "okay": self.word() == "OK" });
        document["complete"] = self.is_complete().into();
        document["errors"] = self.cut_short.as_slice().into();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_result_is_told_whatever_else_happened() {
        let verdict = Verdict::new([Some(0), None, Some(7)].into_iter(), Some("stopped".to_owned()));
        assert_eq!((verdict.failed, verdict.word()), (1, "FAILED"));
    }
}
