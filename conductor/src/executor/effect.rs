//! Turns each kind of step into a future that performs it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use ancor_compiler::bundle::Bundle;
use ancor_compiler::emit;
use ancor_compiler::name::{Digest, InstanceId, RoleName, SiteName};
use ancor_compiler::plan::{Action, Operation, Reason, Step};
use ancor_compiler::requirement::Method;
use ancor_compiler::system::{Firewall, Instance, Phase, SystemModel};
use ancor_compiler::target::{Purpose, Target};
use ancor_sites::layout::{Machine, SiteFirewall};
use ancor_sites::provider::{Provider, Providers};
use ancor_store::Store;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, ok, ready};
use serde_json::Value;

use super::StepError;
use super::core::Found;
use super::report::{ReportWait, is_external};
use super::work::Work;
use crate::Result;
use crate::runtime::backups::StepBackups;
use crate::runtime::checker::Checker;
use crate::runtime::configurer::{CertificateTerms, Failover, Lifecycle, failover_build};
use crate::runtime::master::MasterConnection;
use crate::state::environment::Environment;
use crate::state::redactor::Redactor;
use crate::state::vault::Vault;

pub(crate) struct Effects {
    pub store: Arc<dyn Store>,
    pub providers: Providers,
    pub target: Target,
    /// The instances of each role when the plan begins. No step adds one or changes its role.
    pub members: HashMap<RoleName, Vec<InstanceId>>,
    /// The Puppet master of each site that has instances which run a Puppet agent.
    pub masters: BTreeMap<SiteName, MasterConnection>,
    /// The files of every build that the plan creates or configures.
    pub files: HashMap<Digest, Arc<Bundle>>,
    /// The images that the sites create instances from. Only the trace uses them.
    pub images: BTreeMap<String, String>,
    pub vault: Vault,
    pub redactor: Redactor,
    /// Continue even if a leaving instance cannot be reached, or its hooks fail.
    pub force: bool,
    pub checker: Checker,
    /// The replicas that could be promoted in place of a failed master.
    pub promotion_candidates: BTreeSet<InstanceId>,
    /// Whether a halt also aborts running ready checks, so that a user's change can take over.
    pub aborts_ready_checks: bool,
    /// Whether the plan was stored, and must do no more than it showed.
    pub is_reviewed: bool,
    /// Set if the plan has backup or restore steps.
    pub backups: Option<Arc<StepBackups>>,
}

pub(super) type Effect<T = Found> = BoxFuture<'static, Result<T>>;

impl Effects {
    /// Returns the effect of a step that has begun in the model. The future owns all that it needs.
    pub(super) fn of(&self, step: &Step, environment: &Environment) -> Effect {
        let model = &environment.model;
        let effect = match step.action.clone() {
            Action::CreateNetwork { site, cidr } => {
                let provider = self.provider(&site);
                async move { Ok(provider?.create_network(cidr).await?) }.boxed()
            }
            Action::RemoveNetwork { site, cidr } => {
                let reach = &self.target.limits.reach;
                let is_shared = model.networks.iter().any(|(other, it)| {
                    *other != site && it.value == cidr && reach.get(other) == reach.get(&site)
                });
                let provider = self.provider(&site);
                let remove = async move { Ok(provider?.remove_network(cidr).await?) };
                if is_shared { ok(()).boxed() } else { remove.boxed() }
            }
            Action::Firewall { role, firewall } => self.firewall(model, &role, firewall),
            Action::Publish { .. } | Action::Await { .. } | Action::Confirm { .. } => {
                ok(()).boxed()
            }
            Action::Instance { id, operation: Operation::Ready { .. } }
                if is_external(model, &id) =>
            {
                let wait = ReportWait::of(&self.store, environment, &model.instances[&id]);
                wait.map_or(ok(()).boxed(), |it| it.run().boxed())
            }
            Action::Instance { id, operation: Operation::Job { name, release } } => {
                self.job(environment, &id, name, release, step.reason)
            }
            Action::Instance {
                id,
                operation: operation @ (Operation::Backup | Operation::Restore { .. }),
            } => self.transfer(environment, &id, operation, step.reason),
            Action::Instance { id, operation } => {
                return match self.work(environment, &id, &operation, step.reason) {
                    Ok(Some(work)) => work.run(operation).boxed(),
                    other => ready(other.map(|_| Found::Nothing)).boxed(),
                };
            }
        };
        async { effect.await.map(|()| Found::Nothing) }.boxed()
    }

    pub(super) fn provider(&self, site: &SiteName) -> Result<Arc<dyn Provider>> {
        let provider = self.providers.get(site).cloned();
        provider.ok_or_else(|| StepError::NotConnected(site.clone()).into())
    }

    pub(super) fn members_of<'a>(
        &'a self,
        model: &'a SystemModel,
        role: &RoleName,
    ) -> impl Iterator<Item = &'a Instance> + use<'a> {
        self.members.get(role).into_iter().flatten().filter_map(|id| model.instances.get(id))
    }

    fn firewall(&self, model: &SystemModel, role: &RoleName, firewall: Firewall) -> Effect<()> {
        let mut groups = BTreeMap::new();
        let is_withdrawn =
            |it: &Instance| self.target.withdrawn.iter().any(|other| other.id == it.placement.id);
        let members = self.members_of(model, role);
        let members = members.filter(|it| !is_withdrawn(it) && !it.is_superseded());
        let members = members.filter(|it| it.phase >= Phase::Created);
        for it in members.filter(|it| !it.placement.site.is_external()) {
            // An instance whose failure is tolerated gets its own call, so that it cannot block the
            // others. So does an instance being promoted, which has two roles' firewalls.
            let may_fail = (self.force || it.failure.is_some()) && it.leaving;
            let (peer, site) = (model.promotion_peer(it), &it.placement.site);
            let alone = (may_fail || peer.is_some()).then_some(&it.placement.id);
            let firewalls = || {
                let own = self.site_firewall(model, it, firewall.clone());
                let peer = peer.map(|it| self.current_firewall(model, it));
                Vec::from_iter([own].into_iter().chain(peer))
            };
            let group =
                groups.entry((site, alone)).or_insert_with(|| (Vec::new(), firewalls(), may_fail));
            group.0.push(it.placement.clone());
        }
        let groups = groups.into_iter().map(|((site, _), group)| Ok((self.provider(site)?, group)));
        let groups = groups.collect::<Result<Vec<_>>>();
        let effect = async move {
            for (provider, (members, firewalls, may_fail)) in groups? {
                let outcome = provider.set_firewall(&members, &firewalls).await;
                outcome.or_else(|error| if may_fail { Ok(()) } else { Err(error) })?;
            }
            Ok(())
        };
        effect.boxed()
    }

    /// Returns the firewall that the model has for the instance's role, at the instance's site.
    fn current_firewall(&self, model: &SystemModel, instance: &Instance) -> SiteFirewall {
        let known = model.firewalls.get(&instance.placement.role);
        self.site_firewall(model, instance, known.map(|it| it.value.clone()).unwrap_or_default())
    }

    fn site_firewall(
        &self,
        model: &SystemModel,
        instance: &Instance,
        firewall: Firewall,
    ) -> SiteFirewall {
        let (own, is_on_cloud) = (&instance.placement, instance.placement.flavor.is_some());
        let members = self.members_of(model, &own.role).take_while(|_| is_on_cloud);
        let members = members.filter(|it| it.placement.site == own.site);
        SiteFirewall::new(model, &self.target, (&own.role, &own.site), firewall, members)
    }

    /// Returns `None` for an external member, and for an instance whose name another has taken.
    fn work(
        &self,
        environment: &Environment,
        id: &InstanceId,
        operation: &Operation,
        reason: Reason,
    ) -> Result<Option<Work>> {
        let model = &environment.model;
        let instance = model.instances.get(id).ok_or_else(|| StepError::NotInModel(id.clone()))?;
        if instance.placement.site.is_external() || instance.is_superseded() {
            return Ok(None);
        }
        let build = model.build_of(instance);
        let files = build.options.files.as_ref().and_then(|digest| self.files.get(digest));
        let files = files
            .filter(|_| !build.method.manages_machine() || self.gets_newest_code(model, instance));
        let master = self.masters.get(&instance.placement.site).cloned();
        let mut temporary_replicas =
            environment.active.iter().flat_map(|it| &it.target.temporary_replicas);
        let mut work = Work {
            store: self.store.clone(),
            environment: environment.name.clone(),
            provider: self.provider(&instance.placement.site)?,
            master: master.filter(|_| matches!(build.method, Method::Agent { .. })),
            lifecycle: self.lifecycle(model, instance, reason)?,
            files: files.cloned(),
            firewalls: Vec::new(),
            machine: None,
            data: Value::Null,
            keeps_log: self.target.purpose != Purpose::Teardown,
            failover: None,
            required_backups: self.required_backups(),
            vault: self.vault.clone(),
            redactor: self.redactor.clone(),
            force: self.force,
            is_temporary_replica: temporary_replicas.any(|it| it.id == *id),
        };
        let own = || self.current_firewall(model, instance);
        let peer = || model.promotion_peer(instance).map(|it| self.current_firewall(model, it));
        let machine = || {
            let role = &instance.placement.role;
            let volumes = instance.placement.volumes.values().map(|it| it.id.clone());
            let has_data = |id: &_| model.volumes.get(id).is_some_and(|it| it.has_data);
            Machine {
                placement: instance.placement.clone(),
                build: build.clone(),
                site_firewall: own(),
                family: self.target.blueprint.master_of(role).unwrap_or(role).clone(),
                has_floating_ip: model.floating_ips.contains_key(&instance.placement.address),
                used_volumes: volumes.filter(has_data).collect(),
            }
        };
        match operation {
            Operation::Create => work.machine = Some(machine()),
            Operation::Promote => work.firewalls = [own()].into_iter().chain(peer()).collect(),
            Operation::Release => work.firewalls.extend(peer()),
            Operation::Configure { .. } | Operation::Observe => {
                self.checker.note_configured(id);
                work.machine = build.method.is_immutable().then(machine);
                if instance.placement.shares_host || build.method.container().is_some() {
                    work.lifecycle.endpoints = emit::endpoints(model, instance);
                }
                if let Some(tls) = &work.lifecycle.role_config.tls {
                    work.lifecycle.certificate = CertificateTerms::of(environment, instance, tls);
                }
                work.data =
                    emit::instance_data(model, &environment.name, instance).unwrap_or_default();
            }
            _ => {}
        }
        use Operation::{CatchUp, Demote, Fence, Promote};
        if matches!(operation, CatchUp | Demote | Fence | Promote) {
            work.failover = self.failover(environment, instance, reason)?;
            let masters = work.failover.iter().flat_map(|it| it.masters.iter().chain(&it.failed));
            if let Some(it) = masters.into_iter().find(|it| it.instance.placement.id == *id) {
                work.lifecycle.build = it.build.clone();
            }
        }
        Ok(Some(work))
    }

    /// A member that a rollout has not reached may still get new member lists. It must apply those
    /// with the code that it has, because its build already names the new files.
    fn gets_newest_code(&self, model: &SystemModel, instance: &Instance) -> bool {
        let Some(config) = &instance.published else { return false };
        let (code, role) =
            (&model.role_configs[&config.role_config].code, &instance.placement.role);
        let wanted = self.target.blueprint.roles.get(role);
        !instance.has_served
            || wanted.is_some_and(|it| {
                it.role_config.code == *code && it.build == *model.build_of(instance)
            })
    }

    pub(super) fn lifecycle(
        &self,
        model: &SystemModel,
        of: &Instance,
        reason: Reason,
    ) -> Result<Lifecycle> {
        Ok(Lifecycle { reason, ..Lifecycle::new(&*self.provider(&of.placement.site)?, model, of) })
    }

    /// Returns the failover in which `part` is the replica, the old master or the new master.
    fn failover(
        &self,
        environment: &Environment,
        part: &Instance,
        reason: Reason,
    ) -> Result<Option<Failover>> {
        let model = &environment.model;
        let is_new = |it: &&Instance| {
            let Some(replica) = it.placement.promoted_from.as_ref() else { return false };
            let has_same_role = it.placement.role == part.placement.role;
            !it.leaving && (*replica == part.placement.id || has_same_role)
        };
        let Some(new) = model.instances.values().find(is_new) else { return Ok(None) };
        let Some(replica) = model.promotion_peer(new) else { return Ok(None) };
        let wanted = environment.active.as_ref().map(|it| &it.target.blueprint.roles);
        let with_hooks = |instance: &Instance| {
            let parts = [instance, new, replica];
            let wanted =
                parts.iter().filter_map(|it| Some(&*wanted?.get(&it.placement.role)?.build));
            let build = failover_build(parts.map(|it| &**model.build_of(it)), wanted.collect());
            self.lifecycle(model, instance, reason)
                .map(|it| Lifecycle { build: build.into(), ..it })
        };
        let leaving = model.instances.values().filter(|it| it.leaving);
        let leaving = leaving.filter(|it| it.placement.role == new.placement.role);
        let old = leaving.clone().filter(|it| it.may_take_writes());
        let old = old.map(with_hooks).collect::<Result<Vec<_>>>()?;
        let (failed, masters): (Vec<_>, _) =
            old.into_iter().partition(|it| it.instance.failure.is_some());
        let candidates = model.instances.values().take_while(|_| !failed.is_empty()).filter(|it| {
            (&it.placement.role, it.phase) == (&replica.placement.role, Phase::Ready)
                && self.promotion_candidates.contains(&it.placement.id)
                && it.placement.id != replica.placement.id
        });
        let other_replicas = candidates.map(with_hooks).collect::<Result<_>>()?;
        let abandoned = leaving.filter(|it| it.is_being_promoted());
        // A machine refuses the hooks of an instance without data, so use its replica's hooks.
        let abandoned = abandoned.filter_map(|it| {
            if it.published.is_some() { Some(it) } else { model.promotion_peer(it) }
        });
        let abandoned = abandoned.map(with_hooks).collect::<Result<_>>()?;
        let (replica, force) = (with_hooks(replica)?, self.force);
        Ok(Some(Failover { replica, masters, failed, other_replicas, abandoned, force }))
    }
}
