//! `ancor template`.

use ancor_compiler::arml::Parameter;
use ancor_conductor::event::Event;
use ancor_conductor::executor::Controls;
use ancor_conductor::source::SpecFile;
use ancor_conductor::state::catalogue::{
    NewRequest, RequestAction, RequestRow, RequestState, Template, Terms,
};
use ancor_conductor::{Error, Result};
use serde_json::json;

use super::interrupt::{self, Work};
use super::{Cli, Status, change, done};
use crate::api::ChangeRequest;
use crate::arguments::{PublishOptions, TemplateCommand, Wait};
use crate::output::{joined, or_dash, rows, say, word};
use crate::progress::Progress;

impl Cli {
    pub async fn template(&self, command: TemplateCommand) -> Result<Status> {
        let (id, action, wait) = match command {
            TemplateCommand::List => return self.list_templates().await,
            TemplateCommand::Show { name } => return self.show_template(&name).await,
            TemplateCommand::Publish(options) => return self.publish(options).await,
            TemplateCommand::Withdraw { name } => {
                let template = self.backend.withdraw_template(&name).await?;
                return done(
                    self.json,
                    json!(template),
                    format!("Withdrew {name}. Its environments go on."),
                );
            }
            TemplateCommand::Request { template, label, lifetime, follow, email, wait, values } => {
                let new = NewRequest {
                    template,
                    label,
                    values: values.assignments()?,
                    lifetime,
                    follow,
                    email,
                };
                return self.see_through(self.backend.ask(new).await?, wait).await;
            }
            TemplateCommand::Requests { id: None } => return self.list_requests().await,
            TemplateCommand::Requests { id: Some(id) } => {
                return self.show_request(&self.backend.template_request(&id).await?);
            }
            TemplateCommand::Approve { id, wait } => {
                (id, RequestAction::Approve { asked: None }, wait)
            }
            TemplateCommand::Deny { id, reason } => {
                (id, RequestAction::Deny { reason }, Wait::default())
            }
            TemplateCommand::Upgrade { id, wait, values } => {
                (id, RequestAction::Upgrade { values: values.assignments()? }, wait)
            }
            TemplateCommand::Follow { id, off } => {
                (id, RequestAction::Follow { on: !off }, Wait { no_wait: true })
            }
            TemplateCommand::Renew { id, wait } => (id, RequestAction::Renew {}, wait),
            TemplateCommand::Remove { id, confirm, wait } => {
                if !confirm.yes && self.backend.template_request(&id).await?.is_deployed {
                    change::ask(&format!("Remove {id}, with all data that is not in a volume?"))?;
                }
                (id, RequestAction::Remove {}, wait)
            }
        };
        self.see_through(self.backend.act_on_request(&id, action).await?, wait).await
    }

    async fn list_templates(&self) -> Result<Status> {
        let header = ["NAME", "VERSION", "APPROVAL", "LIFETIME", "DESCRIPTION"];
        rows(self.json, &self.backend.templates().await?, header, |it| {
            let (approval, opening) =
                (if it.approval { "yes" } else { "no" }, it.description.split(['\n', '.']).next());
            [
                it.name.clone(),
                it.version.to_string(),
                approval.into(),
                it.lifetime.clone(),
                or_dash(opening),
            ]
        });
        Ok(0)
    }

    async fn show_template(&self, name: &str) -> Result<Status> {
        let it = self.backend.template(name).await?;
        done(self.json, &it, describe(&it))?;
        if !self.json && !it.parameters.is_empty() {
            say("");
            rows(
                false,
                &it.parameters,
                ["PARAMETER", "TYPE", "DEFAULT", "ALLOWED", "DESCRIPTION"],
                |it| {
                    [
                        it.name.clone(),
                        word(it.kind),
                        or_dash(it.default.as_ref()),
                        allowed(it),
                        or_dash(it.description.as_ref()),
                    ]
                },
            );
        }
        Ok(0)
    }

    async fn publish(&self, options: PublishOptions) -> Result<Status> {
        let PublishOptions {
            name,
            spec,
            description,
            approval,
            lifetime,
            limit,
            site,
            allow_downtime,
            values,
        } = options;
        let terms = Terms { description, approval, lifetime, limit, site, allow_downtime };
        let published = self
            .backend
            .publish(&name, &SpecFile::read(&spec)?, values.assignments()?, terms)
            .await?;
        let notes: String = published.notes.iter().map(|it| format!("\nNote: {it}.")).collect();
        done(
            self.json,
            json!(published),
            format!("Published version {} of {name}.{notes}", published.template.version),
        )
    }

    async fn list_requests(&self) -> Result<Status> {
        let header = ["ID", "REQUESTER", "STATE", "VERSION", "EXPIRES", "LABEL"];
        rows(self.json, &self.backend.template_requests().await?, header, |it| {
            let expiry = or_dash(it.expires_at.map(|at| format!("{at:.0}")));
            [
                it.id.clone(),
                it.requester.clone(),
                standing(it),
                version(it),
                expiry,
                it.label.clone(),
            ]
        });
        Ok(0)
    }

    fn show_request(&self, it: &RequestRow) -> Result<Status> {
        let mut lines = vec![("Request", it.id.clone()), ("State", standing(it))];
        lines.extend(it.error.clone().map(|why| ("Why", why)));
        lines.extend(it.version.map(|_| ("Version", version(it))));
        lines.extend(it.values.iter().map(|(name, value)| ("Value", format!("{name} = {value}"))));
        lines.extend(it.expires_at.map(|at| ("Expires", format!("{at:.0}"))));
        lines.extend(it.endpoints.iter().map(|it| ("Address", it.url.clone())));
        let lines: Vec<_> = lines.iter().map(|(key, value)| format!("{key:9}{value}")).collect();
        done(self.json, it, lines.join("\n"))
    }

    /// Waits for what has been granted, but not for an approval.
    async fn see_through(&self, row: RequestRow, wait: Wait) -> Result<Status> {
        if wait.no_wait || !row.is_queued {
            return self.show_request(&row);
        }
        let progress = Progress::new();
        let observer = &|event: Event| progress.show(event);
        let (parallelism, retries) = (None, ChangeRequest::RETRIES);
        let work = async |halt| {
            self.backend
                .attend(
                    &row.id,
                    &Controls { parallelism, retries, observer, halt, controller: None },
                )
                .await
        };
        interrupt::guard(Work::Change, &progress, work).await?;
        match self.backend.template_request(&row.id).await? {
            RequestRow { id, error: Some(why), .. } => {
                Err(Error::Refused(format!("{id}: {why}").into()))
            }
            row => self.show_request(&row),
        }
    }
}

fn describe(it: &Template) -> String {
    let approval =
        if it.approval { "An operator approves each request" } else { "It needs no approval" };
    let Template { name, version, description, lifetime, limit, .. } = it;
    format!(
        "{name}, version {version}\n\n{description}\n\n{approval}. Lifetime: {lifetime}. At most {limit} for each requester."
    )
}

fn allowed(it: &Parameter) -> String {
    let bounds = [
        it.min.map(|it| format!("from {it}")),
        it.max.map(|it| format!("to {it}")),
        it.pattern.clone(),
    ];
    joined(it.choices.iter().map(ToString::to_string).chain(bounds.into_iter().flatten()))
}

fn standing(it: &RequestRow) -> String {
    match (&it.awaits, it.state) {
        (Some(_), RequestState::Waiting) => "waiting for approval".into(),
        (Some(what), state) => format!("{}; its {what} awaits approval", word(state)),
        (None, state) => word(state),
    }
}

fn version(it: &RequestRow) -> String {
    or_dash(it.version) + &it.offered.map(|it| format!(" ({it} is offered)")).unwrap_or_default()
}
