//! Seals the outputs that contain a secret, such as a URL with a password in it.

use std::collections::BTreeSet;

use ancor_compiler::requirement::Data;
use ancor_compiler::secret;
use ancor_compiler::system::{Output, Outputs};
use serde_json::Value;

use super::StepError;
use super::work::Work;
use crate::Result;
use crate::state::redactor::Redactor;
use crate::state::vault::Vault;

/// `work` belongs to the instance that wrote the outputs.
pub(super) fn seal(written: Data, work: &Work) -> Result<Outputs> {
    let Work { vault, redactor, lifecycle, .. } = work;
    let (role, role_config) = (&lifecycle.instance.placement.role, &lifecycle.role_config);
    let own = role_config.name_for(role);
    let mut outputs = Outputs::new();
    for (key, mut value) in written {
        let (text, mut secrets) = (value.to_string(), BTreeSet::new());
        for (exporter, channels) in &role_config.secrets {
            for (channel, held) in channels {
                let (owner, accepted) = (&held.owner, held.accepted());
                let versions =
                    accepted.iter().flat_map(|(name, all)| all.iter().map(move |it| (name, it)));
                let generated = versions.filter(|it| it.1.reference().is_none());
                let opened =
                    generated.map(|(name, it)| vault.open(&held.reference_to(channel, name, it)));
                if Redactor::of(&opened.collect::<Result<Vec<_>>>()?).finds(&text) {
                    secrets.insert(((exporter != own).then(|| owner.clone()), channel.clone()));
                }
            }
        }
        check_key(&key, redactor)?;
        seal_within(&mut value, vault, redactor)?;
        outputs.insert(key, Output { value, secrets });
    }
    Ok(outputs)
}

fn check_key(key: &str, redactor: &Redactor) -> Result<()> {
    if redactor.finds(key) { Err(StepError::SecretInOutputKey.into()) } else { Ok(()) }
}

fn seal_within(value: &mut Value, vault: &Vault, redactor: &Redactor) -> Result<()> {
    let text = match value {
        Value::Array(items) => {
            return items.iter_mut().try_for_each(|it| seal_within(it, vault, redactor));
        }
        Value::Object(entries) => {
            return entries.iter_mut().try_for_each(|(key, it)| {
                check_key(key, redactor)?;
                seal_within(it, vault, redactor)
            });
        }
        Value::String(text) => text.clone(),
        Value::Number(number) => number.to_string(),
        Value::Bool(_) | Value::Null => return Ok(()),
    };
    if redactor.finds(&text) {
        *value = secret::marker(&vault.seal(&text)?);
    }
    Ok(())
}
