//! Constraints as linear inequalities, which is the form that the planner and the verifier read.

use serde::{Deserialize, Serialize};

use crate::name::{RoleName, SiteName};

/// A constraint holds when all of its clauses hold.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Constraint {
    /// The source text, with whitespace normalized.
    pub text: String,
    pub clauses: Vec<Clause>,
}

/// A clause holds when any of its sums is zero or more. `if A then B` becomes "not A, or B".
pub type Clause = Vec<Sum>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sum {
    pub constant: i64,
    pub terms: Vec<Term>,
    /// Each `majority(role)` with its weight. In a target these are already added to `constant`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub majorities: Vec<(i64, RoleName)>,
}

/// A number of instances, multiplied by a weight.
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
    /// Counts an instance from the start of its `create` to the end of its `destroy`.
    Instances,
    /// Counts an instance from the end of its ready check to the start of its `drain`.
    Ready,
}

impl Constraint {
    /// Replaces each `majority(role)` with a constant, given the `count` of each role.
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

    /// Whether the constraint holds when there are no instances. `ready(app) >= 2` does not.
    pub fn holds_when_empty(&self) -> bool {
        self.clauses.iter().all(|clause| clause.iter().any(|sum| sum.constant >= 0))
    }
}
