//! Records requests for environments, and the actions on them. `fulfilment` stages the changes.

use ancor_compiler::diagnostic::Diagnostic;
use ancor_compiler::requirement::Data;
use ancor_store::Write;
use jiff::Timestamp;
use lettre::Address;

use super::error::RequestError;
use super::templates;
use crate::query::{self, ReadModel};
use crate::reconcile::{self, Decision, DecisionKind};
use crate::source::ParameterValues;
use crate::state::catalogue::{
    Actor, Catalogue, EnvironmentAction, NewRequest, PendingAction, REQUEST, RequestAction,
    RequestRecord, RequestRow, RequestState, TemplateRecord, check_lifetime, check_text,
};
use crate::state::{Context, ProtectedAction, put};
use crate::{Error, Result, notify, random};

/// How many closed requests are kept.
const KEPT_REQUESTS: usize = 200;

/// Lists the requests that the actor may see, oldest first.
pub async fn list_requests(context: &Context, actor: &Actor) -> Result<Vec<RequestRow>> {
    let (catalogue, mut rows) = (context.catalogue().await?, Vec::new());
    for record in catalogue.requests.values().filter(|it| actor.may_see(it)) {
        rows.push(request_row(context, &catalogue, record).await?);
    }
    rows.sort_by_key(|it| it.created_at);
    Ok(rows)
}

pub async fn show_request(context: &Context, actor: &Actor, id: &str) -> Result<RequestRow> {
    let catalogue = context.catalogue().await?;
    request_row(context, &catalogue, catalogue.request(id, actor)?).await
}

/// Records a request. [`super::fulfil`] deploys it once it has any approval that it needs.
pub async fn create_request(
    context: &Context,
    actor: &Actor,
    new: NewRequest,
) -> Result<RequestRow> {
    let (lease, catalogue) = templates::lock_catalogue(context).await?;
    let stored = catalogue.template(&new.template)?;
    let (template, mut over, mut open) = (&stored.template, Vec::new(), 0);
    let values = requested_values(context, stored, &Data::new(), new.values).await?;
    let lifetime =
        check_lifetime(new.lifetime.as_ref().unwrap_or(&template.lifetime), &template.lifetime)?;
    for it in catalogue.requests.values() {
        match request_state(context, it).await?.0.is_over() {
            true => over.push(it),
            false => open += u32::from(it.owner == actor.id && it.template == template.name),
        }
    }
    if open >= template.limit && !actor.is_operator {
        return Err(RequestError::LimitReached { open, template: new.template }.into());
    }
    let is_granted = actor.is_operator || !template.approval;
    let action = EnvironmentAction::Deploy(values.clone());
    let record = RequestRecord {
        id: format!("{}-{}", template.name, &random::hex(1)[..8]),
        template: new.template,
        label: check_text("the `label`", &new.label, 100)?,
        owner: actor.id.clone(),
        requester: actor.name.clone(),
        email: new.email.map(|it| check_email(context, &it)).transpose()?,
        created_at: Timestamp::now(),
        lifetime,
        follows: new.follow,
        values,
        action_count: 1,
        pending_action: Some(PendingAction { action, is_granted }),
        ..RequestRecord::default()
    };
    over.sort_by_key(|it| it.created_at);
    let forgotten = over.iter().rev().skip(KEPT_REQUESTS);
    let mut batch: Vec<_> =
        forgotten.map(|it| Write::Delete { kind: REQUEST, key: it.id.clone() }).collect();
    batch.push(put(REQUEST, record.id.clone(), Some(&record))?);
    context.store.write(&lease, batch).await?;
    ask_for_approval(context, request_row(context, &catalogue, &record).await?).await
}

pub async fn act_on_request(
    context: &Context,
    actor: &Actor,
    id: &str,
    action: RequestAction,
) -> Result<RequestRow> {
    let (lease, catalogue) = templates::lock_catalogue(context).await?;
    let mut record = catalogue.request(id, actor)?.clone();
    let (state, view) = request_state(context, &record).await?;
    let stored = catalogue.template(&record.template);
    let refuse = |error: fn(String) -> RequestError| Err(error(id.into()).into());
    let is_trusted = actor.is_operator || stored.as_ref().is_ok_and(|it| !it.template.approval);
    let was_waiting = record.pending_action.as_ref().is_some_and(|it| !it.is_granted);
    let mut denial = None;
    match action {
        RequestAction::Approve { .. } | RequestAction::Deny { .. } if !actor.is_operator => {
            return Err(RequestError::NotOperator.into());
        }
        _ if state.is_over() => return refuse(RequestError::Over),
        RequestAction::Approve { .. } | RequestAction::Deny { .. } if !was_waiting => {
            return refuse(RequestError::NotAwaitingApproval);
        }
        RequestAction::Approve { asked: Some(asked) } if asked != record.action_count => {
            return refuse(RequestError::ChangedSinceRead);
        }
        RequestAction::Approve { .. } if record.version.is_none() && stored.is_err() => {
            return refuse(RequestError::TemplateWithdrawn);
        }
        RequestAction::Approve { .. } => {
            record.pending_action.iter_mut().for_each(|it| it.is_granted = true)
        }
        RequestAction::Deny { reason } => {
            let reason = check_text("the reason", &reason, 500)?;
            let colon = if reason.is_empty() { "" } else { ": " };
            denial = Some(format!("denied by {}{colon}{reason}", actor.name));
            (record.pending_action, record.error) = (None, denial.clone());
            record.ending = record.environment.is_none().then_some(RequestState::Denied);
        }
        RequestAction::Follow { on } => record.follows = on,
        RequestAction::Remove {} if record.environment.is_none() => {
            (record.pending_action, record.ending) = (None, Some(RequestState::Removed));
        }
        RequestAction::Remove {} => {
            if let Some(view) = view {
                view.environment().refuse_if_protected(ProtectedAction::Remove)?;
            }
            record.set_pending_action(EnvironmentAction::Remove, true);
        }
        // A pending action is never replaced, so an approval applies to what the operator read.
        _ if record.pending_action.is_some() => return refuse(RequestError::ActionPending),
        RequestAction::Renew {} if record.version.is_none() => {
            return refuse(RequestError::NoEnvironment);
        }
        RequestAction::Renew {} => record.set_pending_action(EnvironmentAction::Renew, is_trusted),
        RequestAction::Upgrade { values } => {
            let stored = stored?;
            let values = requested_values(context, stored, &record.values, values).await?;
            let is_granted = is_trusted || stored.same_values(&values, &record.values);
            record.set_pending_action(EnvironmentAction::Deploy(values), is_granted);
        }
    }
    context.store.write(&lease, vec![put(REQUEST, record.id.clone(), Some(&record))?]).await?;
    if let Some(reason) = denial {
        announce(context, id, DecisionKind::Denied, reason).await?;
    }
    let row = request_row(context, &catalogue, &record).await?;
    if was_waiting { Ok(row) } else { ask_for_approval(context, row).await }
}

/// Returns a request's state, and its environment if that exists.
pub(super) async fn request_state(
    context: &Context,
    record: &RequestRecord,
) -> Result<(RequestState, Option<ReadModel>)> {
    let is_own = |it: &ReadModel| {
        Some(&it.environment().header.id) == record.environment.as_ref()
            && it.environment().latest().is_some()
    };
    let view = match record.environment {
        Some(_) => query::load_read_models(context, Some(&record.id)).await?.pop().filter(is_own),
        None => None,
    };
    Ok((record.state(view.as_ref().map(|it| (it.environment(), it.is_locked()))), view))
}

async fn request_row(
    context: &Context,
    catalogue: &Catalogue,
    record: &RequestRecord,
) -> Result<RequestRow> {
    let (state, view) = request_state(context, record).await?;
    let stored = catalogue.template(&record.template).ok();
    let mut row = record.row(state, stored);
    if let Some(view) = view {
        let environment = view.environment();
        let unfinished = environment.run.as_ref().and_then(|it| it.error.clone());
        row.error = row.error.or(unfinished.filter(|_| state == RequestState::Failed));
        if record.is_changed_by_operator(environment) {
            (row.version, row.offered) = (None, stored.map(|it| it.template.version));
        }
        row.expires_at =
            reconcile::load_settings(context, environment).await?.lifetime.map(|it| it.expires_at);
        (row.is_deployed, row.endpoints) = (true, view.endpoints());
    }
    Ok(row)
}

/// Checks a requester's values. An error describes the value, and reveals nothing of the spec.
async fn requested_values(
    context: &Context,
    stored: &TemplateRecord,
    kept: &Data,
    given: ParameterValues,
) -> Result<Data> {
    let values = stored.values(kept, given)?;
    let mut accepted = match templates::accept_values(context, &stored.source(), &values).await {
        Err(Error::Invalid(found)) => Err(RequestError::InvalidValues(error_messages(&found)))?,
        accepted => accepted?,
    };
    accepted.retain(|name, _| !stored.fixed.contains_key(name));
    Ok(accepted)
}

fn check_email(context: &Context, text: &str) -> Result<String> {
    if !notify::can_mail(context) {
        return Err(RequestError::NoMailServer.into());
    }
    let address: Address = text.trim().parse().map_err(|_| RequestError::InvalidEmail)?;
    Ok(address.to_string())
}

async fn ask_for_approval(context: &Context, row: RequestRow) -> Result<RequestRow> {
    let RequestRow { id, requester, awaits, .. } = &row;
    if let Some(what) = awaits {
        let reason = format!(
            "{requester} asks for its {what}. To allow that, run `ancor template approve {id}`"
        );
        announce(context, id, DecisionKind::Requested, reason).await?;
    }
    Ok(row)
}

async fn announce(context: &Context, id: &str, kind: DecisionKind, reason: String) -> Result<()> {
    let at = Timestamp::now();
    notify::enqueue(context, id, &[Decision { at, kind, subject: id.into(), reason }], at).await
}

pub(super) fn error_messages(found: &[Diagnostic]) -> String {
    Vec::from_iter(found.iter().filter(|it| it.is_error()).map(|it| it.message.as_str())).join("; ")
}
