//! A constraint in the form that the planner and the verifier both read: linear inequalities.

use serde::{Deserialize, Serialize};

use crate::name::{RoleName, SiteName};
use crate::target::Placement;

/// Holds when every clause does.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Constraint {
    /// As it is written, with its spaces evened out.
    pub text: String,
    pub clauses: Vec<Clause>,
}

/// Holds when any of its sums is zero or more. `if A then B` is "not A, or B".
pub type Clause = Vec<Sum>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sum {
    pub constant: i64,
    pub terms: Vec<Term>,
    /// Each `majority(role)` with its weight. A target has none, since it has the counts.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub majorities: Vec<(i64, RoleName)>,
}

/// A count, times a weight.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Term {
    pub weight: i64,
    pub measure: Measure,
    /// `None` counts every role.
    pub role: Option<RoleName>,
    /// `None` counts every site.
    pub site: Option<SiteName>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    /// From the start of `create` to the end of `destroy`.
    Instances,
    /// From the end of the ready check to the start of `drain`.
    Ready,
}

impl Term {
    /// Whether an instance is of its role, and at its site.
    pub fn counts(&self, placement: &Placement) -> bool {
        self.role.as_ref().is_none_or(|role| *role == placement.role)
            && self.site.as_ref().is_none_or(|site| *site == placement.site)
    }
}

impl Constraint {
    /// With a number for each majority.
    pub fn among(&self, count: impl Fn(&RoleName) -> u32) -> Self {
        let mut resolved = self.clone();
        for sum in resolved.clauses.iter_mut().flatten() {
            for (weight, role) in sum.majorities.drain(..) {
                let count = i64::from(count(&role));
                sum.constant += weight * count.min(count / 2 + 1);
            }
        }
        resolved
    }

    /// Whether it holds in an environment with no instances, as a lower bound does not.
    pub fn holds_when_empty(&self) -> bool {
        self.clauses.iter().all(|clause| clause.iter().any(|sum| sum.constant >= 0))
    }
}
