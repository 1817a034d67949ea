//! The console's commands, and how they are parsed.

use std::collections::BTreeSet;
use std::fmt;

use ancor_compiler::diagnostic::suggest;
use ancor_compiler::name::InstanceId;
use ancor_compiler::plan::StepId;
use ancor_compiler::system::Phase;
use ancor_conductor::executor::{Position, Status};
use ancor_conductor::state::trace::Label;
use ancor_conductor::{Error, Result};

use super::error::ConsoleError;

/// Each command, its arguments, and what it does.
pub const HELP: [(&str, &str, &str); 14] = [
    ("step", "[N]", "Run every enabled step to its end, N times. Also `s`"),
    ("continue", "", "Continue until a breakpoint, a failure or the end. Also `c`"),
    ("run", "STEP...", "Run only these: numbers from `steps`, or words as for `break`"),
    ("fail", "STEP", "Fail an enabled step, without running it"),
    ("kill", "INSTANCE", "Destroy an instance's machine without updating the model"),
    ("break", "[WORD...]", "Stop before steps with this role, instance and kind. Alone, list them"),
    ("delete", "N", "Drop a breakpoint"),
    ("steps", "", "List the steps that are enabled, running, failed or waiting, and on what"),
    ("instances", "", "List every instance's stage"),
    ("data", "INSTANCE [KEY]", "Print an instance's data. Dots select nested keys"),
    ("logs", "INSTANCE", "Print the end of an instance's log"),
    ("exec", "INSTANCE LINE", "Run a shell command on an instance"),
    ("help", "", "Print this"),
    ("quit", "", "Leave. So does the end of the input"),
];

pub enum Command {
    Nothing,
    Step(usize),
    Continue,
    Run(Vec<StepId>),
    Fail(StepId),
    Kill(InstanceId),
    Break(Breakpoint),
    Breakpoints,
    Delete(usize),
    Inspect(Query),
    Quit,
}

/// A command that only prints something.
pub enum Query {
    Steps,
    Instances,
    Data(String, Option<String>),
    Logs(String),
    Exec(String, String),
    Help,
}

/// A step matches if each word is its role, its instance or its kind. The prefix `role=`,
/// `instance=` or `kind=` restricts a word to one of these.
pub struct Breakpoint(Vec<String>);

impl Command {
    pub fn parse(line: &str, position: &Position) -> Result<Self> {
        let words: Vec<_> = line.split_whitespace().collect();
        let number = |word: &str| word.parse().map_err(|_| ConsoleError::NotANumber(word.into()));
        Ok(match words[..] {
            [] => Self::Nothing,
            [first, ..] if first.starts_with('#') => Self::Nothing,
            ["step" | "s"] => Self::Step(1),
            ["step" | "s", count] => Self::Step(number(count)?),
            ["continue" | "c"] => Self::Continue,
            ["run", _, ..] => Self::Run(enabled(&words[1..], position)?),
            ["fail", _, ..] => match enabled(&words[1..], position)?[..] {
                [id] => Self::Fail(id),
                ref ids => return Err(ConsoleError::AmbiguousStep(ids.into()).into()),
            },
            ["kill", name] => Self::Kill(killable_instance(name, position)?),
            ["break" | "b"] => Self::Breakpoints,
            ["break" | "b", ..] => Self::Break(Breakpoint::parse(&words[1..], position)?),
            ["delete", which] => Self::Delete(number(which)?),
            ["steps"] => Self::Inspect(Query::Steps),
            ["instances"] => Self::Inspect(Query::Instances),
            ["data", name] => Self::Inspect(Query::Data(name.into(), None)),
            ["data", name, key] => Self::Inspect(Query::Data(name.into(), Some(key.into()))),
            ["logs", name] => Self::Inspect(Query::Logs(name.into())),
            ["exec", name, _, ..] => {
                let rest =
                    line.trim_start()["exec".len()..].trim_start()[name.len()..].trim_start();
                Self::Inspect(Query::Exec(name.into(), rest.into()))
            }
            ["help" | "?"] => Self::Inspect(Query::Help),
            ["quit" | "q" | "exit"] => Self::Quit,
            [first, ..] => {
                if let Some(&(name, arguments, _)) = HELP.iter().find(|it| it.0 == first) {
                    return Err(ConsoleError::Usage { name, arguments }.into());
                }
                let help = suggest(first, HELP.map(|it| it.0));
                return Err(Error::NotFound { kind: "command", name: first.into(), help });
            }
        })
    }
}

fn enabled(words: &[&str], position: &Position) -> Result<Vec<StepId>> {
    let count = position.labels.len();
    let (is_numbered, matching): (_, BTreeSet<StepId>) =
        match words.iter().map(|it| it.parse()).collect() {
            Ok(numbers) => (true, numbers),
            Err(_) => {
                let pattern = Breakpoint::parse(words, position)?;
                (false, (0..count).filter(|&id| pattern.matches(&position.labels[id])).collect())
            }
        };
    let is_enabled = |&id: &StepId| id < count && position.status(id) == Status::Waiting(0);
    let chosen: Vec<_> = matching.iter().copied().filter(is_enabled).collect();
    if !chosen.is_empty() && (!is_numbered || chosen.len() == matching.len()) {
        return Ok(chosen);
    }
    let is_waiting = |id: StepId| id < count && matches!(position.status(id), Status::Waiting(1..));
    let Some(id) = matching.into_iter().find(|&id| is_waiting(id)) else {
        return Err(ConsoleError::NoEnabledStep(words.join(" ")).into());
    };
    let describe = |id: StepId| format!("{id} ({})", position.labels[id]);
    let awaited = position.awaited_by(id).into_iter().map(describe).collect();
    Err(ConsoleError::StepIsWaiting { step: describe(id), awaited }.into())
}

fn killable_instance(name: &str, position: &Position) -> Result<InstanceId> {
    let (instance, model) = (position.instance(name)?, &position.environment.model);
    let has_only_copy =
        model.build_of(instance).options.stateful && instance.placement.volumes.is_empty();
    let error = match instance.phase {
        _ if instance.placement.site.is_external() => ConsoleError::External(name.into()),
        Phase::Planned => ConsoleError::NoMachine(name.into()),
        _ if has_only_copy && instance.has_served => ConsoleError::WouldLoseData(name.into()),
        _ => return Ok(instance.placement.id.clone()),
    };
    Err(error.into())
}

impl Breakpoint {
    fn parse(words: &[&str], position: &Position) -> Result<Self> {
        let steps = || {
            position.labels.iter().zip(0..).filter(|it| position.has_effect(it.1)).map(|it| it.0)
        };
        let breakpoint = Self(words.iter().map(|&it| it.into()).collect());
        match words.iter().find(|word| !steps().any(|it| has(it, word))) {
            Some(word) => {
                let known: BTreeSet<_> = steps().flat_map(names).map(|it| it.1).collect();
                let help = suggest(word.rsplit('=').next().unwrap_or(word), known);
                let name = word.to_string();
                Err(Error::NotFound { kind: "step in this plan with", name, help })
            }
            None if steps().any(|it| breakpoint.matches(it)) => Ok(breakpoint),
            None => Err(ConsoleError::NoMatchingStep(breakpoint.to_string()).into()),
        }
    }

    pub fn matches(&self, step: &Label) -> bool {
        self.0.iter().all(|word| has(step, word))
    }
}

fn has(step: &Label, word: &str) -> bool {
    let (key, value) = word.split_once('=').map_or((None, word), |it| (Some(it.0), it.1));
    names(step).any(|it| it.1 == value && key.is_none_or(|key| key == it.0))
}

fn names(step: &Label) -> impl Iterator<Item = (&'static str, &str)> {
    let role = step.subject.split('/').next().unwrap_or_default();
    let instance = step.instance.iter().flat_map(|name| [name.as_str(), &step.subject]);
    let instance = instance.map(|name| ("instance", name));
    [("kind", step.kind.as_str()), ("role", role)].into_iter().chain(instance)
}

impl fmt::Display for Breakpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.join(" "))
    }
}
