//! A constraint in the form that the planner and the verifier both read: linear inequalities.

use serde::{Deserialize, Serialize};

use crate::name::{RoleName, SiteName};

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

impl Constraint {
    /// Whether it holds in an environment with no instances, as a lower bound does not.
    pub fn holds_when_empty(&self) -> bool {
        self.clauses.iter().all(|clause| clause.iter().any(|sum| sum.constant >= 0))
    }
}
