//! What the supervisor stores for each environment between rounds.

use ancor_store::Write;
use serde::{Deserialize, Serialize};

use super::{Decision, SupervisorState};
use crate::Result;
use crate::state::Context;
use crate::state::environment::Environment;
use crate::state::lifetime::Lifetime;
use crate::state::notes::{self, DECISION, SUPERVISOR_RECORD, TERMS};
use crate::state::record::put;

const KEPT_DECISIONS: u64 = 500;

/// Each of these two has the id of its environment, so that no later one of that name inherits it.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct SupervisionSettings {
    environment: String,
    pub is_paused: bool,
    pub lifetime: Option<Lifetime>,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct SupervisorRecord {
    environment: String,
    decisions: u64,
    #[serde(rename = "memory")]
    pub state: SupervisorState,
}

pub(crate) async fn load_settings(
    context: &Context,
    environment: &Environment,
) -> Result<SupervisionSettings> {
    let (id, kept) = (
        &environment.header.id,
        notes::get::<SupervisionSettings>(context.store(), &environment.name, TERMS).await?,
    );
    Ok(kept.filter(|it| it.environment == *id).unwrap_or(SupervisionSettings {
        environment: id.clone(),
        ..SupervisionSettings::default()
    }))
}

impl SupervisorRecord {
    pub async fn load(context: &Context, environment: &Environment) -> Result<Self> {
        let (id, kept) = (
            &environment.header.id,
            notes::get::<Self>(context.store(), &environment.name, SUPERVISOR_RECORD).await?,
        );
        Ok(kept
            .filter(|it| it.environment == *id)
            .unwrap_or(Self { environment: id.clone(), ..Self::default() }))
    }

    /// Each decision takes the place of the oldest that is kept.
    pub fn write(mut self, decisions: &[Decision]) -> Result<Vec<Write>> {
        let mut batch = Vec::new();
        for decision in decisions {
            self.decisions += 1;
            batch.push(put(
                DECISION,
                (self.decisions % KEPT_DECISIONS).to_string(),
                Some(&(self.decisions, decision)),
            )?);
        }
        batch.push(put(SUPERVISOR_RECORD, String::new(), Some(&self))?);
        Ok(batch)
    }
}
