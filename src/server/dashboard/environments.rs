//! The overview, and an environment's own pages.

use ancor_conductor::jobs::{self, JobRow};
use ancor_conductor::query::{self, GoalRow, ReadModel, RoleRow};
use ancor_conductor::state::Context;
use ancor_conductor::state::credentials::{Credential, CredentialKind};
use ancor_conductor::state::token::Scope;
use ancor_conductor::supervisor::{self, Instruction};
use ancor_conductor::{Error, catalogue, change};
use axum::response::{IntoResponse, Response};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::form::Form;
use super::page::{Page, PageResult, redirect};
use super::tally::{self, Tally, Tone, paged};
use super::topology::{self, MAX_ROLES};
use crate::api::{Caller, Need, Path, offload};
use crate::server::error::ServerError;

const ROLES_ON_A_PAGE: usize = 50;
/// The most instances of one role to show on the environment's page.
const MAX_CHIPS: usize = 36;
const MAX_ENDPOINTS: usize = 6;

pub async fn overview(caller: Caller) -> PageResult<Response> {
    if caller.require(Scope::Read).is_err() && caller.check(Need::REQUEST).is_ok() {
        return Ok(redirect("/templates"));
    }
    caller.require(Scope::Read)?;
    let (read_models, actor) = (caller.read_models(None).await?, caller.actor());
    let unreadable = caller.unreadable_environments().await?;
    let page = offload(&caller.context, async move |context| {
        let (mut environments, mut requests) = (Vec::new(), Vec::new());
        if actor.is_operator {
            requests = catalogue::list_requests(context, &actor).await?;
        }
        for read_model in &read_models {
            let mut view = match heading(context, read_model).await {
                Err(Error::NotFound { .. }) => continue,
                view => view?,
            };
            let instances = query::list_instances(context, read_model, None).await?;
            view["tally"] = Tally::of(&instances).view();
            view["request"] = json!(requests.iter().find(|it| it.id == read_model.name()));
            environments.push(view);
        }
        let waiting: Vec<_> = requests.iter().filter(|it| it.awaits.is_some()).collect();
        let data =
            json!({ "environments": environments, "waiting": waiting, "unreadable": unreadable });
        Ok(Page::new("overview", "Environments", data))
    });
    Ok(page.await?.live(2).into_response())
}

/// Returns the data for environment-head.hbs, with which every page of an environment starts.
pub async fn heading(context: &Context, read_model: &ReadModel) -> ancor_conductor::Result<Value> {
    let (mut view, mut endpoints) = (json!(read_model.summary()), read_model.endpoints());
    view["supervision"] = json!(query::show_supervision(context, read_model.name()).await?);
    view["more_endpoints"] = endpoints.len().saturating_sub(MAX_ENDPOINTS).into();
    endpoints.truncate(MAX_ENDPOINTS);
    view["endpoints"] = json!(endpoints);
    Ok(view)
}

pub async fn show(caller: Caller, Path(slug): Path<String>, query: Form) -> PageResult {
    let read_model = caller.read_model(&slug).await?;
    let page = offload(&caller.context, async move |context| {
        let instances = query::list_instances(context, &read_model, None).await?;
        let (all, goals) = (read_model.roles(), read_model.goals());
        let members = topology::by_role(&instances);
        let of_goal = |goal: &GoalRow| {
            Tally::of(goal.roles.iter().filter_map(|it| members.get(it)).flatten().copied())
        };
        // If the roles do not fit in one picture, show one goal, by default the least healthy.
        let worst =
            || goals.iter().filter(|_| all.len() > MAX_ROLES).min_by_key(|it| of_goal(it).worst());
        let chosen = goals.iter().find(|it| it.slug == query.text("goal"));
        let goal = chosen.or_else(|| worst().filter(|_| !query.has("all")));
        let mut roles: Vec<&RoleRow> =
            all.iter().filter(|it| goal.is_none_or(|goal| goal.roles.contains(&it.slug))).collect();
        let picture = topology::draw(&roles, &read_model.imports(), &members);

        let own = |role: &RoleRow| members.get(&role.slug).cloned().unwrap_or_default();
        if roles.len() > ROLES_ON_A_PAGE {
            roles.sort_by_cached_key(|it| Tally::of(own(it)).worst());
        }
        let is_small = roles.iter().map(|it| it.count).sum::<usize>() <= MAX_CHIPS;
        let (roles, pager) = paged(roles, query.text("page"), ROLES_ON_A_PAGE);
        let roles = roles.into_iter().map(|role| {
            let (mut own, tally) = (own(role), Tally::of(own(role)));
            if own.len() > MAX_CHIPS {
                own.sort_by_key(|it| Tone::of(it));
            }
            let chips: Vec<_> = own.iter().copied().take(MAX_CHIPS).map(tally::view).collect();
            let is_open = is_small || tally.worst() == Tone::Failed;
            json!({
                "role": role, "tally": tally.view(), "more": own.len() - chips.len(),
                "instances": chips, "is_open": is_open,
            })
        });
        let listed = goals.iter().filter(|_| goals.len() > 1).map(|it| {
            let tone = of_goal(it).worst();
            json!({ "slug": it.slug, "name": it.name, "tone": tone, "is_shown": goal == Some(it) })
        });
        let data = json!({
            "environment": heading(context, &read_model).await?, "tab": "topology",
            "tally": Tally::of(&instances).view(), "goals": Vec::from_iter(listed),
            "goal": goal.or(goals.first().filter(|_| goals.len() == 1)), "picture": picture,
            "roles": Vec::from_iter(roles), "pager": pager, "volumes": read_model.volumes().len(),
            "credentials": credentials(&read_model),
            "backups": read_model.last_backups(context).await?, "jobs": job_views(context, &read_model).await?,
        });
        Ok(Page::new("environment", read_model.name(), data))
    });
    Ok(page.await?.live(1))
}

async fn job_views(
    context: &Context,
    read_model: &ReadModel,
) -> ancor_conductor::Result<Vec<Value>> {
    let view = |it: JobRow| {
        let last = it.runs.last().map(|run| {
            let has_failed = run.has_failed();
            json!({ "started_at": run.started_at, "outcome": run.outcome(), "has_failed": has_failed })
        });
        json!({ "it": it, "last": last })
    };
    Ok(jobs::stored_rows(context, read_model).await?.into_iter().map(view).collect())
}

/// The secrets and certificates that need attention come first, since a page shows only so many.
fn credentials(read_model: &ReadModel) -> Vec<Value> {
    let (mut all, now) = (read_model.credentials(), Timestamp::now());
    all.sort_by_key(|it| !it.is_due(now));
    let view = |it: &Credential| json!({ "it": it, "is_due": it.is_due(now), "is_generated": it.kind != CredentialKind::Parameter });
    all.iter().take(ROLES_ON_A_PAGE).map(view).collect()
}

pub async fn history(caller: Caller, Path(slug): Path<String>, query: Form) -> PageResult {
    let (read_model, context) = (caller.read_model(&slug).await?, &caller.context);
    let entries = query::list_history(context, read_model.name()).await?;
    let mut events = query::list_decisions(context, read_model.name()).await?;
    let changes = entries.iter().rev().map(|it| {
        let is_current = entries.last().is_some_and(|last| last.spec == it.spec);
        json!({ "entry": it, "spec": it.spec.as_str().get(..8), "is_current": is_current })
    });
    events.reverse();
    let (events, pager) = paged(events, query.text("page"), 50);
    let data = json!({
        "environment": heading(&caller.context, &read_model).await?, "tab": "history",
        "changes": Vec::from_iter(changes), "events": events, "pager": pager, "goal": null,
    });
    Ok(Page::new("history", format!("History of {}", read_model.name()), data).live(3))
}

pub async fn add(caller: Caller, form: Form) -> PageResult<Response> {
    let name = caller.name(form.text("name").trim()).await?;
    let next = format!("/environments/{name}/spec");
    offload(&caller.context, async move |context| change::add_environment(context, &name).await)
        .await?;
    Ok(redirect(&next))
}

/// Handles the buttons that change no instance, and so have no plan to review.
pub async fn control(caller: Caller, Path(slug): Path<String>, form: Form) -> PageResult<Response> {
    let (name, context) = (caller.existing(&slug).await?, &caller.context);
    let instruction = match form.text("action") {
        "halt" => {
            change::halt(context, &name).await?;
            return Ok(redirect(&format!("/environments/{name}/steps")));
        }
        "pause" => Instruction::Pause,
        "resume" => Instruction::Resume,
        "extend" => Instruction::Extend { by: "1d".into() },
        other => return Err(ServerError::UnknownAction(other.into()).into()),
    };
    supervisor::instruct(context, &name, &instruction, Timestamp::now()).await?;
    Ok(redirect(&format!("/environments/{name}")))
}
