//! The commands and their options. The doc comments here are the text of `--help`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use ancor_compiler::plan::Waivers;
use clap::{Args, Parser, Subcommand, ValueEnum};

/// Compiles a requirement model into a running system, and changes it without dropping a request.
///
/// State lives in ANCOR_HOME (default ~/.ancor).
#[derive(Parser)]
#[command(version)]
pub struct Arguments {
    #[command(flatten)]
    pub global: Global,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Args)]
#[command(next_help_heading = "Global options")]
pub struct Global {
    /// The environment to act on
    #[arg(short, long, global = true, env = "ANCOR_ENVIRONMENT", default_value = "production")]
    pub environment: String,
    /// Print the result as JSON
    #[arg(long, global = true)]
    pub json: bool,
    /// Read this in place of ancor.yaml in ANCOR_HOME
    #[arg(long, global = true, value_name = "FILE")]
    pub config: Option<PathBuf>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Write an example to edit
    #[command(allow_missing_positional = true)]
    Init {
        /// quickstart or blog
        #[arg(default_value = "quickstart")]
        example: String,
        dir: PathBuf,
    },
    /// Type-check and lint specs
    Check {
        #[arg(required = true, value_name = "SPEC")]
        specs: Vec<PathBuf>,
        #[arg(long, value_enum, default_value_t = Format::Text)]
        format: Format,
        #[command(flatten)]
        values: ValueOptions,
    },
    /// Write a spec's Hiera data and model, with no state
    Compile {
        spec: PathBuf,
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
        #[command(flatten)]
        values: ValueOptions,
    },
    /// Print the plan from a deployed OLD to NEW, with no state
    Diff {
        old: PathBuf,
        new: PathBuf,
        #[command(flatten)]
        values: ValueOptions,
    },
    /// Draw the roles, the instances or the plan, of a spec or else of the environment
    Graph {
        spec: Option<PathBuf>,
        #[arg(long, value_enum, default_value_t = PictureFormat::Svg)]
        format: PictureFormat,
        /// Default: a spec's roles; an environment's pending plan, or else its instances
        #[arg(long, value_enum)]
        show: Option<Shown>,
        #[command(flatten)]
        values: ValueOptions,
    },
    /// Plan a spec, confirm, commit, and print the public endpoints
    Up {
        #[command(flatten)]
        spec: SpecOptions,
        #[command(flatten)]
        confirm: Confirm,
        #[command(flatten)]
        run: RunOptions,
    },
    /// Remove the environment and all that runs in it
    Down {
        #[command(flatten)]
        confirm: Confirm,
        #[command(flatten)]
        run: RunOptions,
    },
    /// Plan, commit and manage environments
    #[command(subcommand)]
    Environment(EnvironmentCommand),
    /// List goals
    #[command(subcommand)]
    Goal(ListCommand),
    /// List and scale roles
    #[command(subcommand)]
    Role(RoleCommand),
    /// List, add, remove, replace and look inside instances
    #[command(subcommand)]
    Instance(InstanceCommand),
    /// List the steps of the pending plan, or of the latest change
    #[command(subcommand)]
    Task(ListCommand),
    /// Print an instance's data, or one key of it, as JSON
    Hiera {
        name: String,
        /// Dots lead into mappings, as in exports.http.port
        key: Option<String>,
    },
    /// Check this machine, the sites and the environments
    Doctor,
    /// Print the version
    Version,
    /// Serve one public address of a `local` site. ancor runs this itself
    #[command(hide = true)]
    Relay { orders: PathBuf },
}

#[derive(Subcommand)]
pub enum EnvironmentCommand {
    /// Show and store the change that a spec calls for
    Plan {
        #[command(flatten)]
        spec: SpecOptions,
        #[command(flatten)]
        plan: PlanOptions,
        /// Also write the plan, with its files, for `environment commit --plan`
        #[arg(long, value_name = "FILE")]
        out: Option<PathBuf>,
        /// Exit with 3 if there is something to change
        #[arg(long)]
        detailed_exitcode: bool,
    },
    /// Run the pending plan, or go on with an unfinished change
    Commit {
        /// Run exactly the plan in this file, or refuse
        #[arg(long = "plan", value_name = "FILE")]
        file: Option<PathBuf>,
        #[command(flatten)]
        run: RunOptions,
    },
    /// List environments
    List,
    /// Show an environment's state, roles and public endpoints
    Show { name: Option<String> },
    /// List the changes that have run to their end
    History,
    /// Run the spec of an earlier revision, by default undoing the last change of spec
    Rollback {
        /// A number from `environment history`
        revision: Option<u64>,
        #[command(flatten)]
        run: RunOptions,
    },
    /// Refuse to remove an environment, or to give it another system
    Protect {
        name: String,
        /// Lift the protection
        #[arg(long)]
        off: bool,
    },
    /// Make an empty environment
    Add { name: String },
    /// Remove an environment and all that runs in it
    Remove {
        name: String,
        #[command(flatten)]
        confirm: Confirm,
        #[command(flatten)]
        run: RunOptions,
    },
}

#[derive(Subcommand)]
pub enum ListCommand {
    /// List them, with the pending plan taken into account
    List,
}

#[derive(Subcommand)]
pub enum RoleCommand {
    /// List roles, with the pending plan taken into account
    List,
    /// Set a role's count, which then survives new plans
    Scale {
        role: String,
        #[arg(required_unless_present = "reset", value_name = "N")]
        count: Option<u32>,
        /// Let the count follow `min` again
        #[arg(long, conflicts_with = "count")]
        reset: bool,
        #[command(flatten)]
        run: RunOptions,
    },
}

#[derive(Subcommand)]
pub enum InstanceCommand {
    /// List instances, with the pending plan taken into account
    List {
        /// Only this role's
        #[arg(long)]
        role: Option<String>,
    },
    /// Add an instance to a role
    Add {
        role: String,
        #[command(flatten)]
        run: RunOptions,
    },
    /// Remove an instance, once its importers have stopped using it
    Remove {
        name: String,
        #[command(flatten)]
        run: RunOptions,
    },
    /// Replace an instance with a new one
    Replace {
        name: String,
        #[command(flatten)]
        run: RunOptions,
    },
    /// Replace every instance of a role
    #[command(name = "replace_all", alias = "replace-all")]
    ReplaceAll {
        role: String,
        #[command(flatten)]
        run: RunOptions,
    },
    /// Print what an instance's hooks and service have printed
    Logs {
        name: String,
        /// Only the last N lines
        #[arg(short = 'n', long, value_name = "N")]
        lines: Option<usize>,
        /// Keep printing as the log grows
        #[arg(short, long)]
        follow: bool,
    },
    /// Run a command in an instance's working folder, and exit with its status
    Exec {
        name: String,
        #[arg(last = true, required = true, value_name = "CMD")]
        command: Vec<String>,
    },
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Text,
    /// Annotations for GitHub Actions
    Github,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum PictureFormat {
    Svg,
    Dot,
    Mermaid,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Shown {
    Roles,
    Instances,
    Plan,
}

#[derive(Args)]
pub struct SpecOptions {
    pub spec: PathBuf,
    /// The site for a new environment
    #[arg(long)]
    pub site: Option<String>,
    /// Accept a spec that shares no goal with the deployed one
    #[arg(long)]
    pub replace_spec: bool,
    /// Adopt this binary's role library, in place of the one that the environment has kept
    #[arg(long)]
    pub update_library: bool,
    #[command(flatten)]
    pub values: ValueOptions,
}

#[derive(Args)]
pub struct ValueOptions {
    /// Give a parameter a value. An environment keeps it until --unset
    #[arg(long, value_name = "NAME=VALUE", value_parser = pair)]
    pub set: Vec<(String, String)>,
    /// Give a parameter the content of a file
    #[arg(long, value_name = "NAME=FILE", value_parser = pair)]
    pub set_file: Vec<(String, String)>,
    /// Give a parameter the value of an environment variable
    #[arg(long, value_name = "NAME=VARIABLE", value_parser = pair)]
    pub set_env: Vec<(String, String)>,
    /// Give parameters the values in a YAML or JSON mapping
    #[arg(long, value_name = "FILE")]
    pub values: Vec<PathBuf>,
    /// Let a parameter follow its default again
    #[arg(long, value_name = "NAME")]
    pub unset: Vec<String>,
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("put `=` after the parameter's name")?;
    Ok((name.trim().into(), value.into()))
}

#[derive(Args)]
pub struct Confirm {
    /// Do not ask. Needed where there is no terminal
    #[arg(short, long)]
    pub yes: bool,
}

#[derive(Args)]
pub struct PlanOptions {
    /// Print the plan, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Accept that a role, or any role, has too little ready for a while
    #[arg(long, value_name = "ROLE", num_args = 0..=1, require_equals = true, default_missing_value = "*")]
    allow_downtime: Vec<String>,
    /// Accept that an edit or a replacement destroys a stateful instance
    #[arg(long)]
    allow_data_loss: bool,
    /// Go on when a leaving instance cannot be reached, or its hooks fail
    #[arg(long)]
    force: bool,
}

#[derive(Args)]
pub struct RunOptions {
    #[command(flatten)]
    pub plan: PlanOptions,
    /// The most steps to run at once
    #[arg(long, value_name = "N", default_value = "16")]
    pub parallelism: NonZeroUsize,
    /// How many times to plan again when instances fail to come up
    #[arg(long, value_name = "N", default_value = "2")]
    pub retries: usize,
}

impl PlanOptions {
    pub fn waivers(&self) -> Waivers {
        let roles = self.allow_downtime.iter().flat_map(|roles| roles.split(','));
        let (any, named): (Vec<_>, Vec<_>) = roles.partition(|role| *role == "*");
        Waivers {
            any_downtime: !any.is_empty(),
            downtime: named.into_iter().map(Into::into).collect(),
            data_loss: self.allow_data_loss,
            force: self.force,
        }
    }
}
