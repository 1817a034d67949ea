//! Turns a request into a `Change`: takes the environment's lease, and plans the request.

use std::sync::Arc;
use std::time::Duration;

use ancor_compiler::lower::Intent;
use ancor_compiler::system::Instance;
use ancor_compiler::target::Purpose;
use ancor_store::Lease;

use super::pipeline::{self, Planned, Proposal};
use super::preview::preview_proposal;
use super::{
    Change, Request, StageOptions, Trigger, backups, channel_secrets, manual_repair, request,
    withdrawal,
};
use crate::executor::Controls;
use crate::state::environment::check_name;
use crate::state::trace::TracedIntent;
use crate::state::{Checks, Context, Environment, Revision, kinds, notes, secrets, snapshot};
use crate::{Error, Result};

/// How often a user's change retries the lease while the supervisor's change halts.
const LEASE_RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// Plans a request and verifies the plan. Unless this is a dry run, the returned change holds the
/// environment's lease until the change is dropped.
pub async fn stage<'c>(
    context: &'c Context,
    name: &str,
    request: Request<'_>,
    options: &StageOptions,
) -> Result<Change<'c>> {
    stage_trigger(context, name, Trigger::Requested(request), options).await
}

pub(crate) async fn stage_trigger<'c>(
    context: &'c Context,
    name: &str,
    trigger: Trigger<'_>,
    options: &StageOptions,
) -> Result<Change<'c>> {
    check_name(name)?;
    let lease = match trigger {
        _ if options.dry_run => None,
        // The supervisor never halts other work to get the lease.
        Trigger::FromSupervisor(_) | Trigger::ScheduledBackup(_) => {
            Some(context.store.lease(name).await?)
        }
        _ if options.plan_only => Some(context.store.lease(name).await?),
        _ => Some(lease_for_user(context, name).await?),
    };
    let held = lease.as_ref();
    // These futures are large, and an unoptimized caller would have several copies on its stack.
    let plan = |trigger| Box::pin(stage_leased(context, name, trigger, options, held));
    let repair = || Box::pin(manual_repair::stage_repair(context, name, options, held));
    let Trigger::Requested(request) = trigger else {
        let change = plan(trigger).await?;
        return Ok(Change { lease, ..change });
    };
    let stage = || async {
        match request.clone() {
            Request::Repair => repair().await,
            other => plan(Trigger::Requested(other)).await,
        }
    };
    let change = match held {
        Some(lease) => stage_past_withdrawals(context, lease, &Controls::quiet(), stage).await?,
        None => stage().await?,
    };
    Ok(Change { lease, ..change })
}

/// Calls `stage` while serving withdrawal requests, which must not wait for slow health checks. A
/// withdrawal invalidates the plan, so `stage` is then called again.
pub(super) async fn stage_past_withdrawals<'a, F: Future<Output = Result<Change<'a>>>>(
    context: &Context,
    lease: &Lease,
    controls: &Controls<'_>,
    stage: impl Fn() -> F,
) -> Result<Change<'a>> {
    loop {
        let (change, withdrawn) =
            withdrawal::withdrawing_during(context, lease, controls, Box::pin(stage())).await?;
        if withdrawn.is_empty() {
            return change;
        }
    }
}

/// Takes the environment's lease. If the supervisor holds it for a change or a withdrawal, asks
/// that work to halt and waits. A failover is never halted, because writes are waiting for it.
pub(super) async fn lease_for_user(context: &Context, name: &str) -> Result<Lease> {
    let mut has_asked = false;
    loop {
        let locked = match context.store.lease(name).await.map_err(Error::from) {
            Err(locked @ Error::Locked { .. }) => locked,
            lease => return lease,
        };
        let Ok(snapshot) = snapshot::load(context, name).await else { return Err(locked) };
        let environment = &snapshot.environment;
        let is_supervisors = environment.active.as_ref().is_some_and(Revision::is_supervisors);
        let is_being_promoted =
            |it: &Instance| it.placement.promoted_from.is_some() && !it.has_served;
        let is_replaced = |it: &Instance| it.is_demoted && it.leaving;
        let mut instances = environment.model.instances.values();
        let fails_over = instances.any(|it| is_being_promoted(it) || is_replaced(it));
        let run = environment.live_run().filter(|_| is_supervisors && (has_asked || !fails_over));
        let withdrawal = withdrawal::running_withdrawal(context, environment).await?;
        match run.map(|it| it.id.clone()).or(withdrawal) {
            Some(run) => {
                if !context.notes(name).is_halt_requested(&run).await? {
                    context.notes(name).set(notes::HALT, &run).await?;
                }
                has_asked = true;
            }
            // The supervisor's work has ended, and is about to release the lease.
            None if std::mem::take(&mut has_asked) => {}
            // The holder may have released the lease since the first attempt.
            None => return Ok(context.store.lease(name).await?),
        }
        tokio::time::sleep(LEASE_RETRY_INTERVAL).await;
    }
}

/// Plans a trigger under a lease that the caller keeps. A dry run has no lease.
pub(crate) async fn stage_leased<'c>(
    context: &'c Context,
    name: &str,
    trigger: Trigger<'_>,
    options: &StageOptions,
    lease: Option<&Lease>,
) -> Result<Change<'c>> {
    kinds::refuse_unknown_kinds(context, name).await?;
    let mut environment = match (context.environment(name).await, &trigger) {
        (
            Err(Error::NotFound { .. }),
            Trigger::Requested(Request::Spec(_) | Request::Restore { .. }),
        ) => Environment::new(name)?,
        (Err(Error::NotFound { .. }), Trigger::Requested(Request::Planned(file)))
            if file.header.revision == 0 =>
        {
            Environment::empty(name, file.header.clone())
        }
        // An environment that has never been changed can take the plan file's identity.
        (Ok(mut unused), Trigger::Requested(Request::Planned(file)))
            if (unused.header.revision, file.header.revision) == (0, 0) =>
        {
            unused.header.id = file.header.id.clone();
            unused.header.seed = file.header.seed.clone();
            unused
        }
        (loaded, _) => loaded?,
    };

    let mut proposal = match trigger {
        Trigger::Requested(request) => {
            request::propose(context, &environment, request, options, lease).await?
        }
        Trigger::FromSupervisor(decided) => Proposal::ordered(&environment, decided)?,
        Trigger::ScheduledBackup(role) => {
            request::propose_scheduled_backup(context, &environment, role)?
        }
        Trigger::Proposed(proposal) => *proposal,
    };
    Arc::make_mut(&mut environment.secrets).append(&mut proposal.secrets);
    proposal.waivers = std::mem::take(&mut proposal.waivers).union(&options.waivers);
    if options.no_refresh {
        proposal.checks.get_or_insert_with(Checks::new);
    }
    let (blueprint, force) = (&proposal.blueprint, proposal.waivers.force);
    if !options.dry_run {
        secrets::ensure_ssh_secret(context, &mut environment, blueprint).await?;
    }
    let mut connections =
        pipeline::connect(context, &environment, blueprint.sites(), force).await?;
    if !blueprint.roles.is_empty() {
        pipeline::check_name_is_free(&environment, &connections.providers).await?;
    }
    let catalogs =
        preview_proposal(context, &environment, &mut connections, &mut proposal, options).await?;
    let vault =
        secrets::vault_for(context, &environment, &proposal.blueprint, options.dry_run, force)
            .await?;
    let Planned { target, mut plan, live } =
        pipeline::plan_change(context, &environment, &mut connections, &proposal).await?;

    let Proposal { site, spec_source, intent, cause, restore_secrets, .. } = proposal;
    let (is_reviewed, waivers) = (proposal.reviewed.is_some(), plan.waivers.clone());
    plan.add_notes(proposal.notes);
    let is_healthy = |role: &_| {
        let mut members =
            environment.model.instances.values().filter(|it| it.placement.role == *role);
        members.all(|it| live.is_healthy(it))
    };
    let follows_unfinished = environment.active.is_some();
    let (backups_first, on_backups) =
        backups::choose(context, &environment, &target, &plan, is_healthy);
    let is_new = |it: &String| !plan.notes.contains(it);
    plan.add_notes(Vec::from_iter(on_backups.into_iter().filter(is_new)));
    // A stored plan has these already.
    if !is_reviewed {
        plan.set_catalogs(catalogs);
        plan.add_notes(channel_secrets::review(&environment, &target, restore_secrets)?);
    }
    // A server that takes a change over acts for whoever started it.
    let resumed = environment.active.as_ref().filter(|_| intent == Intent::Resume);
    let actor = options.actor.clone().or_else(|| resumed?.actor.clone());
    let revision =
        Revision { target, spec_source, site, providers: live.providers, waivers, cause, actor };
    let is_stored = environment.fresh_pending().is_some_and(|it| {
        it.revision.target.instances == revision.target.instances && it.plan.steps == plan.steps
    });
    let supersedes_pending = (is_reviewed && is_stored)
        || (intent == Intent::Apply && !environment.is_unchanged_by(&revision, &plan));
    let outdates_pending = !supersedes_pending && revision.target.purpose != Purpose::Teardown;
    if environment.pending.is_some() && outdates_pending && !plan.steps.is_empty() {
        let note = "this is not the stored plan, which it leaves stale; plan that spec again";
        plan.add_notes([note.into()]);
    }
    if options.dry_run && environment.active.is_some() && context.store.is_leased(name).await? {
        let note = "a change is running, so this plan starts from a partly changed system. \
                    Plan again once that change has ended";
        plan.add_notes([note.into()]);
    }
    Ok(Change {
        traced_intent: TracedIntent::of(&environment, &intent, &revision.target),
        context,
        lease: None,
        environment,
        connections,
        vault,
        revision,
        plan,
        lost_volumes: live.lost_volumes,
        repairs: proposal.repairs,
        bundles: proposal.bundles,
        warnings: proposal.warnings,
        is_reviewed,
        supersedes_pending,
        is_accepted: false,
        manual_repair: None,
        backups_first,
        backups: None,
        takes_backups: false,
        follows_unfinished,
    })
}
