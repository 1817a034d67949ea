//! The commands that plan or run a change.

use std::io::{IsTerminal, Write};
use std::path::Path;

use ancor_conductor::event::Event;
use ancor_conductor::executor::Controls;
use ancor_conductor::operations::{Change, Edit, Request, Staging};
use ancor_conductor::source::SpecFile;
use ancor_conductor::{Error, Result};
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use super::{Context, Status, inspect, plan_text};
use crate::arguments::{Confirm, PlanOptions, RunOptions, SpecOptions};
use crate::output;
use crate::progress::Progress;

impl Context {
    pub async fn plan(
        &self,
        spec: &SpecOptions,
        options: &PlanOptions,
        out: Option<&Path>,
        detailed: bool,
    ) -> Result<Status> {
        let file = SpecFile::read(&spec.spec)?;
        let change = self.stage(spec_request(&file, spec)?, options).await?;
        let report = change.report();
        out.map_or(Ok(()), |path| change.to_file().write(path))?;
        if !options.dry_run {
            change.save().await?;
        }
        super::done(self.json, json!(report), plan_text::render(&report))?;
        if !options.dry_run && !report.steps.is_empty() && !self.json {
            output::tell("Run it with: ancor environment commit");
        }
        Ok(if detailed && !report.steps.is_empty() { 3 } else { 0 })
    }

    pub async fn up(
        &self,
        spec: &SpecOptions,
        confirm: &Confirm,
        options: &RunOptions,
    ) -> Result<Status> {
        let file = SpecFile::read(&spec.spec)?;
        self.change(spec_request(&file, spec)?, Some(confirm), options).await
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
        let change = self.stage(request, &options.plan).await?;
        let report = change.report();
        let text = plan_text::render(&report);
        if options.plan.dry_run {
            return super::done(self.json, json!(report), text);
        }
        if self.json {
            output::tell(text)
        } else {
            output::say(text)
        }
        if confirm.is_some_and(|it| !it.yes) && !report.steps.is_empty() {
            ask(if is_removal { "Remove it, with all its data?" } else { "Go ahead?" })?;
        }
        run(change, options).await?;

        let endpoints = match self.conductor.outlook(&self.environment).await {
            Err(Error::NotFound { .. }) => None,
            outlook => Some(outlook?.endpoints()),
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

    async fn stage(&self, request: Request<'_>, options: &PlanOptions) -> Result<Change<'_>> {
        let staging = Staging { waivers: options.waivers(), dry_run: options.dry_run };
        let change = self.conductor.stage(&self.environment, request, &staging).await?;
        output::diagnostics(change.warnings());
        Ok(change)
    }
}

fn spec_request<'a>(file: &'a SpecFile, options: &'a SpecOptions) -> Result<Request<'a>> {
    let SpecOptions { replace_spec, update_library, .. } = *options;
    let (values, site) = (options.values.assignments()?, options.site.as_deref());
    Ok(Request::Spec(Edit { file, values, site, replace_spec, update_library }))
}

fn ask(question: &str) -> Result<()> {
    let refused = |why: &str| Err(Error::Refused(format!("nothing was changed: {why}")));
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

/// The first Ctrl-C lets the running steps finish. The second leaves at once, which the journal allows.
async fn run(change: Change<'_>, options: &RunOptions) -> Result<()> {
    let progress = Progress::new();
    let (halt, halted) = watch::channel(false);
    let observer = &|event: Event| progress.show(event);
    let controls = Controls {
        parallelism: options.parallelism.get(),
        retries: options.retries,
        observer,
        halt: halted,
    };
    let mut interrupts =
        signal(SignalKind::interrupt()).map_err(Error::io("listen for", "Ctrl-C"))?;
    let interrupted = async {
        interrupts.recv().await;
        progress
            .line("Stopping after the steps that are running. Press Ctrl-C again to leave now.");
        halt.send_replace(true);
        interrupts.recv().await;
        Err(Error::Refused("interrupted. `ancor environment commit` goes on from here".into()))
    };
    tokio::select! {
        outcome = change.run(&controls) => outcome,
        outcome = interrupted => outcome,
    }
}
