//! Stages the changes for granted requests, and rolls new template versions out to followers.
//!
//! A pending action is cleared only once its change is durable, so it must be safe to repeat.

use ancor_compiler::plan::Waivers;
use ancor_compiler::planner::PlanError;
use ancor_compiler::requirement::Data;
use ancor_compiler::secret;
use ancor_compiler::yaml::duration;
use ancor_store::Lease;
use jiff::Timestamp;

use super::error::RequestError;
use super::requests::{self, error_messages};
use super::templates;
use crate::change::{self, Change, Edit, Request, StageOptions, Trigger};
use crate::executor::Controls;
use crate::source::ParameterValues;
use crate::state::catalogue::{
    Actor, EnvironmentAction, REQUEST, RequestRecord, RequestState, TemplateRecord, check_lifetime,
};
use crate::state::{Context, put, secrets};
use crate::supervisor::{self, Instruction};
use crate::{Error, Result, query};

/// Returns the ids of the requests that [`fulfil`] has work for.
pub async fn due_requests(context: &Context) -> Result<Vec<String>> {
    let catalogue = context.catalogue().await?;
    let mut requests: Vec<_> = catalogue.requests.values().collect();
    requests.sort_by_key(|it| it.created_at);
    let mut due: Vec<_> =
        requests.iter().filter(|it| it.granted().is_some()).map(|it| it.id.clone()).collect();
    for stored in catalogue.offered() {
        let own = requests.iter().copied().filter(|it| it.template == stored.template.name);
        due.extend(next_follower(context, stored, own.collect()).await?);
    }
    Ok(due)
}

/// Returns the next request to upgrade. Followers are upgraded one at a time, and the rollout stops
/// once the new version has failed or been rolled back on one of them.
async fn next_follower(
    context: &Context,
    stored: &TemplateRecord,
    requests: Vec<&RequestRecord>,
) -> Result<Option<String>> {
    use RequestState::{Deploying, Failed, Ready};
    let latest = Some(stored.template.version);
    for next in requests.iter().filter(|it| it.is_upgrade_due(stored)) {
        match requests::request_state(context, next).await?.0 {
            // This may already be the new version, which the record shows only a moment later.
            Deploying => return Ok(None),
            Ready | Failed => {}
            _ => continue,
        }
        for earlier in requests.iter().filter(|it| it.followed == latest && it.version == latest) {
            let (state, view) = requests::request_state(context, earlier).await?;
            if matches!(state, Deploying | Failed)
                || view.is_some_and(|it| earlier.is_changed_by_operator(it.environment()))
            {
                return Ok(None);
            }
        }
        return Ok(Some(next.id.clone()));
    }
    Ok(None)
}

/// Returns the change that the caller must run, if any. The change is already accepted, so any
/// server can resume it. A refusal is recorded in the request. Retry after [`Error::Locked`].
pub async fn fulfil<'c>(
    context: &'c Context,
    id: &str,
    parallelism: Option<usize>,
) -> Result<Option<Change<'c>>> {
    let lease = context.store.lease(id).await?;
    let catalogue = context.catalogue().await?;
    let record = catalogue.request(id, &Actor::operator(""))?;
    let stored = catalogue.template(&record.template);
    let latest = stored.as_ref().ok().map(|it| it.template.version);
    let is_following = stored.as_ref().is_ok_and(|it| record.is_upgrade_due(it));
    let following = is_following.then(|| EnvironmentAction::Deploy(record.values.clone()));
    let Some(action) = record.granted().cloned().or(following) else { return Ok(None) };

    // The template's maximum lifetime may have been shortened since the request.
    let longest = stored.as_ref().map_or(&record.lifetime, |it| &it.template.lifetime);
    let lifetime = check_lifetime(&record.lifetime, longest).unwrap_or(longest.clone());
    let has_environment = requests::request_state(context, record).await?.1.is_some();
    let begin = async {
        let mut change = match &action {
            EnvironmentAction::Deploy(values) if has_environment || record.version.is_none() => {
                stage_deployment(context, record, stored?, values, &lease).await?
            }
            _ if !has_environment => return Ok(None),
            EnvironmentAction::Remove => {
                let trigger = Trigger::Requested(Request::RemoveEnvironment);
                let options = StageOptions {
                    actor: Some(record.requester.clone()),
                    ..StageOptions::default()
                };
                change::stage_leased(context, id, trigger, &options, Some(&lease)).await?
            }
            _ => return renew_lifetime(context, id, &lifetime, false).await.map(|()| None),
        };
        let environment = Some(change.environment.header.id.clone());
        // The requester may have cancelled in the meantime.
        if update_request(context, id, |it| it.environment = environment).await?.ending.is_some() {
            return Ok(None);
        }
        change.lease = Some(lease);
        change.accept(parallelism, Controls::DEFAULT_RETRIES).await?;
        if record.version.is_none() && action != EnvironmentAction::Remove {
            renew_lifetime(context, id, &lifetime, true).await?;
        }
        Ok(Some(change))
    };
    let (change, error) = match begin.await {
        Err(error @ (Error::Store(_) | Error::Unreadable(_) | Error::Locked { .. })) => {
            return Err(error);
        }
        Err(error) => (None, Some(explain_to_requester(error))),
        Ok(change) => (change, None),
    };
    let record_outcome = |it: &mut RequestRecord| {
        it.pending_action.take_if(|it| Some(&*it) == record.pending_action.as_ref());
        it.followed = latest.filter(|_| is_following).or(it.followed);
        match action {
            EnvironmentAction::Deploy(values) if change.is_some() => {
                let blueprint = change.as_ref().map(|it| it.revision.target.blueprint.spec_id());
                (it.values, it.version, it.blueprint) = (values, latest, blueprint);
            }
            EnvironmentAction::Remove if error.is_none() && it.version.is_none() => {
                it.ending = Some(RequestState::Removed)
            }
            _ => {}
        }
        (it.error, it.lifetime) = (error, lifetime);
    };
    update_request(context, id, record_outcome).await?;
    Ok(change)
}

async fn stage_deployment<'c>(
    context: &'c Context,
    record: &RequestRecord,
    stored: &TemplateRecord,
    values: &Data,
    lease: &Lease,
) -> Result<Change<'c>> {
    let file = templates::spec_of(context, stored, None).await?;
    let mut given = ParameterValues::new();
    // A null value unsets whatever an earlier version left in the environment.
    for name in file.parameters() {
        let value = stored.fixed.get(&name).or(values.get(&name)).cloned().unwrap_or_default();
        let value = match secret::reference(&value) {
            Some(sealed) => secrets::catalogue_vault(context).await?.open(sealed)?.into(),
            None => value,
        };
        given.insert(name, value);
    }
    let site = stored.template.site.as_deref().filter(|_| record.version.is_none());
    let edit = Edit { values: given, site, update_library: true, ..Edit::of(&file) };
    let waivers = Waivers { any_downtime: stored.template.allow_downtime, ..Waivers::default() };
    let options =
        StageOptions { waivers, actor: Some(record.requester.clone()), ..StageOptions::default() };
    let trigger = Trigger::Requested(Request::Spec(edit));
    let change = change::stage_leased(context, &record.id, trigger, &options, Some(lease)).await?;
    let header = &change.environment.header;
    if header.revision > 0 && Some(&header.id) != record.environment.as_ref() {
        return Err(RequestError::NameTaken(record.id.clone()).into());
    }
    Ok(change)
}

/// A renewal never brings the expiry forward, because an operator may have extended it.
async fn renew_lifetime(context: &Context, id: &str, lifetime: &str, is_first: bool) -> Result<()> {
    let (now, end) = (Timestamp::now(), query::show_supervision(context, id).await?.expires_at);
    let instruction = match duration::parse(lifetime).and_then(|it| now.checked_add(it).ok()) {
        Some(new) if is_first || end.is_some_and(|it| it < new) => {
            Instruction::Expire { after: lifetime.into() }
        }
        Some(_) => return Ok(()),
        None => Instruction::NeverExpire,
    };
    supervisor::instruct(context, id, &instruction, now).await.map(drop)
}

async fn update_request(
    context: &Context,
    id: &str,
    edit: impl FnOnce(&mut RequestRecord),
) -> Result<RequestRecord> {
    let (lease, catalogue) = templates::lock_catalogue(context).await?;
    let mut record = catalogue.request(id, &Actor::operator(""))?.clone();
    edit(&mut record);
    context.store.write(&lease, vec![put(REQUEST, id.into(), Some(&record))?]).await?;
    Ok(record)
}

/// Adds advice that suits a requester, who can neither edit the spec nor pass a waiver.
fn explain_to_requester(error: Error) -> String {
    let refusal = match &error {
        Error::NeedsWaiver { why, .. } => why.downcast_ref::<PlanError>(),
        Error::Plan(error) => Some(error),
        _ => None,
    };
    match &error {
        Error::Invalid(found) => {
            error_messages(found) + ". Upgrade it with other values, or tell an operator"
        }
        _ if refusal.is_some_and(|it| !it.downtime().is_empty()) => {
            format!("{error}. An operator can publish the template with that flag")
        }
        _ => error.in_one_line(),
    }
}
