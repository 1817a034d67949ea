//! The seed from which lowering makes every arbitrary choice.

use serde::{Deserialize, Serialize};

use crate::name::hash;

/// Each choice is a hash of the seed and of what is being chosen, so making one more choice never
/// shifts another.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Seed(pub String);

impl Seed {
    pub(super) fn derive(&self, thing: &str) -> Seed {
        Seed(format!("{:032x}", hash([&self.0, thing])))
    }

    pub(super) fn pick(&self, choice: &str, bound: u32) -> u32 {
        (hash([&self.0, choice]) % u128::from(bound.max(1))) as u32
    }
}
