//! The command line. [`run`] passes each parsed command to the module that implements it.

pub mod arguments;
mod attach;
mod backend;
mod backup;
mod bundled;
mod catalog_text;
mod change;
mod console;
mod debug;
mod environment;
mod error;
mod graph;
mod host;
mod import;
mod inspect;
mod instance;
mod interrupt;
mod job;
mod options;
pub mod output;
mod plan_text;
mod progress;
mod reference;
mod rekey;
mod role;
mod secret;
mod session;
mod spec;
mod state;
mod supervision;
mod template;
mod terminal;
mod token;
mod value_files;
mod values;
mod volume;

use ancor_conductor::{Error, Result};
use ancor_sites::relay;
use serde_json::json;

use crate::api::Version;
use crate::server;
use arguments::{Arguments, Command, ListCommand};
use session::{Cli, Status, context, done, require_state};

pub async fn run(Arguments { mut global, command }: Arguments) -> Result<Status> {
    // Ansible calls an inventory with `--host NAME`.
    let host = global.host.take_if(|_| matches!(command, Command::Inventory { .. }));
    let open = || Cli::open(&global);
    // A debug build reserves stack for the future of every arm, so the largest ones are boxed.
    match command {
        Command::Init { example, dir } => spec::init(&example, &dir, global.json),
        Command::Check { specs, format, values } => {
            spec::check(&specs, format, &values, global.json)
        }
        Command::Compile { spec, out, values } => spec::compile(&spec, &out, &values, &global),
        Command::Diff { old, new, values } => spec::diff(&old, &new, &values, &global),
        Command::Graph(arguments) => graph::draw(arguments, &global).await,
        Command::Plan(arguments) => open().await?.plan(&arguments).await,
        Command::Commit(arguments) => open().await?.commit(&arguments).await,
        Command::Up { spec, confirm, run } => open().await?.up(&spec, &confirm, &run).await,
        Command::Down { confirm, run } => open().await?.down(&confirm, &run).await,
        Command::Status => open().await?.status().await,
        Command::Environment(command) => environment::run(open().await?, command).await,
        Command::Goal(ListCommand::List) => open().await?.list_goals().await,
        Command::Task(ListCommand::List) => open().await?.list_tasks().await,
        Command::Role(command) => Box::pin(role::run(open().await?, command)).await,
        Command::Instance(command) => instance::run(open().await?, command).await,
        Command::Hiera { name, key, secrets } => {
            open().await?.hiera(&name, key.as_deref(), secrets.reveal).await
        }
        Command::Inventory { secrets, .. } => {
            open().await?.inventory(host.as_deref(), secrets.reveal).await
        }
        Command::Secret(command) => Box::pin(open().await?.secret(command)).await,
        Command::Volume(command) => open().await?.volume(command).await,
        Command::Job(command) => Box::pin(open().await?.job(command)).await,
        Command::Backup(command) => Box::pin(open().await?.backup(command)).await,
        Command::Host(command) => Box::pin(open().await?.host(command)).await,
        Command::Import(command) => Box::pin(import::run(command, global.json)).await,
        Command::Enc { certname } => {
            require_state(&global)?;
            open().await?.classify(global.environment.as_deref(), &certname).await
        }
        Command::Debug(command) => Box::pin(debug::run(command, &global)).await,
        Command::Serve(options) => {
            let announce = |url: &str| {
                _ = done(global.json, json!({ "url": url }), format!("Listening on {url}"))
            };
            let context = context(&global).await?;
            Box::pin(session::revive(&context)).await;
            server::serve(context, &options, announce).await.map(|()| 0)
        }
        Command::Template(command) => Box::pin(open().await?.template(command)).await,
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
