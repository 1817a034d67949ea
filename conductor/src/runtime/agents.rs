//! Upgrades the agents of instances that an older ancor deployed, and that no step touches.

use std::time::Duration;

use ancor_compiler::name::InstanceId;
use ancor_compiler::system::{Instance, Phase};
use ancor_sites::provider::Providers;
use futures_util::{StreamExt, stream};
use tokio::time::timeout;

use super::configurer::{AGENT_VERSION, Lifecycle};
use crate::Result;
use crate::state::{Context, Environment, notes};

const MAX_CONCURRENT: usize = 16;
const TIMEOUT: Duration = Duration::from_secs(60);

/// Returns the names of the instances that could not be upgraded, or were left out because they do
/// not answer. The next call tries again. Once all have the current agent, this only reads a note.
pub(crate) async fn upgrade_all(
    context: &Context,
    environment: &Environment,
    providers: &Providers,
    answers: impl Fn(&InstanceId) -> bool,
) -> Result<Vec<String>> {
    let (notes, model) = (context.notes(&environment.name), &environment.model);
    if notes.get::<u32>(notes::AGENT_VERSION).await? >= Some(AGENT_VERSION) {
        return Ok(Vec::new());
    }
    let has_agent = |it: &&Instance| {
        (Phase::Configuring..Phase::Destroying).contains(&it.phase)
            && !it.placement.site.is_external()
            && it.promoted_to.is_none()
            && !model.build_of(it).method.is_immutable()
    };
    let upgrades = model.instances.values().filter(has_agent).map(|it| {
        let provider = providers.get(&it.placement.site).filter(|_| answers(&it.placement.id));
        let lifecycle = provider.map(|provider| Lifecycle::new(&**provider, model, it));
        let name = it.placement.name.clone();
        async move {
            let Some(lifecycle) = lifecycle else { return Some(name) };
            let outcome = timeout(TIMEOUT, lifecycle.upgrade_agent()).await;
            (!matches!(outcome, Ok(Ok(())))).then_some(name)
        }
    });
    let outcomes = stream::iter(Vec::from_iter(upgrades)).buffer_unordered(MAX_CONCURRENT);
    let left: Vec<_> = outcomes.collect::<Vec<_>>().await.into_iter().flatten().collect();
    if left.is_empty() {
        notes.set(notes::AGENT_VERSION, &AGENT_VERSION).await?;
    }
    Ok(left)
}
