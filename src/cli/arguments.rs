//! The commands and their options. The doc comments here are the text of `--help`.

use std::path::PathBuf;

use clap::{Parser, Subcommand};

use super::backup::BackupCommand;
use super::debug::DebugCommand;
use super::environment::EnvironmentCommand;
use super::graph::GraphArguments;
use super::host::HostCommand;
use super::import::ImportCommand;
use super::instance::InstanceCommand;
use super::job::JobCommand;
use super::options::{
    CommitArguments, Confirm, Global, Hierarchy, PlanArguments, Reveal, RunOptions, SpecOptions,
    ValueOptions,
};
use super::role::RoleCommand;
use super::secret::SecretCommand;
use super::spec::Format;
use super::state::StateCommand;
use super::template::TemplateCommand;
use super::token::TokenCommand;
use super::volume::VolumeCommand;
use crate::server::ServeOptions;

/// Compiles a requirement model into a running system, and changes it without dropping a request.
///
/// State is stored in ANCOR_HOME (default ~/.ancor), or in the MongoDB database that is named by
/// ANCOR_STORE or ancor.yaml.
#[derive(Parser)]
#[command(version)]
pub struct Arguments {
    #[command(flatten)]
    pub global: Global,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Write an example to edit, or the module for a Puppet master
    #[command(allow_missing_positional = true)]
    Init {
        /// quickstart, blog, compose, ecommerce, etcd, postgresql, prometheus, race or puppet-module
        #[arg(default_value = "quickstart")]
        example: String,
        dir: PathBuf,
    },
    /// Write a spec from the files of another tool
    #[command(subcommand)]
    Import(ImportCommand),
    /// Type-check and lint specs
    Check {
        #[arg(required = true, value_name = "SPEC")]
        specs: Vec<PathBuf>,
        #[arg(long, value_enum, default_value_t = Format::Text)]
        format: Format,
        #[command(flatten)]
        values: ValueOptions,
    },
    /// Write a spec's Hiera data and model, without using any stored state
    Compile {
        spec: PathBuf,
        #[command(flatten)]
        out: Hierarchy,
        #[command(flatten)]
        values: ValueOptions,
    },
    /// Print the plan that changes a deployed OLD to NEW, without using any stored state
    Diff {
        old: PathBuf,
        new: PathBuf,
        #[command(flatten)]
        values: ValueOptions,
    },
    /// Draw the roles, instances or plan of a spec, or of the environment if no spec is given
    Graph(GraphArguments),
    /// Plan a spec, and show and store the plan. Short for `environment plan`
    Plan(PlanArguments),
    /// Run the pending plan, or resume an unfinished change. Short for `environment commit`
    Commit(CommitArguments),
    /// Plan a spec, confirm, commit, and print the public endpoints
    Up {
        #[command(flatten)]
        spec: SpecOptions,
        #[command(flatten)]
        confirm: Confirm,
        #[command(flatten)]
        run: RunOptions,
    },
    /// Remove the environment and all that runs in it. Its volumes are kept
    Down {
        #[command(flatten)]
        confirm: Confirm,
        #[command(flatten)]
        run: RunOptions,
    },
    /// Run the ready checks now. Exits with 3 unless every instance is healthy
    Status,
    /// Plan, commit and manage environments
    #[command(subcommand)]
    Environment(EnvironmentCommand),
    /// List goals
    #[command(subcommand)]
    Goal(ListCommand),
    /// List, scale, restart and inspect roles
    #[command(subcommand)]
    Role(RoleCommand),
    /// List, add, remove, replace, restart and inspect instances
    #[command(subcommand)]
    Instance(InstanceCommand),
    /// List the steps of the pending plan, or of the latest change
    #[command(subcommand)]
    Task(ListCommand),
    /// Print an instance's data, or one key of it, as JSON
    Hiera {
        name: String,
        /// The key to print. Dots select nested keys, as in exports.http.port
        key: Option<String>,
        #[command(flatten)]
        secrets: Reveal,
    },
    /// Print the environment as an inventory for Ansible. Here --host names an instance
    Inventory {
        /// Print every group and host. This is the default
        #[arg(long, conflicts_with = "host")]
        list: bool,
        #[command(flatten)]
        secrets: Reveal,
    },
    /// List and rotate secrets and certificates
    #[command(subcommand)]
    Secret(SecretCommand),
    /// List volumes, and delete unattached volumes
    #[command(subcommand)]
    Volume(VolumeCommand),
    /// List and run jobs, and read their output
    #[command(subcommand)]
    Job(JobCommand),
    /// Take, list, verify and restore backups of the roles' data
    #[command(subcommand)]
    Backup(BackupCommand),
    /// List, drain and reboot the hosts of static sites
    #[command(subcommand)]
    Host(HostCommand),
    /// Classify a node for a Puppet master. Without -e, it looks in every environment
    Enc { certname: String },
    /// Step through a change, replay one, or search for the orders in which it fails
    #[command(subcommand)]
    Debug(DebugCommand),
    /// Publish specs as templates, and request environments from them
    #[command(subcommand)]
    Template(TemplateCommand),
    /// Serve the dashboard, the API and Hiera data, and supervise every environment
    Serve(ServeOptions),
    /// Create, list and revoke API tokens
    #[command(subcommand)]
    Token(TokenCommand),
    /// Back up all the state, move it between stores, or change its key
    #[command(subcommand)]
    State(StateCommand),
    /// Check this machine, the sites and the environments
    Doctor,
    /// Print the JSON Schema of ARML, for editors
    Schema,
    /// Print the script that completes commands in a shell
    Completions { shell: clap_complete::Shell },
    /// Print the man page
    Man {
        /// Write a page for each command into this folder
        #[arg(long, value_name = "DIR")]
        out: Option<PathBuf>,
    },
    /// Print the version
    Version,
    /// Serve one public address of a `local` site. ancor runs this itself
    #[command(hide = true)]
    Relay { orders: PathBuf },
}

#[derive(Subcommand)]
pub enum ListCommand {
    /// List all of them, with the pending plan taken into account
    List,
}
