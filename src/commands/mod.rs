//! From a parsed command to the conductor's operation, and from its result to output.

mod change;
mod graph;
mod inspect;
mod plan_text;
mod spec;
mod values;

use std::path::PathBuf;

use ancor_conductor::operations::{Conductor, Request};
use ancor_conductor::plan_file::PlanFile;
use ancor_conductor::provider::{Declared, relay};
use ancor_conductor::{Error, Result};
use serde_json::json;

use crate::arguments::{
    Arguments, Command, EnvironmentCommand, Global, InstanceCommand, ListCommand, RoleCommand,
};
use crate::{bundled, output};

/// A process's exit status.
type Status = i32;

/// What the commands that have state share.
struct Context {
    conductor: Conductor,
    environment: String,
    json: bool,
}

pub async fn run(Arguments { global, command }: Arguments) -> Result<Status> {
    let open = || Context::open(&global);
    match command {
        Command::Init { example, dir } => spec::init(&example, &dir, global.json),
        Command::Check { specs, format, values } => {
            spec::check(&specs, format, &values, global.json)
        }
        Command::Compile { spec, out, values } => spec::compile(&spec, &out, &values, &global),
        Command::Diff { old, new, values } => spec::diff(&old, &new, &values, &global),
        Command::Graph { spec, format, show, values } => {
            graph::draw(spec.as_deref(), format, show, &values, &global).await
        }
        Command::Up { spec, confirm, run } => open()?.up(&spec, &confirm, &run).await,
        Command::Down { confirm, run } => open()?.down(&confirm, &run).await,
        Command::Environment(command) => environment(open()?, command).await,
        Command::Goal(ListCommand::List) => open()?.list_goals().await,
        Command::Task(ListCommand::List) => open()?.list_tasks().await,
        Command::Role(RoleCommand::List) => open()?.list_roles().await,
        Command::Role(RoleCommand::Scale { role, count, run, .. }) => {
            open()?.change(Request::Scale { role: &role, count }, None, &run).await
        }
        Command::Instance(command) => instance(open()?, command).await,
        Command::Hiera { name, key } => open()?.hiera(&name, key.as_deref()).await,
        Command::Doctor => open()?.doctor().await,
        Command::Relay { orders } => {
            relay::serve(&orders).await.map(|()| 0).map_err(Error::io("follow", &orders))
        }
        Command::Version => {
            let version = env!("CARGO_PKG_VERSION");
            done(global.json, json!({ "version": version }), format!("ancor {version}"))
        }
    }
}

async fn environment(mut context: Context, command: EnvironmentCommand) -> Result<Status> {
    match command {
        EnvironmentCommand::Plan { spec, plan, out, detailed_exitcode } => {
            context.plan(&spec, &plan, out.as_deref(), detailed_exitcode).await
        }
        EnvironmentCommand::Commit { file, run } => {
            let file = file.as_deref().map(PlanFile::read).transpose()?;
            context
                .change(file.map_or(Request::Commit, |it| Request::Planned(it.into())), None, &run)
                .await
        }
        EnvironmentCommand::List => context.list_environments().await,
        EnvironmentCommand::Show { name } => {
            context.environment = name.unwrap_or(context.environment);
            context.show_environment().await
        }
        EnvironmentCommand::History => context.history().await,
        EnvironmentCommand::Rollback { revision, run } => {
            context.change(Request::Rollback { revision }, None, &run).await
        }
        EnvironmentCommand::Protect { name, off } => {
            context.conductor.protect(&name, !off).await?;
            let summary = context.conductor.outlook(&name).await?.summary();
            let state = if off { "not protected" } else { "protected" };
            done(context.json, json!(summary), format!("The environment {name} is {state}."))
        }
        EnvironmentCommand::Add { name } => {
            context.conductor.add_environment(&name).await?;
            let added = context.conductor.outlook(&name).await?.summary();
            done(context.json, json!(added), format!("Added the environment {name}."))
        }
        EnvironmentCommand::Remove { name, confirm, run } => {
            Context { environment: name, ..context }.down(&confirm, &run).await
        }
    }
}

async fn instance(context: Context, command: InstanceCommand) -> Result<Status> {
    match command {
        InstanceCommand::List { role } => context.list_instances(role.as_deref()).await,
        InstanceCommand::Add { role, run } => {
            context.change(Request::AddInstance { role: &role }, None, &run).await
        }
        InstanceCommand::Remove { name, run } => {
            context.change(Request::RemoveInstance { name: &name }, None, &run).await
        }
        InstanceCommand::Replace { name, run } => {
            context.change(Request::ReplaceInstance { name: &name }, None, &run).await
        }
        InstanceCommand::ReplaceAll { role, run } => {
            context.change(Request::ReplaceAll { role: &role }, None, &run).await
        }
        InstanceCommand::Logs { name, lines, follow } => context.logs(&name, lines, follow).await,
        InstanceCommand::Exec { name, command } => context.exec(&name, &command).await,
    }
}

impl Context {
    fn open(global: &Global) -> Result<Self> {
        let named = std::env::var_os("ANCOR_HOME").filter(|home| !home.is_empty());
        let home = named.map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".ancor")));
        let home = home.ok_or(Error::Refused("there is no home folder; set ANCOR_HOME".into()))?;
        let relay =
            std::env::current_exe().map(|it| vec![it.into(), "relay".into()]).unwrap_or_default();
        let conductor = Conductor::open(
            &home,
            global.config.as_deref(),
            bundled::library(),
            Declared { relay },
        )?;
        Ok(Self { conductor, environment: global.environment.clone(), json: global.json })
    }
}

/// Prints a short result in the form that was asked for.
fn done(as_json: bool, json: serde_json::Value, text: String) -> Result<Status> {
    if as_json {
        output::json(&json)
    } else {
        output::say(text)
    }
    Ok(0)
}
