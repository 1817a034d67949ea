//! `ancor template`: publishing templates, and requesting environments from them.

use std::path::PathBuf;

use ancor_compiler::arml::Parameter;
use ancor_conductor::Result;
use ancor_conductor::executor::Controls;
use ancor_conductor::source::SpecFile;
use ancor_conductor::state::catalogue::{
    NewRequest, RequestAction, RequestRow, RequestState, Template, TemplateOptions,
};
use clap::{Args, Subcommand};

use super::change;
use super::error::CliError;
use super::inspect::yes_no;
use super::interrupt::{self, Work};
use super::options::{Confirm, ValueOptions};
use super::output::{cells, print, rows};
use super::progress::Progress;
use super::session::{Cli, Status, done};
use crate::api::operations::requests::{
    ActOnRequest, CreateRequest, ListRequests, RequestId, ShowRequest,
};
use crate::api::operations::templates::{
    ListTemplates, Name, Publication, Publish, ShowTemplate, WithdrawTemplate,
};
use crate::api::{Json, Path, PostedSpec};
use crate::text::{joined, or_dash, time, word};

#[derive(Subcommand)]
pub enum TemplateCommand {
    /// List the templates
    List,
    /// Show a template's options and parameters
    Show { name: String },
    /// Publish a spec as a template, or as a new version. Requesters cannot change values set here
    Publish(PublishOptions),
    /// Stop offering a template. Its environments keep running
    Withdraw { name: String },
    /// Request an environment from a template
    Request {
        template: String,
        /// What the environment is for, in a few words
        #[arg(long, default_value = "", hide_default_value = true)]
        label: String,
        /// How long to keep the environment. The default and maximum is the template's lifetime
        #[arg(long, value_name = "DURATION")]
        lifetime: Option<String>,
        /// Upgrade automatically to each new version of the template
        #[arg(long)]
        follow: bool,
        /// Notify this address when the request is ready or denied, and before it expires
        #[arg(long, value_name = "ADDRESS")]
        email: Option<String>,
        #[command(flatten)]
        wait: Wait,
        #[command(flatten)]
        values: ValueOptions,
    },
    /// List your requests, or all requests if you are an operator. With an id, show that request
    Requests { id: Option<String> },
    /// Approve a request's pending action
    Approve {
        id: String,
        #[command(flatten)]
        wait: Wait,
    },
    /// Deny a request's pending action
    Deny {
        id: String,
        /// The reason, which is shown to the requester
        #[arg(long, default_value = "", hide_default_value = true)]
        reason: String,
    },
    /// Bring a request's environment to the template's latest version, or give it other values
    Upgrade {
        id: String,
        #[command(flatten)]
        wait: Wait,
        #[command(flatten)]
        values: ValueOptions,
    },
    /// Upgrade a request's environment automatically to each new version
    Follow {
        id: String,
        /// Stop upgrading automatically. New versions are only offered
        #[arg(long)]
        off: bool,
    },
    /// Restart the lifetime of a request's environment
    Renew {
        id: String,
        #[command(flatten)]
        wait: Wait,
    },
    /// Remove a request's environment, or cancel a request that is waiting
    Remove {
        id: String,
        #[command(flatten)]
        confirm: Confirm,
        #[command(flatten)]
        wait: Wait,
    },
}

/// Options that are omitted keep their values from the last version.
#[derive(Args)]
pub struct PublishOptions {
    pub name: String,
    pub spec: PathBuf,
    /// The description that requesters see. Required for a new template
    #[arg(long, value_name = "TEXT")]
    pub description: Option<String>,
    /// Require an operator's approval for each request
    #[arg(long, value_name = "BOOL", num_args = 0..=1)]
    #[arg(require_equals = true, default_missing_value = "true")]
    pub approval: Option<bool>,
    /// The default and maximum lifetime of an environment, or `never` [default: 1d]
    #[arg(long, value_name = "DURATION")]
    pub lifetime: Option<String>,
    /// How many requests one token may have open [default: 3]
    #[arg(long, value_name = "N")]
    pub limit: Option<u32>,
    /// The site at which the template's environments run
    #[arg(long)]
    pub site: Option<String>,
    /// Allow downtime during an upgrade to a new version
    #[arg(long, value_name = "BOOL", num_args = 0..=1)]
    #[arg(require_equals = true, default_missing_value = "true")]
    pub allow_downtime: Option<bool>,
    #[command(flatten)]
    pub values: ValueOptions,
}

#[derive(Args, Default)]
pub struct Wait {
    /// Return at once, and leave the work to a server
    #[arg(long)]
    pub no_wait: bool,
}

impl Cli {
    pub async fn template(&self, command: TemplateCommand) -> Result<Status> {
        use TemplateCommand as Command;
        let (id, action, wait) = match command {
            Command::List => return self.list_templates().await,
            Command::Show { name } => return self.show_template(&name).await,
            Command::Publish(options) => return self.publish(options).await,
            Command::Withdraw { name } => {
                let text = format!("Withdrew {name}. Its environments keep running.");
                let template = self.call::<WithdrawTemplate>(Path(Name { name })).await?;
                return done(self.json, template, text);
            }
            Command::Request { template, label, lifetime, follow, email, wait, values } => {
                let values = values.assignments()?;
                let new = NewRequest { template, label, values, lifetime, follow, email };
                let created = self.call::<CreateRequest>(Json(new)).await?;
                return self.wait_and_show(created, wait).await;
            }
            Command::Requests { id: None } => return self.list_requests().await,
            Command::Requests { id: Some(id) } => {
                return self.show_request(&self.fetch_request(&id).await?);
            }
            Command::Approve { id, wait } => (id, RequestAction::Approve { asked: None }, wait),
            Command::Deny { id, reason } => (id, RequestAction::Deny { reason }, Wait::default()),
            Command::Upgrade { id, wait, values } => {
                (id, RequestAction::Upgrade { values: values.assignments()? }, wait)
            }
            Command::Follow { id, off } => {
                (id, RequestAction::Follow { on: !off }, Wait { no_wait: true })
            }
            Command::Renew { id, wait } => (id, RequestAction::Renew {}, wait),
            Command::Remove { id, confirm, wait } => {
                if !confirm.yes && self.fetch_request(&id).await?.is_deployed {
                    change::ask(&format!("Remove {id}, with all data that is not in a volume?"))?;
                }
                (id, RequestAction::Remove {}, wait)
            }
        };
        let row = self.call::<ActOnRequest>((Path(RequestId { id }), Json(action))).await?;
        self.wait_and_show(row, wait).await
    }

    async fn fetch_request(&self, id: &str) -> Result<RequestRow> {
        self.call::<ShowRequest>(Path(RequestId { id: id.into() })).await
    }

    async fn list_templates(&self) -> Result<Status> {
        let header = ["NAME", "VERSION", "APPROVAL", "LIFETIME", "DESCRIPTION"];
        rows(self.json, &self.call::<ListTemplates>(()).await?, header, |it| {
            let first_sentence = or_dash(it.description.split(['\n', '.']).next());
            cells![it.name, it.version, yes_no(it.approval), it.lifetime, first_sentence]
        });
        Ok(0)
    }

    async fn show_template(&self, name: &str) -> Result<Status> {
        let it = self.call::<ShowTemplate>(Path(Name { name: name.into() })).await?;
        done(self.json, &it, describe(&it))?;
        if !self.json && !it.parameters.is_empty() {
            print("");
            let header = ["PARAMETER", "TYPE", "DEFAULT", "ALLOWED", "DESCRIPTION"];
            rows(false, &it.parameters, header, |it| {
                let default = or_dash(it.default.as_ref());
                cells![
                    it.name,
                    word(it.kind),
                    default,
                    allowed(it),
                    or_dash(it.description.as_ref())
                ]
            });
        }
        Ok(0)
    }

    async fn publish(&self, options: PublishOptions) -> Result<Status> {
        let PublishOptions { name, spec, values, .. } = options;
        let PublishOptions { description, approval, lifetime, limit, site, allow_downtime, .. } =
            options;
        let terms =
            TemplateOptions { description, approval, lifetime, limit, site, allow_downtime };
        let spec = PostedSpec::of(&SpecFile::read(&spec)?)?;
        let body = Json(Publication { spec, values: values.assignments()?, terms });
        let published = self.call::<Publish>((Path(Name { name: name.clone() }), body)).await?;
        let notes: String = published.notes.iter().map(|it| format!("\nNote: {it}.")).collect();
        let text = format!("Published version {} of {name}.{notes}", published.template.version);
        done(self.json, published, text)
    }

    async fn list_requests(&self) -> Result<Status> {
        let header = ["ID", "REQUESTER", "STATE", "VERSION", "EXPIRES", "LABEL"];
        rows(self.json, &self.call::<ListRequests>(()).await?, header, |it| {
            let expiry = or_dash(it.expires_at.map(time));
            cells![it.id, it.requester, state_text(it), version(it), expiry, it.label]
        });
        Ok(0)
    }

    fn show_request(&self, it: &RequestRow) -> Result<Status> {
        let mut lines = vec![("Request", it.id.clone()), ("State", state_text(it))];
        lines.extend(it.error.clone().map(|why| ("Why", why)));
        lines.extend(it.version.map(|_| ("Version", version(it))));
        lines.extend(it.values.iter().map(|(name, value)| ("Value", format!("{name} = {value}"))));
        lines.extend(it.expires_at.map(|at| ("Expires", format!("{at:.0}"))));
        lines.extend(it.endpoints.iter().map(|it| ("Address", it.url.clone())));
        let lines: Vec<_> = lines.iter().map(|(key, value)| format!("{key:9}{value}")).collect();
        done(self.json, it, lines.join("\n"))
    }

    /// Waits for a queued action, but not for an approval, and then prints the request.
    async fn wait_and_show(&self, row: RequestRow, wait: Wait) -> Result<Status> {
        if wait.no_wait || !row.is_queued {
            return self.show_request(&row);
        }
        let work =
            async |controls: Controls<'_>| self.backend.wait_for_request(&row.id, &controls).await;
        interrupt::guard(Work::Change, Progress::new(), work).await?;
        match self.fetch_request(&row.id).await? {
            RequestRow { id, error: Some(reason), .. } => {
                Err(CliError::RequestFailed { id, reason }.into())
            }
            row => self.show_request(&row),
        }
    }
}

fn describe(it: &Template) -> String {
    let approval =
        if it.approval { "An operator approves each request" } else { "It needs no approval" };
    let Template { name, version, description, lifetime, limit, .. } = it;
    let terms = format!("{approval}. Lifetime: {lifetime}. At most {limit} for each requester.");
    format!("{name}, version {version}\n\n{description}\n\n{terms}")
}

fn allowed(it: &Parameter) -> String {
    let (min, max) = (it.min.map(|it| format!("from {it}")), it.max.map(|it| format!("to {it}")));
    let bounds = [min, max, it.pattern.clone()].into_iter().flatten();
    joined(it.choices.iter().map(ToString::to_string).chain(bounds))
}

fn state_text(it: &RequestRow) -> String {
    match (&it.awaits, it.state) {
        (Some(_), RequestState::Waiting) => "waiting for approval".into(),
        (Some(what), state) => format!("{}; its {what} awaits approval", word(state)),
        (None, state) => word(state),
    }
}

fn version(it: &RequestRow) -> String {
    or_dash(it.version) + &it.offered.map(|it| format!(" ({it} is offered)")).unwrap_or_default()
}
