//! What users tell the supervisor, and what it has to show.

use ancor_compiler::diagnostic::suggest;
use ancor_store::Write;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Conductor, find_instance};
use crate::environment::{Environment, decode, put};
use crate::health::{self, Sample, Span};
use crate::supervisor::{Decision, Lifetime, Memory};
use crate::{Error, Result, notes};

pub(super) const TERMS: &str = "terms";
pub(super) const DIARY: &str = "diary";
pub(super) const DECISION: &str = "decision";
const KEPT_DECISIONS: u64 = 500;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Supervision {
    /// Whether a server has checked it lately.
    pub watched: bool,
    pub checked_at: Option<Timestamp>,
    pub paused: bool,
    /// Why the brake is on.
    pub brake: Option<String>,
    pub expires_at: Option<Timestamp>,
}

/// A duration is written like `90m` or `1d12h`.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(tag = "action", rename_all = "snake_case", deny_unknown_fields)]
pub enum Instruction {
    Pause,
    Resume,
    /// Remove it this long from now.
    Expire {
        after: String,
    },
    Extend {
        by: String,
    },
    NeverExpire,
}

/// Each of these two has the id of its environment, so that no later one of that name inherits it.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Terms {
    environment: String,
    pub is_paused: bool,
    pub lifetime: Option<Lifetime>,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Diary {
    environment: String,
    decisions: u64,
    pub memory: Memory,
}

impl Conductor {
    pub async fn supervision(&self, name: &str) -> Result<Supervision> {
        let environment = &self.snapshot(name).await?.environment;
        let (terms, memory) =
            (self.terms(environment).await?, Diary::load(self, environment).await?.memory);
        let is_recent = |it: Timestamp| {
            Timestamp::now().duration_since(it).unsigned_abs() <= self.config.supervisor.absence()
        };
        Ok(Supervision {
            watched: memory.at.is_some_and(is_recent),
            checked_at: memory.at,
            paused: terms.is_paused,
            brake: memory.brake().map(String::from),
            expires_at: terms.lifetime.map(|it| it.expires_at),
        })
    }

    /// It does not wait for a change that is running.
    pub async fn instruct(
        &self,
        name: &str,
        instruction: &Instruction,
        now: Timestamp,
    ) -> Result<Supervision> {
        let environment = &self.snapshot(name).await?.environment;
        let mut terms = self.terms(environment).await?;
        let until = |from: Timestamp, text: &str| {
            environment.refuse_if_protected("given a lifetime")?;
            let length = Lifetime::parse_length(text);
            let expires_at = length.and_then(|it| from.checked_add(it).ok()).ok_or_else(|| {
                Error::Malformed(format!("`{text}` is not a lifetime. Write one from 1s to 3650d, like `90m`, `8h` or `1d12h`").into())
            })?;
            Ok::<_, Error>(Some(Lifetime { set_at: now, expires_at }))
        };
        match (instruction, terms.lifetime) {
            (Instruction::Pause, _) => terms.is_paused = true,
            (Instruction::Resume, _) => terms.is_paused = false,
            (Instruction::NeverExpire, _) => terms.lifetime = None,
            (Instruction::Expire { after }, _) => terms.lifetime = until(now, after)?,
            (Instruction::Extend { by }, Some(it)) => {
                terms.lifetime = until(it.expires_at.max(now), by)?
            }
            (Instruction::Extend { .. }, None) => {
                return Err(Error::Refused(
                    format!(
                        "`{name}` does not expire. `ancor environment expire` gives it a lifetime"
                    )
                    .into(),
                ));
            }
        }
        self.store
            .note(&notes::space(name), vec![put(TERMS, String::new(), Some(&terms))?])
            .await?;
        self.supervision(name).await
    }

    /// Oldest first.
    pub async fn decisions(&self, name: &str) -> Result<Vec<Decision>> {
        self.snapshot(name).await?;
        let records = self.store.read(&notes::space(name), &[DECISION]).await?;
        let mut numbered = records.iter().map(decode).collect::<Result<Vec<(u64, Decision)>>>()?;
        numbered.sort_by_key(|it| it.0);
        Ok(numbered.into_iter().map(|it| it.1).collect())
    }

    /// Oldest first.
    pub async fn checks(&self, name: &str, instance: &str) -> Result<Vec<Span>> {
        let snapshot = self.snapshot(name).await?;
        let id = &find_instance(&snapshot.environment.model, instance)?.placement.id;
        Ok(health::spans(self.store(), name).await?.remove(id).unwrap_or_default())
    }

    /// Oldest first.
    pub async fn samples(&self, name: &str, role: &str) -> Result<Vec<Sample>> {
        let snapshot = self.snapshot(name).await?;
        let roles = snapshot
            .environment
            .latest()
            .into_iter()
            .flat_map(|it| it.target.blueprint.roles.keys());
        let roles: Vec<_> = roles.map(|it| it.as_str()).collect();
        if !roles.contains(&role) {
            return Err(Error::NotFound {
                kind: "role",
                name: role.into(),
                help: suggest(role, roles),
            });
        }
        health::samples(self.store(), name, role).await
    }

    pub(super) async fn terms(&self, environment: &Environment) -> Result<Terms> {
        let (id, kept) = (
            &environment.header.id,
            notes::get::<Terms>(self.store(), &environment.name, TERMS).await?,
        );
        Ok(kept
            .filter(|it| it.environment == *id)
            .unwrap_or(Terms { environment: id.clone(), ..Terms::default() }))
    }
}

impl Diary {
    pub async fn load(conductor: &Conductor, environment: &Environment) -> Result<Self> {
        let (id, kept) = (
            &environment.header.id,
            notes::get::<Self>(conductor.store(), &environment.name, DIARY).await?,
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
        batch.push(put(DIARY, String::new(), Some(&self))?);
        Ok(batch)
    }
}
