//! Running a trace again, in its order, in a scratch environment.

use std::path::Path;

use ancor_compiler::arml::Values;
use ancor_compiler::secret::PLACEHOLDER;
use serde::Serialize;

use super::Script;
use super::scratch::{Lab, NAME, Scratch};
use crate::change::pipeline::{Proposal, scalable};
use crate::change::{Edit, Request, Trigger};
use crate::event::{Event, StepFailure};
use crate::executor::{Controls, StepController};
use crate::source::{Assignments, SpecFile};
use crate::state::environment::Environment;
use crate::state::trace::{Inputs, Outcome, Trace};
use crate::stateless::Stateless;
use crate::{Error, Result, query};

pub struct Replay<'a> {
    pub trace: &'a Trace,
    /// In place of the spec that the trace changes to.
    pub spec: Option<&'a SpecFile>,
    /// Over those of the trace.
    pub values: Assignments,
    pub site: Option<&'a str>,
    pub allows_external: bool,
}

#[derive(Debug, Default, Serialize)]
pub struct Replayed {
    /// The inputs that are not the trace's.
    pub differences: Vec<String>,
    /// Where the order was not the trace's.
    pub departures: Vec<String>,
    /// The steps that failed by themselves.
    pub failures: Vec<StepFailure>,
    /// What is wrong at its end.
    pub finding: Option<String>,
    /// Whether what went wrong in the trace has again. Null if nothing did.
    pub is_reproduced: Option<bool>,
}

impl Replay<'_> {
    /// The pilot of `controls` is `script`, or one that follows it. Each difference is also told to the
    /// observer as soon as it is known.
    pub async fn run(
        &self,
        lab: &Lab,
        script: &Script,
        controls: &Controls<'_>,
    ) -> Result<Replayed> {
        let (trace, head) = (self.trace, &self.trace.head);
        let copy = |inputs: &Inputs| trace.spec_file(inputs, &lab.library);
        let (from, to) =
            (head.from.as_ref().map(copy).transpose()?, head.to.as_ref().map(copy).transpose()?);
        let to = self.spec.or(to.as_ref());
        let optional = Values { allow_missing: true, ..Values::default() };
        let specs = from.iter().chain(to).map(|it| Ok(it.check(&optional)?.spec));
        let specs = specs.collect::<Result<Vec<_>>>()?;
        // What a cloud or a pool ran may need a whole machine.
        let recorded = head.provider.as_deref().map(|it| if it == "local" { it } else { "docker" });
        let recorded = recorded.filter(|&it| {
            let default =
                lab.config.default_site.as_ref().and_then(|site| lab.config.sites.get(site));
            default.is_none_or(|site| site.provider() != it)
        });
        let config =
            lab.setting(&Vec::from_iter(&specs), self.site.or(recorded), self.allows_external)?;

        let mut replayed = Replayed::default();
        let say = |text: &str| (controls.observer)(Event::Preparing(&format!("note: {text}")));
        let provider = config.sites.values().next().map(|it| it.provider());
        let moved = head.provider.as_deref().zip(provider).filter(|(was, is)| was != is);
        replayed.differences.extend(
            moved.map(|(was, is)| format!("the trace ran on `{was}`, and this runs on `{is}`")),
        );
        replayed.differences.extend(self.differences(lab)?);
        replayed.differences.iter().for_each(|it| say(it));
        lab.sweep(controls).await;

        let work = async |scratch: &Scratch| {
            if let Some((inputs, file)) = head.from.as_ref().zip(from.as_ref()) {
                (controls.observer)(Event::Preparing("Deploying what the change starts from."));
                scratch.deploy(file, &self.values_for(inputs, file)).await?;
                for (role, &count) in &inputs.scaled {
                    let (role, count) = (role.as_str(), Some(count));
                    scratch.prepare(Trigger::Asked(Request::Scale { role, count })).await?;
                }
            }
            let revision = scratch.next_revision().await;
            let environment =
                scratch.context.environment(NAME).await.or_else(|_| Environment::new(NAME))?;
            let mut is_done =
                scratch.run(self.trigger(&environment, to)?, &head.waivers, controls).await?;
            let mut plans = trace.steps.last().map_or(0, |it| it.plan).min(trace.steps.len());
            while !is_done && plans > 1 && script.upcoming().is_some() && !controls.is_halted() {
                is_done =
                    scratch.run(Trigger::Asked(Request::Commit), &head.waivers, controls).await?;
                plans -= 1;
            }
            (replayed.departures, replayed.failures) = (script.departures(), scratch.failures());
            // A removal takes its trace with it, and a change with no steps has none.
            let own = query::show_trace(&scratch.context, NAME, Some(revision)).await.ok();
            let Some(own) = own.filter(|it| it.head.revision == revision) else { return Ok(()) };
            for name in own
                .images
                .keys()
                .filter(|it| trace.images.get(*it).is_some_and(|id| *id != own.images[*it]))
            {
                replayed.differences.push(format!("the image of `{name}` is not the trace's"));
                replayed.differences.last().into_iter().for_each(|it| say(it));
            }
            let was_left =
                controls.controller.is_some_and(StepController::has_left) && !script.has_left();
            if !was_left {
                replayed.finding = scratch.trouble(&own, is_done).await?.map(|it| it.summary);
                replayed.is_reproduced = self.is_reproduced(&own, replayed.finding.is_some());
            }
            Ok(())
        };
        lab.within(&config, controls, work).await?;
        Ok(replayed)
    }

    fn trigger<'a>(
        &self,
        environment: &Environment,
        to: Option<&'a SpecFile>,
    ) -> Result<Trigger<'a>> {
        let head = &self.trace.head;
        Ok(match (head.aim.intent(&environment.model), head.to.as_ref().zip(to)) {
            (None, Some((inputs, file))) => {
                let kept = environment.latest().and_then(|it| it.spec_source.as_ref());
                let mut values = self.values_for(inputs, file);
                let declared = file.parameters();
                for name in kept
                    .into_iter()
                    .flat_map(|it| it.values.keys())
                    .filter(|it| declared.contains(*it))
                {
                    values.entry(name.clone()).or_default();
                }
                Trigger::Asked(Request::Spec(Edit { values, replace_spec: true, ..Edit::of(file) }))
            }
            (None, None) => {
                return Err(Error::Malformed("the trace has no spec. Write it again".into()));
            }
            (Some(_), _) if self.spec.is_some() => {
                return Err(Error::Refused(
                    "this trace is not of a change of spec, so --spec has no place".into(),
                ));
            }
            (Some(intent), to) => {
                let revision = to.map(|_| scalable(environment)).transpose()?;
                Trigger::Proposed(Proposal::from_revision(environment, revision, intent).into())
            }
        })
    }

    /// A parameter need be in only one of the specs.
    fn values_for(&self, inputs: &Inputs, file: &SpecFile) -> Assignments {
        let (mut values, declared) = (inputs.values.clone(), file.parameters());
        values.retain(|name, _| declared.contains(name));
        let is_last = Some(inputs) == self.trace.head.to.as_ref();
        values.extend(
            self.values.clone().into_iter().filter(|it| is_last || declared.contains(&it.0)),
        );
        values
    }

    fn differences(&self, lab: &Lab) -> Result<Vec<String>> {
        let (head, mut found) = (&self.trace.head, Vec::new());
        if head.starts_unfinished {
            found.push(
                "the trace began in the middle of another change, and this begins before that one"
                    .into(),
            );
        }
        let Some(recorded) = &head.to else { return Ok(found) };
        let secrets = recorded
            .values
            .iter()
            .filter(|it| *it.1 == PLACEHOLDER && !self.values.contains_key(it.0));
        found.extend(secrets.map(|it| {
            format!("a trace has no secrets, so `{}` is `{PLACEHOLDER}`. Give it with --set", it.0)
        }));
        let compare = |file: &SpecFile| {
            let given = self.values_for(recorded, file);
            let spec = Stateless::new(file, &Values { given, ..Values::default() }, &lab.library)?;
            Ok::<_, Error>(
                recorded
                    .differences(&Inputs::new(&spec.spec_source(), &spec.resolved.blueprint).0)
                    .join(", "),
            )
        };
        let own = self.trace.spec_file(recorded, &lab.library)?;
        let changed = compare(self.spec.unwrap_or(&own))?;
        found.extend(
            (!changed.is_empty())
                .then(|| format!("these inputs differ from the trace's: {changed}")),
        );
        let name = &recorded.name;
        if self.spec.is_none()
            && Path::new(name).is_file()
            && let Ok(edited) = SpecFile::read(Path::new(name)).and_then(|it| compare(&it))
            && edited != changed
        {
            found.push(format!(
                "{name} now differs from the trace's copy ({edited}). This runs the copy; to run the file, add --spec {name}"
            ));
        }
        Ok(found)
    }

    fn is_reproduced(&self, own: &Trace, has_finding: bool) -> Option<bool> {
        let failed = |trace: &'_ Trace| {
            let before_faults = trace.steps.iter().take_while(|it| !it.outcome.is_fault());
            before_faults
                .filter(|it| it.outcome == Outcome::Failed)
                .map(|it| it.step.clone())
                .collect::<Vec<_>>()
        };
        match failed(self.trace).first() {
            Some(step) => Some(failed(own).iter().any(|it| it.matches(step))),
            None => self.trace.finding.as_ref().map(|_| has_finding),
        }
    }
}
