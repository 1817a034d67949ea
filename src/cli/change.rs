//! The commands that plan or run a change.

use std::io::{IsTerminal, Write};
use std::path::Path;

use ancor_conductor::change::{Edit, Request, StageOptions};
use ancor_conductor::event::Event;
use ancor_conductor::executor::Controls;
use ancor_conductor::source::SpecFile;
use ancor_conductor::state::plan_file::PlanFile;
use ancor_conductor::{Error, Result};
use ancor_sites::files;
use serde_json::json;

use super::backend::Staged;
use super::interrupt::{self, Work};
use super::options::{CommitArguments, Confirm, PlanArguments, RunOptions, SpecOptions};
use super::progress::Progress;
use super::session::{Cli, Status, done};
use super::{inspect, output, plan_text};
use crate::api::operations::environments::ShowEnvironment;
use crate::api::operations::plans::{PostedPlan, ShowPendingPlan, ShowPlanFile};
use crate::api::{Bytes, Json, Planned};

impl Cli {
    pub async fn plan(&self, arguments: &PlanArguments) -> Result<Status> {
        let PlanArguments { spec, plan: options, out, detailed_exitcode } = arguments;
        let out = out.as_deref();
        let file = SpecFile::read(&spec.spec)?;
        let mut staging = options.staging();
        let plan = async |staging: &StageOptions| {
            self.backend.plan(&self.environment, edit(&file, spec)?, staging, out.is_some()).await
        };
        let planned = match plan(&staging).await {
            // A pipeline's token makes the file, and leaves alone what is pending.
            Err(Error::Forbidden(_)) if out.is_some() && !staging.dry_run => {
                staging.dry_run = true;
                plan(&staging).await?
            }
            planned => planned.inspect_err(|error| self.show_refused_plan(error))?,
        };
        let Planned { report, findings, file, .. } = planned;
        output::diagnostics(&findings.into_diagnostics());
        if let Some((path, file)) = out.zip(file) {
            // It holds the spec's data and its parameters.
            files::replace(path, &file.0, 0o600)?;
        }
        done(self.json, &report, plan_text::render(&report))?;
        match out {
            _ if report.steps.is_empty() || self.json => {}
            Some(path) => output::tell(format_args!(
                "Run it with: ancor environment commit --plan {}",
                path.display()
            )),
            None if staging.dry_run => {}
            None => output::tell("Run it with: ancor environment commit"),
        }
        Ok(if *detailed_exitcode && !report.steps.is_empty() { 3 } else { 0 })
    }

    pub async fn commit(&self, CommitArguments { file, run }: &CommitArguments) -> Result<Status> {
        let file = file.as_deref().map(read_plan).transpose()?;
        self.change(file.map_or(Request::Commit, |it| Request::Planned(it.into())), None, run).await
    }

    pub async fn show_plan(&self, file: Option<&Path>) -> Result<Status> {
        let shown = match file {
            None => self.call::<ShowPendingPlan>(self.slug()).await?,
            Some(path) => {
                let file = Bytes(read_plan(path)?.to_bytes()?);
                self.call::<ShowPlanFile>((self.slug(), Json(PostedPlan { file }))).await?
            }
        };
        let standing = match &shown.stale {
            Some(why) => format!("A commit would be refused: {why}."),
            None => "It is not stale.".into(),
        };
        let text = plan_text::render(&shown.report);
        done(self.json, &shown, format!("{text}\n\nPlanned at {:.0}. {standing}", shown.planned_at))
    }

    /// Prints the plan that a waiver would allow, so that the user can judge it before giving one.
    fn show_refused_plan(&self, error: &Error) {
        match error {
            Error::NeedsWaiver { plan, .. } if self.json => output::json(&json!(plan)),
            Error::NeedsWaiver { plan, .. } => output::say(plan_text::render(plan)),
            _ => {}
        }
    }

    pub async fn up(
        &self,
        spec: &SpecOptions,
        confirm: &Confirm,
        options: &RunOptions,
    ) -> Result<Status> {
        let file = SpecFile::read(&spec.spec)?;
        self.change(Request::Spec(edit(&file, spec)?), Some(confirm), options).await
    }

    pub async fn down(&self, confirm: &Confirm, options: &RunOptions) -> Result<Status> {
        self.change(Request::RemoveEnvironment, Some(confirm), options).await
    }

    /// Shows the plan, asks if `confirm` says so, runs it, and prints where the system answers.
    pub async fn change(
        &self,
        request: Request<'_>,
        confirm: Option<&Confirm>,
        options: &RunOptions,
    ) -> Result<Status> {
        let is_removal = matches!(request, Request::RemoveEnvironment);
        let asks = confirm.is_some_and(|it| !it.yes);
        let staged = self.backend.stage(&self.environment, request, options, asks).await;
        let (Planned { report, findings, .. }, change) =
            staged.inspect_err(|error| self.show_refused_plan(error))?;
        output::diagnostics(&findings.into_diagnostics());
        let text = plan_text::render(&report);
        if options.plan.dry_run {
            return done(self.json, report, text);
        }
        if self.json {
            output::tell(text)
        } else {
            output::say(text)
        }
        if asks && !report.steps.is_empty() {
            let question = match is_removal {
                true => "Remove it, with all data that is not in a volume?",
                false => "Go ahead?",
            };
            // The runtime would wait for a blocking task of its own at its end, and so for the answer.
            let (answer, answered) = tokio::sync::oneshot::channel();
            std::thread::spawn(move || answer.send(ask(question)));
            tokio::select! {
                Ok(answer) = answered => answer?,
                error = change.wait_for_withdrawal_request() => {
                    output::tell("");
                    return Err(error);
                }
            }
        }
        run(change, options).await?;

        let endpoints = match is_removal {
            true => None,
            false => match self.call::<ShowEnvironment>(self.slug()).await {
                Err(Error::NotFound { .. }) => None,
                shown => {
                    Some(shown?).filter(|it| it.summary.state != "removed").map(|it| it.endpoints)
                }
            },
        };
        if self.json {
            let mut result = json!(report);
            result["endpoints"] = json!(endpoints.unwrap_or_default());
            output::json(&result);
        } else if let Some(endpoints) = endpoints {
            inspect::print_endpoints(&endpoints);
        } else {
            output::say(format_args!("Removed the environment {}.", self.environment));
        }
        Ok(0)
    }
}

fn read_plan(path: &Path) -> Result<PlanFile> {
    let bytes = std::fs::read(path).map_err(Error::io("read", path))?;
    PlanFile::from_bytes(&path.to_string_lossy(), &bytes)
}

fn edit<'a>(file: &'a SpecFile, options: &'a SpecOptions) -> Result<Edit<'a>> {
    let SpecOptions { replace_spec, update_library, .. } = *options;
    let (values, site) = (options.values.assignments()?, options.site.as_deref());
    Ok(Edit { file, values, site, replace_spec, update_library })
}

pub fn ask(question: &str) -> Result<()> {
    let refused = |why: &str| Err(Error::Refused(format!("nothing was changed: {why}").into()));
    if !std::io::stdin().is_terminal() {
        return refused("there is no terminal to confirm on. Add --yes");
    }
    let _ = write!(std::io::stderr(), "\n{question} [y/N] ");
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer).map_err(Error::io("read", "the terminal"))?;
    match answer.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => refused("the answer was not yes"),
    }
}

async fn run(change: Box<dyn Staged + '_>, options: &RunOptions) -> Result<()> {
    let progress = Progress::new();
    let observer = &|event: Event| progress.show(event);
    let (parallelism, retries) = (options.parallelism.map(usize::from), options.retries);
    let work = async |halt| {
        change.run(&Controls { parallelism, retries, observer, halt, controller: None }).await
    };
    interrupt::guard(Work::Change, &progress, work).await
}
