//! `ancor debug`: stepping through a change, reading and replaying traces, and exploring orders.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ancor_compiler::arml::Values;
use ancor_conductor::change::Request;
use ancor_conductor::debugger::{
    Exploration, Lab, Live, PlantedDefects, Replay, Script, Simulation,
};
use ancor_conductor::executor::{Controls, StepController};
use ancor_conductor::source::SpecFile;
use ancor_conductor::state::trace::{Trace, TracedIntent};
use ancor_conductor::stateless::StatelessSpec;
use ancor_conductor::{Error, Result};
use ancor_sites::files;
use clap::{Args, Subcommand};
use serde_json::json;

use super::console::Console;
use super::error::CliError;
use super::interrupt::{self, Work};
use super::options::{Global, RunOptions, ValueOptions};
use super::output::{self, cells, rows};
use super::progress::Progress;
use super::session::{Cli, Status, done, relay_command, settings};
use super::{bundled, inspect, plan_text};
use crate::api::Query;
use crate::api::operations::environments::ShowEnvironment;
use crate::api::operations::traces::{ListTraces, ShowTrace, TraceQuery};
use crate::text::{counted, joined, or_dash, time};

#[derive(Subcommand)]
pub enum DebugCommand {
    /// Run the pending plan, or an unfinished change, one macrostep at a time
    Step {
        /// Read commands from this file, and not from standard input
        #[arg(long, value_name = "FILE")]
        script: Option<PathBuf>,
        #[command(flatten)]
        run: RunOptions,
    },
    /// List the changes that have a stored trace
    Traces,
    /// Print the trace of the last change, or of a revision
    Trace {
        revision: Option<u64>,
        /// Write the trace to this file
        #[arg(long, value_name = "FILE")]
        out: Option<PathBuf>,
    },
    /// Draw a trace as SVG
    Timeline {
        /// A file, or a revision of the environment. Default: its last change
        trace: Option<PathBuf>,
    },
    /// Replay a trace's order in a scratch environment. Exits with 3 if something goes wrong
    Replay(ReplayOptions),
    /// Try the possible orders of a change's steps, with faults. Exits with 3 if a run goes wrong
    Explore(ExploreOptions),
}

#[derive(Args)]
pub struct ReplayOptions {
    /// A file, or a revision of the environment
    pub trace: PathBuf,
    /// Stop after this macrostep, and take commands as `debug step` does
    #[arg(long, value_name = "MACROSTEP")]
    pub until: Option<usize>,
    /// Read the debugger's commands from this file
    #[arg(long, value_name = "FILE")]
    pub script: Option<PathBuf>,
    /// Use this spec instead of the spec in the trace
    #[arg(long)]
    pub spec: Option<PathBuf>,
    #[command(flatten)]
    pub scratch: ScratchOptions,
    #[command(flatten)]
    pub values: ValueOptions,
}

#[derive(Args)]
pub struct ExploreOptions {
    pub spec: PathBuf,
    /// Explore the change from a deployed SPEC to this one
    #[arg(long, value_name = "SPEC")]
    pub to: Option<PathBuf>,
    /// Simulate the rotation of a deployed SPEC's secrets and certificate authority
    #[arg(long, conflicts_with_all = ["to", "live"])]
    pub rotate: bool,
    /// The most faults in one run [default: 1, or with --live 0]
    #[arg(long, value_name = "N")]
    pub faults: Option<usize>,
    /// Run the real hooks in scratch environments, and not a simulation
    #[arg(long)]
    pub live: bool,
    /// Where to write the shortest failing trace [default: the spec's name with .trace.json, here]
    #[arg(long, value_name = "FILE")]
    pub trace: Option<PathBuf>,
    /// Start no new run after this much time
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = duration)]
    pub time: Duration,
    /// The most live runs [default: 32]
    #[arg(long, value_name = "N", requires = "live")]
    pub runs: Option<usize>,
    /// How many live runs to do at once [default: the number of cores, from 2 to 8]
    #[arg(long, value_name = "N", requires = "live")]
    pub jobs: Option<NonZeroUsize>,
    /// Also simulate equivalent orders. This is practical only for a small plan
    #[arg(long, conflicts_with_all = ["live", "site"])]
    pub unreduced: bool,
    #[command(flatten)]
    pub scratch: ScratchOptions,
    #[command(flatten)]
    pub values: ValueOptions,
}

#[derive(Args)]
pub struct ScratchOptions {
    /// The `local` or `docker` site whose settings scratch environments get
    #[arg(long)]
    pub site: Option<String>,
    /// Let scratch instances have the real members of `external` roles in their data
    #[arg(long)]
    pub allow_external: bool,
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    ancor_compiler::yaml::duration::parse(text).ok_or("write it like 90s, 10m or 1h30m")
}

const LIVE_RUNS: usize = 32;

pub async fn run(command: DebugCommand, global: &Global) -> Result<Status> {
    match command {
        DebugCommand::Step { script, run } => step(script.as_deref(), &run, global).await,
        DebugCommand::Traces => list(Cli::open(global).await?).await,
        DebugCommand::Trace { revision, out } => {
            let cli = Cli::open(global).await?;
            let trace = cli.call::<ShowTrace>((cli.slug(), Query(TraceQuery { revision }))).await?;
            let Some(path) = out else {
                return done(false, json!(null), trace.to_text().trim_end().into());
            };
            write(&path, &trace)?;
            let (revision, macrosteps) = (trace.head.revision, trace.macrosteps());
            let (length, file) = (counted(macrosteps, "macrostep"), path.display());
            let text = format!("Wrote the trace of revision {revision}, with {length}, to {file}");
            let result = json!({ "trace": path, "revision": revision, "macrosteps": macrosteps });
            done(global.json, result, text)
        }
        DebugCommand::Timeline { trace } => {
            let svg = read(trace.as_deref(), global).await?.timeline();
            done(global.json, json!({ "format": "svg", "graph": svg }), svg.clone())
        }
        DebugCommand::Replay(options) => replay(&options, global).await,
        DebugCommand::Explore(options) => explore(&options, global).await,
    }
}

async fn list(cli: Cli) -> Result<Status> {
    let heads = cli.call::<ListTraces>(cli.slug()).await?;
    rows(cli.json, &heads, ["REVISION", "BEGAN", "CHANGE", "SPEC"], |it| {
        let intent = match &it.aim {
            TracedIntent::Spec => "spec".into(),
            TracedIntent::Scale { role, .. } => format!("scale {role}"),
            TracedIntent::Remove { instance } => format!("remove {instance}"),
            TracedIntent::Replace { instances } => format!("replace {}", joined(instances)),
            TracedIntent::Restart { instances } => format!("restart {}", joined(instances)),
            TracedIntent::Converge { reruns, restarts } => {
                format!("converge {}", joined(&(reruns | restarts)))
            }
            TracedIntent::Rotate { instances } => format!("rotate {}", joined(instances)),
            TracedIntent::RotateSecrets(_) => "rotate secrets".into(),
            TracedIntent::Repair { instances } => format!("repair {}", joined(instances.keys())),
            TracedIntent::Teardown => "teardown".into(),
        };
        cells![it.revision, time(it.began_at), intent, or_dash(it.to.as_ref().map(|it| &it.name))]
    });
    Ok(0)
}

/// Reads a trace from a file, or from the environment if `name` is absent or is a revision.
async fn read(name: Option<&Path>, global: &Global) -> Result<Trace> {
    let revision = name.filter(|it| !it.exists()).and_then(|it| it.to_str()?.parse().ok());
    if let Some(path) = name.filter(|_| revision.is_none()) {
        let bytes = std::fs::read(path).map_err(Error::io("read", path))?;
        return Trace::from_bytes(&path.to_string_lossy(), &bytes);
    }
    let cli = Cli::open(global).await?;
    cli.call::<ShowTrace>((cli.slug(), Query(TraceQuery { revision }))).await
}

/// The file is private because a trace holds the spec's files and parameters.
fn write(path: &Path, trace: &Trace) -> Result<()> {
    Ok(files::replace(path, trace.to_text().as_bytes(), 0o600)?)
}

async fn step(script: Option<&Path>, options: &RunOptions, global: &Global) -> Result<Status> {
    if global.server().is_some() {
        return Err(CliError::StepThroughServer.into());
    }
    let cli = Cli::open(global).await?;
    if options.plan.dry_run {
        return cli.change(Request::Commit, None, options).await;
    }
    let work = async |controls: Controls<'_>| {
        let console = Console::new(script, global.json, controls.halt.clone())?;
        let (planned, change) =
            cli.backend.stage(&cli.environment, Request::Commit, options, true).await?;
        output::eprint(plan_text::render(&planned.report));
        let controls = Controls { controller: Some(&console), ..options.apply_to(controls) };
        let outcome = change.run(&controls).await;
        console.finish().await?;
        match outcome {
            Err(Error::Unfinished { .. }) if console.has_left() => Ok(false),
            outcome => outcome.map(|()| true),
        }
    };
    let is_done = interrupt::guard(Work::Change, Progress::plain(), work).await?;
    if global.json {
        output::print(json!({ "done": is_done }));
    } else if !is_done {
        let commands = "`ancor environment commit` or `ancor debug step`";
        output::print(format_args!("The change is unfinished. Resume it with {commands}."));
    } else {
        output::print("The change is done.");
        if let Ok(shown) = cli.call::<ShowEnvironment>(cli.slug()).await {
            inspect::print_endpoints(&shown.endpoints);
        }
    }
    Ok(0)
}

fn lab(global: &Global) -> Result<Lab> {
    let (home, config) = settings(global)?;
    let home = std::path::absolute(&home).map_err(Error::io("find", &home))?;
    Ok(Lab { home, config, library: bundled::library(), relay: relay_command() })
}

async fn replay(options: &ReplayOptions, global: &Global) -> Result<Status> {
    let (trace, lab) = (read(Some(&options.trace), global).await?, lab(global)?);
    if let Some(until) = options.until.filter(|&it| it > trace.macrosteps()) {
        return Err(CliError::BeyondTrace { macrosteps: trace.macrosteps(), until }.into());
    }
    let spec = options.spec.as_deref().map(SpecFile::read).transpose()?;
    let replay = Replay {
        trace: &trace,
        spec: spec.as_ref(),
        values: options.values.assignments()?,
        site: options.scratch.site.as_deref(),
        allows_external: options.scratch.allow_external,
    };
    let script = Script::of(&trace);
    let work = async |controls: Controls<'_>| {
        let Some(until) = options.until.or(options.script.as_ref().map(|_| 0)) else {
            let controls = Controls { controller: Some(&script), ..controls };
            return replay.run(&lab, &script, &controls).await;
        };
        let console = Console::new(options.script.as_deref(), global.json, controls.halt.clone())?;
        let console = console.following(&script, until);
        let controls = Controls { controller: Some(&console), ..controls };
        let replayed = replay.run(&lab, &script, &controls).await?;
        console.finish().await.map(|()| replayed)
    };
    let replayed = interrupt::guard(Work::Scratch, Progress::plain(), work).await?;

    for departure in &replayed.departures {
        output::eprint(format_args!("note: the order differs from the trace's: {departure}"));
    }
    for failure in &replayed.failures {
        output::eprint(format_args!("\n{failure}"));
        output::quote(&failure.output);
    }
    let text = match (&replayed.finding, replayed.is_reproduced) {
        (Some(finding), Some(true)) => format!("Reproduced: {finding}"),
        (Some(finding), _) => format!("Not as in the trace: {finding}"),
        (None, Some(false)) => "Not reproduced: nothing went wrong.".into(),
        (None, _) => "Replayed, and the scratch environment is removed.".into(),
    };
    // The JSON is on one line, like the console's output that may come before it.
    output::print(if global.json { json!(replayed).to_string() } else { text });
    Ok(if replayed.finding.is_some() { 3 } else { 0 })
}

async fn explore(options: &ExploreOptions, global: &Global) -> Result<Status> {
    let spec = SpecFile::read(&options.spec)?;
    let to = options.to.as_deref().map(SpecFile::read).transpose()?;
    let (values, time) = (options.values.assignments()?, options.time);
    let faults = options.faults.unwrap_or((!options.live).into());
    let mut was_halted = false;
    let found = if options.live {
        let cores = std::thread::available_parallelism().map_or(2, usize::from).clamp(2, 8);
        let live = Live {
            spec: &spec,
            to: to.as_ref(),
            values,
            site: options.scratch.site.as_deref(),
            allows_external: options.scratch.allow_external,
            faults,
            runs: options.runs.unwrap_or(LIVE_RUNS),
            jobs: options.jobs.or(NonZeroUsize::new(cores)).unwrap_or(NonZeroUsize::MIN),
            time,
        };
        let lab = lab(global)?;
        let work = async |controls: Controls<'_>| {
            let found = live.explore(&lab, &controls).await;
            was_halted = controls.is_halted();
            found
        };
        interrupt::guard(Work::Scratch, Progress::plain(), work).await?
    } else if options.scratch.site.is_some() {
        return Err(CliError::SimulationAtSite.into());
    } else {
        let planted = PlantedDefects::default();
        let simulation = Simulation { faults, time, reduces: !options.unreduced, planted };
        let library = bundled::library();
        match &to {
            None => {
                let values = Values { given: values, ..Values::default() };
                let spec = StatelessSpec::new(&spec, &values, &library)?;
                if options.rotate {
                    simulation.explore_rotation(&spec)?
                } else {
                    simulation.explore(&spec, None)?
                }
            }
            Some(to) => {
                let [old, new] = StatelessSpec::pair(&spec, to, values, &library)?;
                simulation.explore(&old, Some(&new))?
            }
        }
    };

    let name = options.to.as_ref().unwrap_or(&options.spec).with_extension("trace.json");
    let path = options.trace.clone().unwrap_or(name.file_name().unwrap_or_default().into());
    let (mut result, written) = (json!(found), found.findings.first().map(|_| path.as_path()));
    result["trace"] = json!(written.map(Path::to_string_lossy));
    done(global.json, result, describe(&found, written))?;
    match found.findings.first() {
        Some(shortest) => write(&path, &shortest.trace).map(|()| 3),
        None => Ok(was_halted.into()),
    }
}

fn describe(found: &Exploration, trace: Option<&Path>) -> String {
    if found.steps == 0 {
        return "The change has no step, so there is nothing to explore.".into();
    }
    let mut lines = Vec::new();
    for (nth, finding) in found.findings.iter().enumerate() {
        lines.push(format!("FOUND: {}", finding.summary));
        lines.extend(finding.output.lines().map(|it| format!("  | {it}")));
        let steps = finding.steps.iter().zip(1..).filter(|_| nth == 0);
        lines.extend(steps.map(|(step, number)| format!("  {number:>3}. {step}")));
        lines.push(String::new());
    }
    for outages in Vec::from_iter(&found.outages).chunk_by(|a, b| a.goal == b.goal) {
        lines.push(format!("`{}` is down until a commit or a repair, if:", outages[0].goal));
        let lasting = |is_lasting| if is_lasting { ", and then for good" } else { "" };
        lines.extend(outages.iter().map(|it| format!("  {}{}", it.cause, lasting(it.is_lasting))));
        lines.push(String::new());
    }
    let runs = counted(found.runs as usize, "run");
    let covered = match (found.states, found.possible_runs) {
        (Some(states), _) => format!("Simulated {runs} through {states} states"),
        (None, Some(possible)) => {
            format!("Made {runs} of {possible} that differ, and one in no forced order")
        }
        (None, None) => format!("Made {runs}, and one in no forced order"),
    };
    let (steps, faults) = (counted(found.steps, "step"), counted(found.faults, "fault"));
    let limits = format!("The change has {steps}, and each run had up to {faults}.");
    lines.push(format!("{covered}, in {:.1}s. {limits}", found.seconds));
    let incomplete = "Nothing went wrong, but that is NOT everything.";
    lines.push(match trace.map(Path::display) {
        Some(path) => format!(
            "The search stopped at that failure, and so has not covered everything. See it again \
             with: ancor debug replay {path}"
        ),
        None if found.is_exhaustive => "That is everything, and nothing went wrong.".into(),
        None if found.is_live => format!("{incomplete} --runs and --time allow more."),
        None => incomplete.into(),
    });
    lines.extend(found.notes.iter().map(|it| format!("Note: {it}.")));
    lines.join("\n")
}
