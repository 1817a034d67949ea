//! From a parsed command to the conductor's operation, and from its result to output.

mod change;
mod console;
mod debug;
mod graph;
mod inspect;
mod interrupt;
mod plan_text;
mod reference;
mod spec;
mod supervision;
mod template;
mod upkeep;
mod values;
mod volume;

use std::path::PathBuf;

use ancor_conductor::change::Request;
use ancor_conductor::config::{Config, Key, KeySource, StoreKind};
use ancor_conductor::state::Context;
use ancor_conductor::supervisor::Instruction;
use ancor_conductor::{Error, Result};
use ancor_sites::connector::Declared;
use ancor_sites::{files, relay};
use ancor_store::SqliteStore;
use serde_json::json;

use crate::api::Version;
use crate::arguments::{
    Arguments, Command, EnvironmentCommand, Global, InstanceCommand, ListCommand, RoleCommand,
};
use crate::backend::{Backend, Client, Direct};
use crate::{bundled, output, server};

/// A process's exit status.
type Status = i32;

/// What the commands that have state share.
struct Cli {
    backend: Box<dyn Backend>,
    environment: String,
    json: bool,
}

pub async fn run(Arguments { mut global, command }: Arguments) -> Result<Status> {
    // Ansible calls an inventory with `--host NAME`.
    let host = global.host.take_if(|_| matches!(command, Command::Inventory { .. }));
    let open = || Cli::open(&global);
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
        Command::Plan(arguments) => open().await?.plan(&arguments).await,
        Command::Commit(arguments) => open().await?.commit(&arguments).await,
        Command::Up { spec, confirm, run } => open().await?.up(&spec, &confirm, &run).await,
        Command::Down { confirm, run } => open().await?.down(&confirm, &run).await,
        Command::Status => open().await?.status().await,
        Command::Role(RoleCommand::Metrics { role }) => open().await?.samples(&role).await,
        Command::Environment(command) => environment(open().await?, command).await,
        Command::Goal(ListCommand::List) => open().await?.list_goals().await,
        Command::Task(ListCommand::List) => open().await?.list_tasks().await,
        Command::Role(RoleCommand::List) => open().await?.list_roles().await,
        Command::Role(RoleCommand::Scale { role, count, run, .. }) => {
            open().await?.change(Request::Scale { role: &role, count }, None, &run).await
        }
        Command::Instance(command) => instance(open().await?, command).await,
        Command::Hiera { name, key, secrets } => {
            open().await?.hiera(&name, key.as_deref(), secrets.reveal).await
        }
        Command::Inventory { secrets, .. } => {
            open().await?.inventory(host.as_deref(), secrets.reveal).await
        }
        Command::Volume(command) => open().await?.volume(command).await,
        Command::Enc { certname } => {
            require_state(&global)?;
            open().await?.classify(global.environment.as_deref(), &certname).await
        }
        Command::Debug(command) => debug::run(command, &global).await,
        Command::Serve(options) => {
            let announce = |url: &str| {
                _ = done(global.json, json!({ "url": url }), format!("Listening on {url}"))
            };
            server::serve(context(&global).await?, &options, announce).await.map(|()| 0)
        }
        Command::Template(command) => open().await?.template(command).await,
        Command::Token(command) => open().await?.token(command, global.environment.clone()).await,
        Command::State(command) => open().await?.state(command).await,
        Command::Doctor => open().await?.doctor().await,
        Command::Relay { orders } => {
            relay::serve(&orders).await.map(|()| 0).map_err(Error::io("follow", &orders))
        }
        Command::Schema => reference::schema(),
        Command::Completions { shell } => reference::completions(shell),
        Command::Man { out } => reference::man(out.as_deref(), global.json),
        Command::Version => {
            let own = Version::own();
            done(global.json, &own, format!("ancor {}", own.version))
        }
    }
}

async fn environment(mut cli: Cli, command: EnvironmentCommand) -> Result<Status> {
    match command {
        EnvironmentCommand::Plan(arguments) => cli.plan(&arguments).await,
        EnvironmentCommand::ShowPlan { file } => cli.show_plan(file.as_deref()).await,
        EnvironmentCommand::Commit(arguments) => cli.commit(&arguments).await,
        EnvironmentCommand::Halt => {
            let Cli { backend, environment, json } = cli;
            backend.halt(&environment).await?;
            let text =
                format!("The change to {environment} stops after the steps that are running.");
            done(json, json!({ "halted": environment }), text)
        }
        EnvironmentCommand::Export { out, secrets } => {
            if secrets.reveal {
                files::create_private(&out.out)?;
            }
            let files = cli.backend.export(&cli.environment, &out.prefix, secrets.reveal).await?;
            spec::write_hierarchy(&out.out, &files, cli.json)
        }
        EnvironmentCommand::List => cli.list_environments().await,
        EnvironmentCommand::Show { name } => {
            cli.environment = name.unwrap_or(cli.environment);
            cli.show_environment().await
        }
        EnvironmentCommand::Drift => cli.drift().await,
        EnvironmentCommand::Repair { run } => cli.change(Request::Repair, None, &run).await,
        EnvironmentCommand::Decisions => cli.decisions().await,
        EnvironmentCommand::Pause => cli.instruct(Instruction::Pause).await,
        EnvironmentCommand::Resume => cli.instruct(Instruction::Resume).await,
        EnvironmentCommand::Expire { after, .. } => {
            cli.instruct(
                after.map_or(Instruction::NeverExpire, |after| Instruction::Expire { after }),
            )
            .await
        }
        EnvironmentCommand::Extend { by } => cli.instruct(Instruction::Extend { by }).await,
        EnvironmentCommand::History => cli.history().await,
        EnvironmentCommand::Rollback { revision, restore_secrets, run } => {
            cli.change(Request::Rollback { revision, restore_secrets }, None, &run).await
        }
        EnvironmentCommand::Protect { name, off } => {
            let summary = cli.backend.protect(&name, !off).await?;
            let state = if off { "not protected" } else { "protected" };
            done(cli.json, &summary, format!("The environment {name} is {state}."))
        }
        EnvironmentCommand::Add { name } => {
            let added = cli.backend.add_environment(&name).await?;
            done(cli.json, &added, format!("Added the environment {name}."))
        }
        EnvironmentCommand::Remove { name, confirm, run } => {
            Cli { environment: name, ..cli }.down(&confirm, &run).await
        }
    }
}

async fn instance(cli: Cli, command: InstanceCommand) -> Result<Status> {
    match command {
        InstanceCommand::List { role } => cli.list_instances(role.as_deref()).await,
        InstanceCommand::Add { role, run } => {
            cli.change(Request::AddInstance { role: &role }, None, &run).await
        }
        InstanceCommand::Remove { name, run } => {
            cli.change(Request::RemoveInstance { name: &name }, None, &run).await
        }
        InstanceCommand::Replace { name, run } => {
            cli.change(Request::ReplaceInstance { name: &name }, None, &run).await
        }
        InstanceCommand::ReplaceAll { role, run } => {
            cli.change(Request::ReplaceAll { role: &role }, None, &run).await
        }
        InstanceCommand::Checks { name } => cli.checks(&name).await,
        InstanceCommand::Logs { name, lines, follow } => cli.logs(&name, lines, follow).await,
        InstanceCommand::Exec { name, command } => cli.exec(&name, &command).await,
    }
}

impl Cli {
    async fn open(global: &Global) -> Result<Self> {
        let backend: Box<dyn Backend> = match global.server() {
            Some(url) => Box::new(Client::new(&url, global)?),
            None => Box::new(Direct(context(global).await?)),
        };
        Ok(Self { backend, environment: global.environment().into(), json: global.json })
    }
}

/// A master runs `enc` as its own user, whose empty home would take every node's classes away.
fn require_state(global: &Global) -> Result<()> {
    if global.server().is_some() {
        return Ok(());
    }
    match settings(global)? {
        (home, Config { store: StoreKind::Sqlite, .. }) if !SqliteStore::exists(&home) => {
            let home = home.display();
            Err(Error::Refused(
                format!(
                    "there is no state in {home}. Name a server with --server, or set ANCOR_HOME"
                )
                .into(),
            ))
        }
        _ => Ok(()),
    }
}

/// The home, and its configuration.
fn settings(global: &Global) -> Result<(PathBuf, Config)> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
    let home = variable("ANCOR_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(std::env::home_dir()?.join(".ancor")));
    let home = home.ok_or(Error::Refused("there is no home folder; set ANCOR_HOME".into()))?;
    let mut config = Config::find(&home, global.config.as_deref())?;
    if let Some(store) = variable("ANCOR_STORE") {
        let parsed = store.to_string_lossy().parse();
        config.store = parsed.map_err(|help| {
            Error::Malformed(format!("ANCOR_STORE is not a store; {help}").into())
        })?;
    }
    if let Some(key) = variable("ANCOR_SECRET_KEY") {
        config.key = KeySource::Given(Key::new(key.as_encoded_bytes(), "ANCOR_SECRET_KEY")?);
    }
    Ok((home, config))
}

async fn context(global: &Global) -> Result<Context> {
    let (home, config) = settings(global)?;
    let providers = Declared { relay: relay_command() };
    Ok(Context::open(&home, config, bundled::library(), providers)
        .await?
        .with_examples(bundled::examples()))
}

fn relay_command() -> Vec<std::ffi::OsString> {
    std::env::current_exe().map(|it| vec![it.into(), "relay".into()]).unwrap_or_default()
}

/// Prints a short result in the form that was asked for.
fn done(as_json: bool, json: impl serde::Serialize, text: String) -> Result<Status> {
    if as_json {
        output::json(&serde_json::json!(json))
    } else {
        output::say(text)
    }
    Ok(0)
}
