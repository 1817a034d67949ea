//! A trace records the steps that a commit ran, in order, with everything needed to replay them.

mod inputs;
mod log;
mod timeline;

use std::collections::BTreeMap;
use std::fmt;

use ancor_compiler::bundle::Bundle;
use ancor_compiler::name::Digest;
use ancor_compiler::plan::{Action, Plan, Waivers};
use ancor_compiler::system::{Instance, SystemModel};
use ancor_compiler::yaml;
use ancor_sites::files;
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::environment::{Environment, Revision};
use super::error::StateError;
use crate::{Error, Result};
pub use inputs::{Inputs, TracedIntent};
pub(crate) use log::{HEAD, Log, MARKS, append, heads, steps};

const FORMAT: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Trace {
    /// The version of this format.
    pub ancor_trace: u32,
    #[serde(flatten)]
    pub head: Head,
    /// The problem that `debug explore` found in this trace.
    #[serde(default)]
    pub finding: Option<String>,
    /// The images that instances were created from.
    pub images: BTreeMap<String, String>,
    /// The steps, in the order in which they ended.
    pub steps: Vec<Entry>,
    /// The specs and their files by digest, each as a tar archive in base64.
    #[schema(value_type = BTreeMap<String, String>)]
    contents: BTreeMap<Digest, String>,
}

/// The facts about a change that are known before its first step.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = TraceHead)]
pub struct Head {
    pub environment: String,
    /// The revision of the change's first plan.
    pub revision: u64,
    pub began_at: Timestamp,
    /// The provider of the environment's own site. A simulation has none.
    pub provider: Option<String>,
    #[schema(value_type = Object)]
    pub aim: TracedIntent,
    pub waivers: Waivers,
    /// Whether the change began during an unfinished change, so that `from` is not its exact start.
    pub starts_unfinished: bool,
    pub from: Option<Inputs>,
    pub to: Option<Inputs>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = TraceEntry)]
pub struct Entry {
    /// The plan's number, from 1. Each retry and each resumed commit has the next number.
    pub plan: usize,
    /// Counts from 1. The steps of one macrostep were all running when the first of them ended.
    pub macrostep: usize,
    #[serde(flatten)]
    pub step: Label,
    pub outcome: Outcome,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// The time in seconds since the change began to run. A simulation counts macrosteps.
    pub began: f64,
    pub ended: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = TraceLabel)]
pub struct Label {
    /// The kind of step, or `kill`.
    pub kind: String,
    /// A role, a site, or an instance as `app/2` (`app/2-old` if it is leaving). Unlike an
    /// instance's name, the subject is the same in every environment.
    pub subject: String,
    pub instance: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = TraceOutcome)]
pub enum Outcome {
    Done,
    Failed,
    /// The debugger failed the step.
    Injected,
    /// The debugger destroyed the instance.
    Killed,
    /// The conductor died before it learned how the step ended.
    Lost,
    /// The conductor died after it journalled the step, but before the step had any effect.
    Unsent,
}

impl Trace {
    /// `bundle` looks up each digest in [`Head::contents`].
    pub(crate) fn new<'a>(
        head: Head,
        images: BTreeMap<String, String>,
        steps: Vec<Entry>,
        bundle: impl Fn(&Digest) -> Option<&'a Bundle>,
    ) -> Result<Self> {
        let mut contents = BTreeMap::new();
        for (digest, bundle) in head.contents().filter_map(|it| Some((it, bundle(it)?))) {
            let archive = files::to_tar(bundle).map_err(Error::io("pack", "the trace"))?;
            contents.insert(digest.clone(), BASE64_STANDARD.encode(archive));
        }
        Ok(Self { ancor_trace: FORMAT, head, finding: None, images, steps, contents })
    }

    pub fn from_bytes(name: &str, bytes: &[u8]) -> Result<Self> {
        let invalid = |cause| StateError::InvalidTrace { file: name.into(), cause };
        let text = yaml::decode(name, bytes).map_err(|it| invalid(it.message.into()))?;
        let trace: Self = serde_json::from_str(text.text()).map_err(|it| invalid(it.into()))?;
        match trace.ancor_trace {
            FORMAT => Ok(trace),
            format => Err(StateError::TraceFormat { file: name.into(), format }.into()),
        }
    }

    pub(crate) fn with_finding(self, finding: &str) -> Self {
        Self { finding: Some(finding.into()), ..self }
    }

    pub fn to_text(&self) -> String {
        serde_json::to_string_pretty(self).unwrap_or_default() + "\n"
    }

    pub fn macrosteps(&self) -> usize {
        self.steps.last().map_or(0, |it| it.macrostep)
    }

    fn content(&self, digest: &Digest) -> Result<Bundle> {
        let archive = self.contents.get(digest).and_then(|it| BASE64_STANDARD.decode(it).ok());
        let bundle = archive.and_then(|it| files::from_tar(&it).ok());
        let intact = bundle.filter(|it| it.digest() == *digest);
        Ok(intact.ok_or_else(|| StateError::DamagedTrace { digest: digest.clone() })?)
    }
}

impl Head {
    /// Describes the change to `revision`, and adds the texts of both specs to `bundles`.
    pub(crate) fn new(
        environment: &Environment,
        revision: &Revision,
        intent: TracedIntent,
        bundles: &mut BTreeMap<Digest, Bundle>,
    ) -> Self {
        let mut keep = |revision: &Revision| {
            let (inputs, text) = Inputs::of(revision)?;
            bundles.insert(inputs.spec.clone(), text);
            Some(inputs)
        };
        Self {
            environment: environment.name.clone(),
            revision: environment.header.revision + 1,
            began_at: Timestamp::now(),
            provider: None,
            aim: intent,
            waivers: revision.waivers.clone(),
            starts_unfinished: environment.active.is_some(),
            from: environment.committed.as_ref().and_then(&mut keep),
            to: keep(revision),
        }
    }

    /// The bundles that the store must keep for this trace.
    pub(crate) fn contents(&self) -> impl Iterator<Item = &Digest> {
        self.from.iter().chain(&self.to).flat_map(|it| it.files.values().chain([&it.spec]))
    }
}

impl Label {
    /// Returns a label for each step. `model` must have adopted the plan's target.
    pub(crate) fn all(model: &SystemModel, plan: &Plan) -> Vec<Self> {
        let label = |action: &Action| {
            let instance = action.instance().and_then(|id| model.instances.get(id));
            let subject = match action {
                Action::CreateNetwork { site, .. } | Action::RemoveNetwork { site, .. } => {
                    Some(site.to_string())
                }
                _ => instance.map(Self::slot).or(action.role().map(ToString::to_string)),
            };
            Self {
                kind: action.kind().into(),
                subject: subject.unwrap_or_default(),
                instance: instance.map(|it| it.placement.name.clone()),
            }
        };
        plan.steps.iter().map(|it| label(&it.action)).collect()
    }

    pub(crate) fn of_kill(instance: &Instance) -> Self {
        let name = Some(instance.placement.name.clone());
        Self { kind: "kill".into(), subject: Self::slot(instance), instance: name }
    }

    pub fn slot(instance: &Instance) -> String {
        let (it, age) = (&instance.placement, if instance.leaving { "-old" } else { "" });
        format!("{}/{}{age}", it.role, it.index)
    }

    /// Whether `other` is the same step in another environment, which may be at another site.
    pub fn matches(&self, other: &Label) -> bool {
        self.kind == other.kind
            && (self.subject == other.subject || self.kind.ends_with("_network"))
    }
}

impl Outcome {
    pub fn is_fault(self) -> bool {
        !matches!(self, Self::Done | Self::Failed)
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{} {}", self.kind, self.subject))
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let step = &self.step;
        match self.outcome {
            Outcome::Done => write!(f, "{step}"),
            Outcome::Failed => write!(f, "{step} fails: {}", self.error.as_deref().unwrap_or("?")),
            Outcome::Injected => write!(f, "{step} is made to fail"),
            Outcome::Killed => write!(f, "{} dies", step.subject),
            Outcome::Lost => write!(f, "the conductor crashes during {step}"),
            Outcome::Unsent => write!(f, "the conductor crashes just before {step}"),
        }
    }
}
