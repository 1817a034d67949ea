//! The commands that check health, and that read and control the supervisor.

use std::collections::{BTreeMap, BTreeSet};

use ancor_conductor::Result;
use ancor_conductor::query::Supervision;
use ancor_conductor::state::health::Health;
use ancor_conductor::supervisor::Instruction;

use super::output::{self, cells, rows};
use super::session::{Cli, Status, done};
use crate::api::operations::supervision::{
    CheckStatus, Instruct, ListChecks, ListDecisions, ListSamples, RolePath,
};
use crate::api::{Id, Json, Path};
use crate::text::{age, joined, or_dash, time, word};

impl Cli {
    pub async fn status(&self) -> Result<Status> {
        let found = self.call::<CheckStatus>(self.slug()).await?;
        rows(
            self.json,
            &found,
            ["NAME", "ROLE", "HEALTH", "RESTARTS", "METRICS", "DETAIL"],
            |it| {
                cells![
                    it.name,
                    it.role,
                    word(it.health),
                    or_dash(it.restarts),
                    metrics(&it.metrics),
                    detail(&it.detail)
                ]
            },
        );
        let backups = found.iter().filter_map(|it| Some((&it.role, it.backup.as_ref()?)));
        for (role, last) in BTreeMap::from_iter(backups.filter(|_| !self.json)) {
            output::print(match last.id.as_ref().zip(last.created_at) {
                Some((id, at)) => {
                    format!("The last good backup of {role} is {id}, from {} ago.", age(at))
                }
                None => format!("There is no backup of {role}."),
            });
            if let Some(error) = &last.error {
                output::print(format_args!(
                    "warning: the latest backup of {role} has failed: {error}"
                ));
            }
        }
        let warnings = found.iter().flat_map(|it| &it.warnings).filter(|_| !self.json);
        for warning in BTreeSet::from_iter(warnings) {
            output::print(format_args!("warning: {warning}"));
        }
        Ok(if found.iter().all(|it| it.health == Health::Healthy) { 0 } else { 3 })
    }

    pub async fn instruct(&self, instruction: Instruction) -> Result<Status> {
        let name = &self.environment;
        let now = self.call::<Instruct>((self.slug(), Json(instruction.clone()))).await?;
        let text = match (instruction, now.expires_at) {
            (Instruction::Pause, _) => format!(
                "The supervisor starts no change in {name} now. A change that it has begun continues, and so do scheduled jobs."
            ),
            (Instruction::Resume, _) => format!("The supervisor manages {name} again."),
            (_, Some(at)) => {
                format!("The environment {name} expires at {at:.0}. Its volumes will be kept.")
            }
            (_, None) => format!("The environment {name} does not expire."),
        };
        if now.expires_at.is_some() && (now.paused || !now.watched) {
            let lack =
                if now.paused { "`ancor environment resume`" } else { "a running `ancor serve`" };
            output::eprint(format_args!("note: nothing removes it without {lack}"));
        }
        done(self.json, &now, text)
    }

    pub async fn decisions(&self) -> Result<Status> {
        let decisions = self.call::<ListDecisions>(self.slug()).await?;
        rows(self.json, &decisions, ["TIME", "DECISION", "SUBJECT", "REASON"], |it| {
            cells![time(it.at), word(it.kind), it.subject, it.reason]
        });
        Ok(0)
    }

    pub async fn checks(&self, instance: &str) -> Result<Status> {
        let spans =
            self.call::<ListChecks>((Path(Id { id: instance.into() }), self.within())).await?;
        rows(self.json, &spans, ["FROM", "HEALTH", "VERDICT", "DETAIL"], |it| {
            [time(it.from), word(it.health), word(it.verdict), detail(&it.detail)]
        });
        Ok(0)
    }

    pub async fn samples(&self, role: &str) -> Result<Status> {
        let samples =
            self.call::<ListSamples>((Path(RolePath(role.into())), self.within())).await?;
        rows(self.json, &samples, ["TIME", "COUNT", "HEALTHY", "METRICS"], |it| {
            cells![time(it.at), it.count, it.healthy, metrics(&it.metrics)]
        });
        Ok(0)
    }
}

pub fn describe(supervision: &Supervision) -> String {
    match supervision {
        Supervision { paused: true, .. } => "paused".into(),
        Supervision { watched: false, .. } => "none; `ancor serve` runs one".into(),
        Supervision { brake: Some(why), .. } => format!("braked, since {why}"),
        _ => "watching".into(),
    }
}

fn metrics(values: &BTreeMap<String, f64>) -> String {
    joined(values.iter().map(|(key, value)| format!("{key}={}", (value * 100.0).round() / 100.0)))
}

fn detail(text: &str) -> String {
    or_dash(Some(text).filter(|it| !it.is_empty()))
}
