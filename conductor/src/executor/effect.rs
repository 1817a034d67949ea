//! What each kind of step does to the world.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use ancor_compiler::bundle::Bundle;
use ancor_compiler::emit;
use ancor_compiler::name::{Digest, InstanceId, RoleName, SiteName};
use ancor_compiler::plan::{Action, Operation, Reason, Step};
use ancor_compiler::system::{Firewall, Phase, SystemModel};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde_json::Value;

use crate::configurer::Lifecycle;
use crate::environment::Environment;
use crate::provider::{Provider, Providers};
use crate::{Error, Result};

pub struct Effects {
    pub providers: Providers,
    /// The files of every build that the plan creates or configures.
    pub files: HashMap<Digest, Arc<Bundle>>,
    /// Go on when a leaving instance cannot be reached, or its hooks fail.
    pub force: bool,
}

type Effect = BoxFuture<'static, Result<()>>;

impl Effects {
    /// A step's work, with its own copy of what it needs from a model in which it has begun.
    pub(super) fn of(&self, step: &Step, environment: &Environment) -> Effect {
        let (model, nothing) = (&environment.model, || Ok(async { Ok(()) }.boxed()));
        let effect = match step.action.clone() {
            Action::CreateNetwork { site, cidr } => {
                self.provider(&site).map(|it| async move { it.create_network(cidr).await }.boxed())
            }
            Action::RemoveNetwork { site, cidr } => {
                let is_shared =
                    model.networks.iter().any(|(other, it)| *other != site && it.value == cidr);
                let remove =
                    |it: Arc<dyn Provider>| async move { it.remove_network(cidr).await }.boxed();
                if is_shared { nothing() } else { self.provider(&site).map(remove) }
            }
            Action::Firewall { role, firewall } => self.firewall(model, &role, firewall),
            Action::Publish { .. } | Action::Await { .. } | Action::Confirm { .. } => nothing(),
            Action::Instance { id, operation } => {
                self.operate(environment, &id, operation, step.reason)
            }
        };
        effect.unwrap_or_else(|error| async { Err(error) }.boxed())
    }

    fn provider(&self, site: &SiteName) -> Result<Arc<dyn Provider>> {
        let provider = self.providers.get(site).cloned();
        provider.ok_or_else(|| Error::Site(format!("the site `{site}` is not connected")))
    }

    fn firewall(&self, model: &SystemModel, role: &RoleName, firewall: Firewall) -> Result<Effect> {
        let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
        let members = model.instances.values().filter(|it| it.placement.role == *role);
        for it in members.filter(|it| it.phase >= Phase::Created) {
            // One that may fail goes alone, so that it cannot keep the rules from another.
            let may_fail = (self.force && it.leaving).then_some(&it.placement.id);
            groups.entry((&it.placement.site, may_fail)).or_default().push(it.placement.clone());
        }
        let groups = groups.into_iter().map(|((site, may_fail), members)| {
            Ok((self.provider(site)?, members, may_fail.is_some()))
        });
        let groups = groups.collect::<Result<Vec<_>>>()?;
        let effect = async move {
            for (provider, members, may_fail) in groups {
                let outcome = provider.set_firewall(&members, &firewall).await;
                outcome.or_else(|error| if may_fail { Ok(()) } else { Err(error) })?;
            }
            Ok(())
        };
        Ok(effect.boxed())
    }

    fn operate(
        &self,
        environment: &Environment,
        id: &InstanceId,
        operation: Operation,
        reason: Reason,
    ) -> Result<Effect> {
        let model = &environment.model;
        let instance = model.instances.get(id);
        let instance = instance.ok_or_else(|| Error::Gone(format!("{id} is not in the model")))?;
        let (provider, build) =
            (self.provider(&instance.placement.site)?, model.build_of(instance).clone());
        let files = build.handling.files.as_ref().and_then(|digest| self.files.get(digest));
        let transport = provider.transport(&instance.placement);
        let mut work = Work {
            files: files.cloned().unwrap_or_default(),
            firewall: Firewall::default(),
            data: Value::Null,
            force: self.force,
            lifecycle: Lifecycle { transport, instance: instance.clone(), build, reason },
            provider,
        };
        match (&operation, model.firewalls.get(&instance.placement.role)) {
            (Operation::Create, Some(firewall)) => work.firewall = firewall.value.clone(),
            (Operation::Configure { .. }, _) => {
                work.data =
                    emit::instance_data(model, &environment.name, instance).unwrap_or_default();
            }
            _ => {}
        }
        Ok(async move { work.perform(&operation).await }.boxed())
    }
}

struct Work {
    provider: Arc<dyn Provider>,
    lifecycle: Lifecycle,
    files: Arc<Bundle>,
    firewall: Firewall,
    data: Value,
    force: bool,
}

impl Work {
    async fn perform(&self, operation: &Operation) -> Result<()> {
        let Work { provider, lifecycle, .. } = self;
        let placement = &lifecycle.instance.placement;
        let outcome = match operation {
            Operation::Create => {
                provider.create_instance(placement, &self.firewall).await?;
                lifecycle.install(&self.files).await
            }
            Operation::Configure { .. } => lifecycle.configure(&self.files, &self.data).await,
            Operation::Start => lifecycle.start().await,
            Operation::Ready { watch } => lifecycle.await_ready(*watch).await,
            Operation::Expose { address } => provider.expose(placement, *address).await,
            Operation::Conceal { address } => provider.conceal(placement, *address).await,
            Operation::Drain => return self.parting(lifecycle.drain().await),
            Operation::Stop => {
                self.parting(lifecycle.terminate().await)?;
                return self.parting(lifecycle.stop().await);
            }
            Operation::Destroy => return provider.destroy_instance(placement).await,
        };
        if lifecycle.instance.leaving { self.parting(outcome) } else { outcome }
    }

    /// Nothing is in flight on an instance that is gone or has never served, so it cannot hold up
    /// its own removal.
    fn parting(&self, outcome: Result<()>) -> Result<()> {
        let advised = |what| format!("{what}. To go on regardless, add --force");
        match outcome {
            Err(Error::Gone(_)) => Ok(()),
            Err(_) if self.force || !self.lifecycle.instance.has_served => Ok(()),
            Err(Error::Hook { what, output }) => Err(Error::Hook { what: advised(what), output }),
            Err(Error::Site(what)) => Err(Error::Site(advised(what))),
            outcome => outcome,
        }
    }
}
