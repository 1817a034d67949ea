//! Previews a proposal for a stored environment.

use std::collections::BTreeMap;
use std::sync::Arc;

use ancor_compiler::blueprint::{Blueprint, RoleBlueprint};
use ancor_compiler::diagnostic::Diagnostic;
use ancor_compiler::lower::Intent;
use ancor_compiler::plan::ResourceChange;

use super::{Occasion, Preview, Previewer, has_code, will_compile};
use crate::change::pipeline::{Connections, Proposal, model_after};
use crate::change::{ChangeError, StageOptions};
use crate::puppet::Puppet;
use crate::state::{Context, Environment, secrets};
use crate::{Error, Result};

/// Settles the revision of each role's code in the proposal, and returns the catalogs' changes.
pub(in crate::change) async fn preview_proposal(
    context: &Context,
    environment: &Environment,
    connections: &mut Connections,
    proposal: &mut Proposal,
    options: &StageOptions,
) -> Result<Vec<ResourceChange>> {
    let puppet = Puppet::find().allowed_if(!options.may_not_run_code);
    let compiles = will_compile(&puppet, &proposal.blueprint);
    let occasion = match proposal.intent {
        _ if proposal.cause.is_some() || !has_code(&proposal.blueprint) => return Ok(Vec::new()),
        Intent::Apply => Occasion::Edit,
        Intent::Rollback => Occasion::Rollback,
        Intent::RotateSecrets(_) if has_new_values(environment, proposal) => Occasion::Edit,
        Intent::RotateSecrets(_) if compiles => Occasion::Rotation,
        Intent::Scale(..) | Intent::Remove(_) | Intent::Replace(_) if compiles => {
            Occasion::Membership
        }
        _ => return Ok(Vec::new()),
    };
    let known_secrets = roles_of(environment, &proposal.blueprint)
        .flat_map(|it| it.role_config.code.secrets.clone())
        .collect();
    // Resolving a spec has done the same. A failed change's code is not in service.
    if let Some(live) = environment.revisions().next().filter(|_| occasion == Occasion::Rollback) {
        let restored = proposal.blueprint.clone();
        proposal.blueprint.keep_code_of(&live.target.blueprint);
        // Without Puppet, nothing else would say which eyaml values the earlier code uses.
        for (name, role) in &mut proposal.blueprint.roles {
            let secrets = restored.roles[name].role_config.code.secrets.clone();
            Arc::make_mut(&mut role.role_config).code.secrets.extend(secrets);
        }
    }

    let mut bundles = BTreeMap::new();
    let roles = roles_of(environment, &proposal.blueprint);
    let builds = roles.map(|it| &it.build).filter(|it| it.method.manages_machine());
    for digest in builds.filter_map(|it| it.options.files.as_ref()) {
        if !bundles.contains_key(digest) {
            // Damaged files are no reason to refuse the change that replaces them.
            let files = match proposal.bundles.get(digest) {
                Some(files) => Some(files.clone()),
                None => environment.load_files(context.store(), digest).await.ok(),
            };
            bundles.extend(files.map(|it| (digest.clone(), it)));
        }
    }
    let force = proposal.waivers.force;
    let mut previewer = Previewer {
        puppet,
        occasion,
        spec_name: proposal.spec_source.as_ref().map(|it| it.name.clone()).unwrap_or_default(),
        environment: environment.clone(),
        blueprint: proposal.blueprint.clone(),
        after: match occasion {
            Occasion::Rotation => Some(environment.model.clone()),
            _ if compiles => model_after(context, environment, connections, proposal).await?,
            _ => None,
        },
        bundles,
        facts: Default::default(),
        known_secrets,
        vault: Some(
            secrets::vault_for(context, environment, &proposal.blueprint, true, force).await?,
        ),
    };
    if compiles {
        previewer.facts = context.notes(&environment.name).facts(previewer.fact_sources()).await?;
    }
    let previewed = tokio::task::spawn_blocking(move || previewer.run()).await;
    let Preview { mut blueprint, catalogs, notes, diagnostics, decrypted, undecrypted } =
        previewed.map_err(|error| Error::Site(error.into()))??;
    if diagnostics.iter().any(Diagnostic::is_error) {
        return Err(Error::Invalid(diagnostics));
    }
    if let Some(role) = undecrypted.into_iter().next().filter(|_| occasion == Occasion::Edit) {
        return Err(ChangeError::EyamlNeedsPuppet { role }.into());
    }
    for (name, values) in decrypted {
        let vault = secrets::vault_to_seal(context, environment).await?;
        let Some(role) = blueprint.roles.get_mut(&name) else { continue };
        for (digest, text) in values {
            Arc::make_mut(&mut role.role_config).code.secrets.insert(digest, vault.seal(&text)?);
        }
    }
    if occasion == Occasion::Rollback && !proposal.restore_secrets && environment.active.is_none() {
        environment
            .revisions()
            .try_for_each(|it| refuse_earlier_secrets(&it.target.blueprint, &blueprint))?;
    }
    proposal.blueprint = blueprint;
    proposal.notes.extend(notes);
    proposal.warnings.extend(diagnostics);
    Ok(catalogs)
}

fn has_new_values(environment: &Environment, proposal: &Proposal) -> bool {
    environment.latest().is_some_and(|it| it.spec_source != proposal.spec_source)
}

/// The roles of the stored blueprints, and of the new one.
fn roles_of<'a>(
    environment: &'a Environment,
    new: &'a Blueprint,
) -> impl Iterator<Item = &'a RoleBlueprint> {
    let stored = environment.revisions().map(|it| &it.target.blueprint);
    stored.chain([new]).flat_map(|it| it.roles.values())
}

/// An eyaml value may have been replaced because it leaked.
fn refuse_earlier_secrets(deployed: &Blueprint, restored: &Blueprint) -> Result<()> {
    for (name, role) in &restored.roles {
        let Some(now) = deployed.predecessor_of(name, role) else { continue };
        let [now, then] = [now, role].map(|it| &it.role_config.code.secrets);
        if then.values().any(|it| now.values().all(|other| other != it)) && !now.is_empty() {
            return Err(ChangeError::RestoresEyamlSecret { role: name.clone() }.into());
        }
    }
    Ok(())
}
