//! The supervisor's stored records. Each holds the id of its environment, so that a later
//! environment with the same name does not inherit it.

use ancor_store::Write;
use serde::{Deserialize, Serialize};

use super::{Decision, SupervisorState};
use crate::Result;
use crate::state::notes::{DECISION, SUPERVISION_SETTINGS, SUPERVISOR_RECORD};
use crate::state::{Context, Environment, Lifetime, put, put_only};

const KEPT_DECISIONS: u64 = 500;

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
    let stored = context.notes(&environment.name).get(SUPERVISION_SETTINGS).await?;
    let id = environment.header.id.clone();
    let own = stored.filter(|it: &SupervisionSettings| it.environment == id);
    Ok(own.unwrap_or(SupervisionSettings { environment: id, ..Default::default() }))
}

impl SupervisorRecord {
    pub async fn load(context: &Context, environment: &Environment) -> Result<Self> {
        let stored = context.notes(&environment.name).get(SUPERVISOR_RECORD).await?;
        let id = environment.header.id.clone();
        let own = stored.filter(|it: &Self| it.environment == id);
        Ok(own.unwrap_or(Self { environment: id, ..Self::default() }))
    }

    /// Returns the writes that store this record and append `decisions` to the log, a ring buffer.
    pub fn write(mut self, decisions: &[Decision]) -> Result<Vec<Write>> {
        let mut batch = Vec::new();
        for decision in decisions {
            self.decisions += 1;
            let key = (self.decisions % KEPT_DECISIONS).to_string();
            batch.push(put(DECISION, key, Some(&(self.decisions, decision)))?);
        }
        batch.push(put_only(SUPERVISOR_RECORD, &self)?);
        Ok(batch)
    }
}
