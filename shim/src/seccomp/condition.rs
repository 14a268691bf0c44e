//! A seccomp rule's condition on one argument, and how to leave one value out of it. Pure.
//!
//! A rule cannot have two conditions on one argument, so what is left takes several rules. For a 32-bit program
//! libseccomp cuts each value and mask to its lower half, and the parts must be right then too.

use serde::{Deserialize, Serialize};

const LOWER_HALF: u64 = u32::MAX as u64;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Op {
    #[serde(rename = "SCMP_CMP_EQ")]
    Eq,
    #[serde(rename = "SCMP_CMP_NE")]
    Ne,
    #[serde(rename = "SCMP_CMP_LT")]
    Lt,
    #[serde(rename = "SCMP_CMP_LE")]
    Le,
    #[serde(rename = "SCMP_CMP_GT")]
    Gt,
    #[serde(rename = "SCMP_CMP_GE")]
    Ge,
    /// `value` is the mask, and `value_two` what must be left under it.
    #[serde(rename = "SCMP_CMP_MASKED_EQ")]
    MaskedEq,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    #[serde(default)]
    pub index: u32,
    #[serde(default)]
    pub value: u64,
    #[serde(default)]
    pub value_two: u64,
    pub op: Op,
}

impl Condition {
    pub fn new(index: u32, op: Op, value: u64) -> Self {
        Self { index, value, value_two: 0, op }
    }

    pub fn holds_for(self, argument: u64) -> bool {
        match self.op {
            Op::Eq => argument == self.value,
            Op::Ne => argument != self.value,
            Op::Lt => argument < self.value,
            Op::Le => argument <= self.value,
            Op::Gt => argument > self.value,
            Op::Ge => argument >= self.value,
            Op::MaskedEq => argument & self.value == self.value_two & self.value,
        }
    }

    /// Conditions of which one holds wherever this one does, but for `hole`: a value of 32 bits for which it holds.
    /// Values with `hole` as their lower half may go too. `None` if that cannot be said for both widths of program.
    pub fn without(self, hole: u64) -> Option<Vec<Self>> {
        let value = self.value;
        let ranges = match self.op {
            Op::Eq => vec![],
            Op::MaskedEq => {
                let free_bits = (0..32).map(|bit| 1 << bit).filter(|bit| value & bit == 0);
                return Some(free_bits.map(|bit| self.masked(value | bit, hole & value | !hole & bit)).collect());
            }
            _ if value > LOWER_HALF => return None,
            Op::Ne => vec![(0, value.min(hole)), (value.min(hole) + 1, value.max(hole)), (value.max(hole) + 1, END)],
            Op::Lt => vec![(0, hole), (hole + 1, value)],
            Op::Le => vec![(0, hole), (hole + 1, value + 1)],
            Op::Gt => vec![(value + 1, hole), (hole + 1, END)],
            Op::Ge => vec![(value, hole), (hole + 1, END)],
        };
        Some(ranges.into_iter().flat_map(|(start, end)| self.range(start, end)).collect())
    }

    /// From `start` up to, and without, `end`: aligned blocks of a power of two, each under a mask.
    fn range(self, mut start: u64, end: u64) -> Vec<Self> {
        if end == END {
            return vec![Self::new(self.index, Op::Gt, start - 1)];
        }
        let mut blocks = Vec::new();
        while start < end {
            let size = 1u64 << start.trailing_zeros().min((end - start).ilog2());
            blocks.push(self.masked(!(size - 1), start));
            start += size;
        }
        blocks
    }

    fn masked(self, mask: u64, wanted: u64) -> Self {
        Self { index: self.index, value: mask, value_two: wanted, op: Op::MaskedEq }
    }
}

/// The end of a range that has none.
const END: u64 = u64::MAX;
