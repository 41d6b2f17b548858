//! What a run may claim. It is OK only if it ran to its end, and every result was checked and right.

use serde_json::{Value, json};

use crate::console::comment;

#[derive(Default)]
pub struct Verdict {
    pub results: u64,
    pub failed: u64,
    unchecked: u64,
    /// Why the run did not reach its end.
    pub cut_short: Option<String>,
}

impl Verdict {
    /// Takes a result's wrong elements, or `None` if it was not checked.
    pub fn count(&mut self, wrong: Option<u64>) {
        self.results += 1;
        self.unchecked += u64::from(wrong.is_none());
        self.failed += u64::from(wrong.is_some_and(|wrong| wrong > 0));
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
        document["complete"] = self.cut_short.is_none().into();
        document["errors"] = self.cut_short.as_slice().into();
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_wrong_result_is_told_whatever_else_happened() {
        let mut verdict = super::Verdict { cut_short: Some("stopped".to_owned()), ..Default::default() };
        [Some(0), None, Some(7)].into_iter().for_each(|wrong| verdict.count(wrong));
        assert_eq!((verdict.failed, verdict.word()), (1, "FAILED"));
    }
}
