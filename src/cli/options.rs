//! Options that several commands share.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use ancor_compiler::plan::Waivers;
use ancor_conductor::change::StageOptions;
use ancor_conductor::executor::Controls;
use clap::{ArgAction, Args};

use crate::api::DEFAULT_ENVIRONMENT;

#[derive(Args)]
pub struct SpecOptions {
    pub spec: PathBuf,
    /// The site for a new environment
    #[arg(long)]
    pub site: Option<String>,
    /// Accept a spec that shares no goal with the deployed one
    #[arg(long)]
    pub replace_spec: bool,
    /// Use this binary's role library instead of the environment's stored copy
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
    /// Give a parameter the content of a file or a pipe. `-` is standard input
    #[arg(long, value_name = "NAME=FILE", value_parser = pair)]
    pub set_file: Vec<(String, String)>,
    /// Give a parameter the value of an environment variable
    #[arg(long, value_name = "NAME=VARIABLE", value_parser = pair)]
    pub set_env: Vec<(String, String)>,
    /// Give parameters the values in a YAML or JSON mapping, from a file or a pipe. `-` is
    /// standard input
    #[arg(long, value_name = "FILE")]
    pub values: Vec<PathBuf>,
    /// Reset a parameter to its default
    #[arg(long, value_name = "NAME")]
    pub unset: Vec<String>,
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("put `=` after the parameter's name")?;
    Ok((name.trim().into(), value.into()))
}

#[derive(Args)]
pub struct Confirm {
    /// Do not ask for confirmation. Required if there is no terminal
    #[arg(short, long)]
    pub yes: bool,
}

#[derive(Args)]
pub struct PlanOptions {
    /// Print the plan, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Accept that ROLE, or by default any role, has too few ready instances for a while
    #[arg(long, value_name = "ROLE", num_args = 0..=1)]
    #[arg(require_equals = true, default_missing_value = "*")]
    allow_downtime: Vec<String>,
    /// Accept that a stateful instance is destroyed with its data, starts without a lost volume, or keeps half-restored data
    #[arg(long)]
    allow_data_loss: bool,
    /// Continue if a leaving instance cannot be reached, if its hooks fail, or if an automatic backup fails
    #[arg(long)]
    force: bool,
    /// Plan from the stored state, without checking the instances first. The commit still checks
    #[arg(long)]
    no_refresh: bool,
}

#[derive(Args)]
pub struct PlanArguments {
    #[command(flatten)]
    pub spec: SpecOptions,
    #[command(flatten)]
    pub plan: PlanOptions,
    /// Also write the plan, with its files, for `environment commit --plan`
    #[arg(long, value_name = "FILE")]
    pub out: Option<PathBuf>,
    /// Exit with 3 if there is something to change
    #[arg(long)]
    pub detailed_exitcode: bool,
}

#[derive(Args)]
pub struct CommitArguments {
    /// Run exactly the plan in this file, or refuse
    #[arg(long = "plan", value_name = "FILE")]
    pub file: Option<PathBuf>,
    #[command(flatten)]
    pub run: RunOptions,
}

#[derive(Args)]
pub struct RunOptions {
    #[command(flatten)]
    pub plan: PlanOptions,
    /// The most steps to run at once [default: 16, or 64 if every site is `local`]
    #[arg(long, value_name = "N")]
    pub parallelism: Option<NonZeroUsize>,
    /// How many times to plan again when instances fail to come up
    #[arg(long, value_name = "N", default_value_t = Controls::DEFAULT_RETRIES)]
    pub retries: usize,
}

#[derive(Args)]
pub struct Reveal {
    /// Show secrets, and not placeholders
    #[arg(long)]
    pub reveal: bool,
}

#[derive(Args)]
pub struct Hierarchy {
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
    /// A prefix for every top-level key, such as `ancor::`, to avoid clashes with your own keys
    #[arg(long, default_value = "", hide_default_value = true)]
    pub prefix: String,
}

impl RunOptions {
    pub fn apply_to<'a>(&self, controls: Controls<'a>) -> Controls<'a> {
        let parallelism = self.parallelism.map(usize::from);
        Controls { parallelism, retries: self.retries, ..controls }
    }
}

impl PlanOptions {
    pub fn stage_options(&self) -> StageOptions {
        let roles = self.allow_downtime.iter().flat_map(|roles| roles.split(','));
        let (any, named): (Vec<_>, Vec<_>) = roles.partition(|role| *role == "*");
        let waivers = Waivers {
            any_downtime: !any.is_empty(),
            downtime: named.into_iter().map(Into::into).collect(),
            data_loss: self.allow_data_loss,
            force: self.force,
        };
        let Self { dry_run, no_refresh, .. } = *self;
        StageOptions { waivers, dry_run, no_refresh, ..StageOptions::default() }
    }
}

#[derive(Args)]
#[command(next_help_heading = "Global options")]
pub struct Global {
    /// The environment to act on [default: production]
    #[arg(short, long, global = true, env = "ANCOR_ENVIRONMENT")]
    pub environment: Option<String>,
    /// Print the result as JSON
    #[arg(long, global = true)]
    pub json: bool,
    /// Log what ancor does to standard error. Twice logs more. ANCOR_LOG sets levels for modules
    #[arg(short, long, global = true, action = ArgAction::Count)]
    pub verbose: u8,
    /// Read this configuration file instead of ancor.yaml in ANCOR_HOME
    #[arg(long, global = true, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Send the command to this `ancor serve`, with the token in ANCOR_TOKEN
    #[arg(long, global = true, env = "ANCOR_SERVER", value_name = "URL")]
    server: Option<String>,
    /// The same as --server http://HOST:3000
    #[arg(long, global = true)]
    pub host: Option<String>,
    /// The same as --server http://localhost:PORT
    #[arg(long, global = true)]
    port: Option<u16>,
    /// Read the token from this file
    #[arg(long, global = true, env = "ANCOR_TOKEN_FILE", value_name = "FILE")]
    pub token_file: Option<PathBuf>,
    /// Trust only these authorities for the server's certificate
    #[arg(long, global = true, env = "ANCOR_CA_FILE", value_name = "FILE")]
    pub ca_file: Option<PathBuf>,
}

impl Global {
    pub fn environment(&self) -> &str {
        self.environment.as_deref().unwrap_or(DEFAULT_ENVIRONMENT)
    }

    /// `--host` and `--port` override `--server`, whose value may come from `ANCOR_SERVER`.
    pub fn server(&self) -> Option<String> {
        if self.host.is_none() && self.port.is_none() {
            return self.server.clone().filter(|url| !url.is_empty());
        }
        let host = self.host.as_deref().unwrap_or("localhost");
        Some(format!("http://{host}:{}", self.port.unwrap_or(3000)))
    }
}
