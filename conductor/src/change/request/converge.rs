//! Proposes `role converge`, which runs a role's Puppet or Ansible code again.

use std::collections::BTreeSet;

use ancor_compiler::lower::Intent;

use crate::Result;
use crate::change::pipeline::{Proposal, Repairs, base_revision};
use crate::reconcile::role_index_key;
use crate::runtime::dry_runs;
use crate::state::{Context, Environment};

/// A no-op run on each member shows which members must be withdrawn and drained first.
pub(super) async fn propose(
    context: &Context,
    environment: &Environment,
    role: &str,
) -> Result<Proposal> {
    let revision = base_revision(environment)?;
    let (mut reruns, mut restarts, mut notes) = (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
    for (instance, outcome) in dry_runs::run_all(context, environment, Some(role)).await? {
        let build = environment.model.build_of(instance);
        let cause = match outcome {
            Ok(found) => found.interruption(build).map(|it| format!("the run would change {it}")),
            Err(_) => Some("a no-op run has failed".into()),
        };
        if cause.is_some() { &mut restarts } else { &mut reruns }
            .insert(instance.placement.id.clone());
        notes.extend(cause.map(|it| format!("members of {role} restart, because {it}")));
    }
    let members =
        environment.model.instances.values().filter(|it| it.placement.role.as_str() == role);
    let repairs =
        Some(Repairs { required: members.map(role_index_key).collect(), ..Repairs::default() });
    let proposal =
        Proposal::from_revision(environment, Some(revision), Intent::Converge { reruns, restarts });
    Ok(Proposal { repairs, notes: notes.into_iter().collect(), ..proposal })
}
