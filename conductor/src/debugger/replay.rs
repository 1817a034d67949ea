//! Replays a trace in a scratch environment, with the steps in their recorded order.

use std::path::Path;

use ancor_compiler::arml::Values;
use ancor_compiler::secret::PLACEHOLDER;
use serde::Serialize;

use super::Script;
use super::error::DebuggerError;
use super::scratch::{Lab, NAME, Scratch, before_faults};
use crate::change::pipeline::{Proposal, base_revision};
use crate::change::{Edit, Request, Trigger};
use crate::event::{Event, StepFailure};
use crate::executor::{Controls, StepController};
use crate::source::{ParameterValues, SpecFile};
use crate::state::environment::Environment;
use crate::state::trace::{Entry, Inputs, Outcome, Trace};
use crate::stateless::StatelessSpec;
use crate::{Error, Result, query};

pub struct Replay<'a> {
    pub trace: &'a Trace,
    /// Replaces the spec that the trace changes to.
    pub spec: Option<&'a SpecFile>,
    /// These override the trace's parameter values.
    pub values: ParameterValues,
    pub site: Option<&'a str>,
    pub allows_external: bool,
}

#[derive(Debug, Default, Serialize)]
pub struct Replayed {
    /// How the inputs differed from the trace's.
    pub differences: Vec<String>,
    /// How the order differed from the trace's.
    pub departures: Vec<String>,
    /// The failures that were not injected.
    pub failures: Vec<StepFailure>,
    /// The problem at the end of the replay.
    pub finding: Option<String>,
    /// Whether the trace's problem occurred again, or `None` if the trace had no problem.
    pub is_reproduced: Option<bool>,
}

impl Replay<'_> {
    /// The controller in `controls` must be `script`, or must follow it. Each difference from the
    /// trace is also sent to the observer as soon as it is known.
    pub async fn run(
        &self,
        lab: &Lab,
        script: &Script,
        controls: &Controls<'_>,
    ) -> Result<Replayed> {
        let (trace, head) = (self.trace, &self.trace.head);
        let copy = |inputs: &Inputs| trace.spec_file(inputs, &lab.library);
        let from = head.from.as_ref().map(copy).transpose()?;
        let to = head.to.as_ref().map(copy).transpose()?;
        let to = self.spec.or(to.as_ref());
        let optional = Values { allow_missing: true, ..Values::default() };
        let specs = from.iter().chain(to).map(|it| Ok(it.check(&optional)?.spec));
        let specs = specs.collect::<Result<Vec<_>>>()?;
        // A trace from a cloud or a pool is replayed on Docker, since its roles may need a machine.
        let recorded = head.provider.as_deref().map(|it| if it == "local" { it } else { "docker" });
        let default = lab.config.default_site.as_ref().and_then(|it| lab.config.sites.get(it));
        let recorded = recorded.filter(|&it| default.is_none_or(|site| site.provider() != it));
        let site = self.site.or(recorded);
        let config = lab.scratch_config(&Vec::from_iter(&specs), site, self.allows_external)?;

        let mut replayed = Replayed::default();
        let report = |text: &str| (controls.observer)(Event::Preparing(&format!("note: {text}")));
        let provider = config.sites.values().next().map(|it| it.provider());
        let moved = head.provider.as_deref().zip(provider).filter(|(was, is)| was != is);
        replayed.differences.extend(
            moved.map(|(was, is)| format!("the trace ran on `{was}`, and this runs on `{is}`")),
        );
        replayed.differences.extend(self.differences(lab)?);
        replayed.differences.iter().for_each(|it| report(it));
        lab.remove_abandoned(controls).await;

        let work = async |scratch: &Scratch| {
            if let Some((inputs, file)) = head.from.as_ref().zip(from.as_ref()) {
                (controls.observer)(Event::Preparing("Deploying what the change starts from."));
                scratch.deploy(file, &self.values_for(inputs, file)).await?;
                for (role, &count) in &inputs.scaled {
                    let (role, count) = (role.as_str(), Some(count));
                    scratch.prepare(Trigger::Requested(Request::Scale { role, count })).await?;
                }
            }
            let revision = scratch.next_revision().await;
            let environment =
                scratch.context.environment(NAME).await.or_else(|_| Environment::new(NAME))?;
            let mut is_done =
                scratch.run(self.trigger(&environment, to)?, &head.waivers, controls).await?;
            let mut plans = trace.steps.last().map_or(0, |it| it.plan).min(trace.steps.len());
            while !is_done && plans > 1 && script.upcoming().is_some() && !controls.is_halted() {
                let commit = Trigger::Requested(Request::Commit);
                is_done = scratch.run(commit, &head.waivers, controls).await?;
                plans -= 1;
            }
            (replayed.departures, replayed.failures) = (script.departures(), scratch.failures());
            // There is no trace if the change removed the environment, or had no steps.
            let own = query::show_trace(&scratch.context, NAME, Some(revision)).await.ok();
            let Some(own) = own.filter(|it| it.head.revision == revision) else { return Ok(()) };
            for (name, id) in &own.images {
                if trace.images.get(name).is_some_and(|it| it != id) {
                    let difference = format!("the image of `{name}` is not the trace's");
                    report(&difference);
                    replayed.differences.push(difference);
                }
            }
            let was_left =
                controls.controller.is_some_and(StepController::has_left) && !script.has_left();
            if !was_left {
                replayed.finding = scratch.find_problem(&own, is_done).await?.map(|it| it.summary);
                replayed.is_reproduced = self.is_reproduced(&own, replayed.finding.is_some());
            }
            Ok(())
        };
        lab.with_scratch(&config, controls, work).await?;
        Ok(replayed)
    }

    fn trigger<'a>(&self, scratch: &Environment, to: Option<&'a SpecFile>) -> Result<Trigger<'a>> {
        let head = &self.trace.head;
        Ok(match (head.aim.intent(&scratch.model), head.to.as_ref().zip(to)) {
            (None, Some((inputs, file))) => {
                let kept = scratch.latest().and_then(|it| it.spec_source.as_ref());
                let mut values = self.values_for(inputs, file);
                let declared = file.parameters();
                let kept = kept.into_iter().flat_map(|it| it.values.keys());
                for name in kept.filter(|it| declared.contains(*it)) {
                    values.entry(name.clone()).or_default();
                }
                let edit = Edit { values, replace_spec: true, ..Edit::of(file) };
                Trigger::Requested(Request::Spec(edit))
            }
            (None, None) => return Err(DebuggerError::TraceWithoutSpec.into()),
            (Some(_), _) if self.spec.is_some() => {
                return Err(DebuggerError::SpecNotApplicable.into());
            }
            (Some(intent), to) => {
                let revision = to.map(|_| base_revision(scratch)).transpose()?;
                Trigger::Proposed(Proposal::from_revision(scratch, revision, intent).into())
            }
        })
    }

    /// Returns the values for one of the two specs, which may declare different parameters.
    fn values_for(&self, inputs: &Inputs, file: &SpecFile) -> ParameterValues {
        let (mut values, declared) = (inputs.values.clone(), file.parameters());
        values.retain(|name, _| declared.contains(name));
        let is_last = Some(inputs) == self.trace.head.to.as_ref();
        let overrides = self.values.clone().into_iter();
        values.extend(overrides.filter(|it| is_last || declared.contains(&it.0)));
        values
    }

    fn differences(&self, lab: &Lab) -> Result<Vec<String>> {
        let (head, mut found) = (&self.trace.head, Vec::new());
        if head.starts_unfinished {
            let note = "the trace began in the middle of another change, and this replay begins \
                        before that change";
            found.push(note.into());
        }
        let Some(recorded) = &head.to else { return Ok(found) };
        for (name, value) in &recorded.values {
            if value == PLACEHOLDER && !self.values.contains_key(name) {
                found.push(format!(
                    "a trace has no secrets, so `{name}` is `{PLACEHOLDER}`. Give it with --set"
                ));
            }
        }
        let compare = |file: &SpecFile| {
            let given = self.values_for(recorded, file);
            let spec =
                StatelessSpec::new(file, &Values { given, ..Values::default() }, &lab.library)?;
            let (inputs, _) = Inputs::new(&spec.spec_source(), &spec.resolved.blueprint);
            Ok::<_, Error>(recorded.differences(&inputs).join(", "))
        };
        let own = self.trace.spec_file(recorded, &lab.library)?;
        let changed = compare(self.spec.unwrap_or(&own))?;
        if !changed.is_empty() {
            found.push(format!("these inputs differ from the trace's: {changed}"));
        }
        let name = &recorded.name;
        if self.spec.is_none()
            && Path::new(name).is_file()
            && let Ok(edited) = SpecFile::read(Path::new(name)).and_then(|it| compare(&it))
            && edited != changed
        {
            found.push(format!(
                "{name} now differs from the trace's copy ({edited}). This runs the copy; \
                 to run the file, add --spec {name}"
            ));
        }
        Ok(found)
    }

    fn is_reproduced(&self, own: &Trace, has_finding: bool) -> Option<bool> {
        let is_failure = |it: &&Entry| it.outcome == Outcome::Failed;
        match before_faults(self.trace).find(is_failure) {
            Some(first) => {
                Some(before_faults(own).filter(is_failure).any(|it| it.step.matches(&first.step)))
            }
            None => self.trace.finding.as_ref().map(|_| has_finding),
        }
    }
}
