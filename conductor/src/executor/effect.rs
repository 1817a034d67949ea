//! What each kind of step does to the world.

use std::collections::HashMap;
use std::sync::Arc;

use ancor_compiler::bundle::Bundle;
use ancor_compiler::emit;
use ancor_compiler::name::Digest;
use ancor_compiler::plan::{Action, Operation, Step};
use ancor_compiler::system::{Firewall, Phase};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde_json::Value;

use crate::configurer::Lifecycle;
use crate::environment::Environment;
use crate::provider::Provider;
use crate::{Error, Result};

pub struct Effects {
    pub provider: Arc<dyn Provider>,
    /// The files of every build that the plan creates or configures.
    pub files: HashMap<Digest, Arc<Bundle>>,
    /// Go on when `drain` or `terminate` fails.
    pub force: bool,
}

impl Effects {
    /// A step's work, with its own copy of what it needs from a model in which it has begun.
    pub(super) fn of(
        &self,
        step: &Step,
        environment: &Environment,
    ) -> BoxFuture<'static, Result<()>> {
        let (provider, model) = (self.provider.clone(), &environment.model);
        match step.action.clone() {
            Action::CreateNetwork { cidr, .. } => {
                async move { provider.create_network(cidr).await }.boxed()
            }
            Action::RemoveNetwork { cidr, .. } => {
                async move { provider.remove_network(cidr).await }.boxed()
            }
            Action::Firewall { role, firewall } => {
                let exist = model.instances.values().filter(|it| it.phase >= Phase::Created);
                let members = exist.map(|it| &it.placement).filter(|it| it.role == role);
                let members: Vec<_> = members.cloned().collect();
                async move { provider.set_firewall(&members, &firewall).await }.boxed()
            }
            Action::Publish { .. } | Action::Await { .. } | Action::Confirm { .. } => {
                async { Ok(()) }.boxed()
            }
            Action::Instance { id, operation } => {
                let Some(instance) = model.instances.get(&id) else {
                    return async move { Err(Error::Gone(format!("{id} is not in the model"))) }
                        .boxed();
                };
                let build = model.build_of(instance).clone();
                let files = build.handling.files.as_ref().and_then(|digest| self.files.get(digest));
                let mut work = Work {
                    files: files.cloned().unwrap_or_default(),
                    firewall: Firewall::default(),
                    data: Value::Null,
                    force: self.force,
                    lifecycle: Lifecycle {
                        transport: provider.transport(&instance.placement),
                        instance: instance.clone(),
                        build,
                        reason: step.reason,
                    },
                    provider,
                };
                match (&operation, model.firewalls.get(&instance.placement.role)) {
                    (Operation::Create, Some(firewall)) => work.firewall = firewall.value.clone(),
                    (Operation::Configure { .. }, _) => {
                        work.data = emit::instance_data(model, &environment.name, instance)
                            .unwrap_or_default();
                    }
                    _ => {}
                }
                async move { work.perform(&operation).await }.boxed()
            }
        }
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
        match operation {
            Operation::Create => {
                provider.create_instance(placement, &self.firewall).await?;
                lifecycle.install(&self.files).await
            }
            Operation::Configure { .. } => lifecycle.configure(&self.files, &self.data).await,
            Operation::Start => lifecycle.start().await,
            Operation::Ready => lifecycle.await_ready().await,
            Operation::Expose { address } => provider.expose(placement, *address).await,
            Operation::Conceal { address } => provider.conceal(placement, *address).await,
            Operation::Drain => self.parting(lifecycle.drain().await),
            Operation::Stop => {
                self.parting(lifecycle.terminate().await)?;
                self.parting(lifecycle.stop().await)
            }
            Operation::Destroy => provider.destroy_instance(placement).await,
        }
    }

    /// Nothing is in flight on an instance that is gone or has never served, so its hooks cannot
    /// hold up its removal.
    fn parting(&self, outcome: Result<()>) -> Result<()> {
        match outcome {
            Err(Error::Gone(_)) => Ok(()),
            Err(_) if self.force || !self.lifecycle.instance.has_served => Ok(()),
            Err(Error::Hook { what, output }) => Err(Error::Hook {
                what: format!("{what}. To go on regardless, add --force"),
                output,
            }),
            outcome => outcome,
        }
    }
}
