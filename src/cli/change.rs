//! The commands that plan or run a change.

use std::fs::File;
use std::io::{BufRead, BufReader, IsTerminal, Write};
use std::path::Path;

use ancor_conductor::change::{Edit, Request, StageOptions};
use ancor_conductor::executor::Controls;
use ancor_conductor::plan_report::PlanReport;
use ancor_conductor::source::SpecFile;
use ancor_conductor::state::plan_file::PlanFile;
use ancor_conductor::{Error, Result};
use ancor_sites::files;
use serde_json::json;

use super::error::CliError;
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
        let (edit, mut dry_run) = (edit(&file, spec)?, options.dry_run);
        let plan = async |dry_run| {
            let options = StageOptions { dry_run, ..options.stage_options() };
            self.backend.plan(&self.environment, edit.clone(), options, out.is_some()).await
        };
        let planned = match plan(dry_run).await {
            // A token with only the `plan` scope may write a plan file, but not store the plan.
            Err(Error::Forbidden(_)) if out.is_some() && !dry_run => {
                dry_run = true;
                plan(dry_run).await?
            }
            planned => planned.inspect_err(|error| self.show_refused_plan(error))?,
        };
        let Planned { report, findings, file, .. } = planned;
        output::diagnostics(&findings.into_diagnostics());
        if let Some((path, file)) = out.zip(file) {
            // The file is private because it holds the spec's data and parameters.
            files::replace(path, &file.0, 0o600)?;
        }
        done(self.json, &report, plan_text::render(&report))?;
        let hint = "Run it with: ancor environment commit";
        match out {
            _ if report.steps.is_empty() || self.json => {}
            Some(path) => output::eprint(format_args!("{hint} --plan {}", path.display())),
            None if dry_run => {}
            None => output::eprint(hint),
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
        let staleness = match &shown.stale {
            Some(why) => format!("A commit would be refused: {why}."),
            None => "It is not stale.".into(),
        };
        let (plan, at) = (plan_text::render(&shown.report), shown.planned_at);
        done(self.json, &shown, format!("{plan}\n\nPlanned at {at:.0}. {staleness}"))
    }

    /// Prints the plan that a waiver would allow, so that the user can judge it before giving one.
    pub fn show_refused_plan(&self, error: &Error) {
        match error {
            Error::NeedsWaiver { plan, .. } if self.json => output::json(plan),
            Error::NeedsWaiver { plan, .. } => output::print(plan_text::render(plan)),
            _ => {}
        }
    }

    pub async fn up(&self, spec: &SpecOptions, ask: &Confirm, run: &RunOptions) -> Result<Status> {
        let file = SpecFile::read(&spec.spec)?;
        self.change(Request::Spec(edit(&file, spec)?), Some(ask), run).await
    }

    pub async fn down(&self, confirm: &Confirm, options: &RunOptions) -> Result<Status> {
        self.change(Request::RemoveEnvironment, Some(confirm), options).await
    }

    /// Shows the plan, asks for confirmation if needed, and runs the plan unless this is a dry run.
    pub async fn run_change(
        &self,
        request: Request<'_>,
        confirm: Option<&Confirm>,
        options: &RunOptions,
    ) -> Result<PlanReport> {
        let question = match request {
            Request::RemoveEnvironment => "Remove it, with all data that is not in a volume?",
            Request::Restore { .. } => "Replace the data with that of the backup?",
            _ => "Go ahead?",
        };
        let asks = confirm.is_some_and(|it| !it.yes);
        let staged = self.backend.stage(&self.environment, request, options, asks).await;
        let (Planned { report, findings, .. }, change) =
            staged.inspect_err(|error| self.show_refused_plan(error))?;
        output::diagnostics(&findings.into_diagnostics());
        let text = plan_text::render(&report);
        if options.plan.dry_run {
            return done(self.json, &report, text).map(|_| report);
        }
        match self.json {
            true => output::eprint(text),
            false => output::print(text),
        }
        if asks && !report.steps.is_empty() {
            // Use a plain thread, because a runtime waits for its blocking tasks when it ends.
            let (answer, answered) = tokio::sync::oneshot::channel();
            std::thread::spawn(move || answer.send(ask(question)));
            tokio::select! {
                Ok(answer) = answered => answer?,
                error = Box::pin(change.wait_for_withdrawal_request()) => {
                    output::eprint("");
                    return Err(error);
                }
            }
        }
        let work = async |controls: Controls<'_>| change.run(&options.apply_to(controls)).await;
        interrupt::guard(Work::Change, Progress::new(), work).await.map(|()| report)
    }

    /// Like [`Self::run_change`], and then prints the endpoints.
    pub async fn change(
        &self,
        request: Request<'_>,
        confirm: Option<&Confirm>,
        options: &RunOptions,
    ) -> Result<Status> {
        let is_removal = matches!(request, Request::RemoveEnvironment);
        let report = self.run_change(request, confirm, options).await?;
        if options.plan.dry_run {
            return Ok(0);
        }
        let endpoints = match is_removal {
            true => None,
            false => match self.call::<ShowEnvironment>(self.slug()).await {
                Err(Error::NotFound { .. }) => None,
                Ok(detail) if detail.summary.state == "removed" => None,
                detail => Some(detail?.endpoints),
            },
        };
        if self.json {
            let mut result = json!(report);
            result["endpoints"] = json!(endpoints.unwrap_or_default());
            output::json(&result);
        } else if let Some(endpoints) = endpoints {
            inspect::print_endpoints(&endpoints);
        } else {
            output::print(format_args!("Removed the environment {}.", self.environment));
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
    let mut terminal: Box<dyn BufRead> = if std::io::stdin().is_terminal() {
        Box::new(std::io::stdin().lock())
    } else if super::value_files::has_read_stdin() {
        Box::new(BufReader::new(File::open("/dev/tty").map_err(|_| CliError::NoTerminal)?))
    } else {
        return Err(CliError::NoTerminal.into());
    };
    let _ = write!(std::io::stderr(), "\n{question} [y/N] ");
    let mut answer = String::new();
    terminal.read_line(&mut answer).map_err(Error::io("read", "the terminal"))?;
    match answer.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(CliError::Declined.into()),
    }
}
