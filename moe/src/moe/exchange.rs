//! What the ranks agree on in a dispatch or a combine.

use bytemuck::{Pod, Zeroable};
use symfuse_host::Signature;
use symfuse_kernels::ElementType;

/// The signature of a call, and of both halves of a split one.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Exchange {
    pub width: u32,
    /// The rows for each rank, in any call by rank but a split dispatch.
    pub capacity: u32,
    pub row_scales: u32,
    pub element: u8,
    pub is_combine: u8,
    pub is_split: u8,
    pub has_weights: u8,
}

impl Exchange {
    pub fn element(self) -> ElementType {
        ElementType::ALL[usize::from(self.element) % ElementType::ALL.len()]
    }

    pub fn row_bytes(self) -> u32 {
        self.width * self.element().bytes() as u32
    }

    fn name(self) -> &'static str {
        [["dispatch", "send_tokens"], ["combine", "send_results"]][usize::from(self.is_combine != 0)]
            [usize::from(self.is_split != 0)]
    }
}

impl Signature for Exchange {
    const NAME: &'static str = "moe";

    fn describe(&self, buffers: &str) -> String {
        let scales = if self.row_scales > 0 { format!(" with {} scales", self.row_scales) } else { String::new() };
        let weights = if self.has_weights != 0 { ", with weights" } else { "" };
        let capacity = if self.capacity > 0 { format!(", {} for each rank", self.capacity) } else { String::new() };
        format!("{}(rows of {} {}{scales}{capacity}{weights}{buffers})", self.name(), self.width, self.element().name())
    }

    fn difference(&self, other: &Self) -> &'static str {
        [
            (self.name() != other.name(), "operation"),
            (self.element != other.element, "type"),
            (self.width != other.width, "width"),
            (self.row_scales != other.row_scales, "scales"),
            (self.has_weights != other.has_weights, "weights"),
        ]
        .into_iter()
        .find_map(|(differs, what)| differs.then_some(what))
        .unwrap_or("capacity")
    }
}
