//! Proposes a rolling restart.

use ancor_compiler::lower::Intent;
use ancor_compiler::name::RoleName;
use ancor_compiler::system::Instance;

use crate::change::ChangeError;
use crate::change::pipeline::{Proposal, Repairs, base_revision};
use crate::reconcile::role_index_key;
use crate::state::Environment;
use crate::state::environment::find_instance;
use crate::{Error, Result};

pub(super) fn propose_for_instance(environment: &Environment, name: &str) -> Result<Proposal> {
    base_revision(environment)?;
    propose(environment, vec![find_instance(&environment.model, name)?])
}

pub(super) fn propose_for_role(environment: &Environment, role: &str) -> Result<Proposal> {
    let roles = &base_revision(environment)?.target.blueprint.roles;
    if !roles.contains_key(role) {
        return Err(Error::unknown("role", role, roles.keys().map(RoleName::as_str)));
    }
    let members =
        environment.model.instances.values().filter(|it| it.placement.role.as_str() == role);
    propose(environment, members.collect())
}

/// A chosen instance that has failed is repaired, because its user wants it running again.
fn propose(environment: &Environment, chosen: Vec<&Instance>) -> Result<Proposal> {
    for it in &chosen {
        let role = it.placement.role.clone();
        if it.placement.site.is_external() {
            return Err(ChangeError::RestartOfExternal { role }.into());
        } else if environment.model.build_of(it).method.is_immutable() {
            return Err(ChangeError::RestartOfImmutable { role }.into());
        }
    }
    let intent = Intent::Restart(chosen.iter().map(|it| it.placement.id.clone()).collect());
    let required = chosen.into_iter().map(role_index_key).collect();
    let proposal = Proposal::modifying(environment, intent)?;
    Ok(Proposal { repairs: Some(Repairs { required, ..Repairs::default() }), ..proposal })
}
