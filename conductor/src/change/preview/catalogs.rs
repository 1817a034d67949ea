//! Compiles the catalogs of the chosen members, and compares them.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::Path;

use ancor_compiler::name::Digest;
use ancor_compiler::requirement::Hook;
use ancor_compiler::system::{Instance, SystemModel};
use ancor_compiler::{emit, secret};
use serde_json::{Value, json};

use super::subject::{Sample, Subject};
use super::{Previewer, credentials};
use crate::Result;
use crate::config::SEALED;
use crate::puppet::Puppet;
use crate::puppet::compile::{self, Catalog, Node, Request, STAND_IN};
use crate::puppet::diff::Comparison;
use crate::puppet::environment::Origins;
use crate::puppet::facts::{self, Reported};
use crate::state::Redactor;

/// Identifies a catalog by the positions of its subject and its sample.
type Key = (usize, usize, Side);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Side {
    Old,
    New,
    /// Like `New`, but every imported member has another name and address.
    OtherMembers,
    /// Like `New`, but with other values for the secrets that a rotation can change.
    OtherSecrets,
    /// Like `New`, but with other certificate files.
    OtherCertificates,
}

impl Previewer {
    pub(super) fn compile(&self, subjects: &mut [Subject]) -> Result<()> {
        let (Puppet::At(program), Some(after)) = (&self.puppet, &self.after) else { return Ok(()) };
        let mut catalogs = self.compile_all(program, after, subjects, false)?;
        // A manifest may parse or validate a secret, and then it needs the real one.
        let may_need_secrets = |(key, it): (&Key, &Catalog)| {
            let has_parameters =
                subjects[key.0].role.role_config.secret_parameters().next().is_some();
            it.error.as_ref().is_some_and(|it| !it.is_syntax && it.missing_module.is_none())
                && (has_parameters || !it.secrets.is_empty())
                && subjects[key.0].is_masterless()
        };
        let reveals = self.vault.is_some() && catalogs.iter().any(may_need_secrets);
        if reveals {
            catalogs = self.compile_all(program, after, subjects, true)?;
        }
        for (at, subject) in subjects.iter_mut().enumerate() {
            let (role, origins) = (subject.name, &Origins::of(subject.code));
            let compare = |old: &Catalog, new: &Catalog| {
                let comparison = Comparison { role, old, new, origins, hides_values: reveals };
                (old.error.is_none() && new.error.is_none()).then(|| comparison.changes())
            };
            for (nth, sample) in subject.samples.iter_mut().enumerate() {
                let [old, new, other] = [Side::Old, Side::New, Side::OtherMembers]
                    .map(|side| catalogs.remove(&(at, nth, side)));
                sample.changes = match (&old, &new) {
                    (Some(old), Some(new)) => compare(old, new),
                    (None, Some(new)) if sample.base.is_none() => compare(&Catalog::default(), new),
                    _ => None,
                };
                // A new machine has no service to interrupt.
                let replaced =
                    sample.changes.iter_mut().flatten().filter(|_| sample.base.is_none());
                replaced.for_each(|it| it.restarts = false);
                let moved = new.as_ref().zip(other.as_ref()).and_then(|(a, b)| compare(a, b));
                subject.restarts_for_members |= moved.iter().flatten().any(|it| it.restarts);
                let mut changes_for = |side| {
                    let other = catalogs.remove(&(at, nth, side));
                    new.as_ref().zip(other).and_then(|(a, b)| compare(a, &b)).unwrap_or_default()
                };
                subject.restarts_for_secrets |=
                    changes_for(Side::OtherSecrets).iter().any(|it| it.restarts);
                subject.restarts_for_certificates |= changes_for(Side::OtherCertificates)
                    .iter()
                    .any(credentials::restarts_for_content);
                // If nothing was edited, other members are the cause of any change.
                let changes = sample.changes.iter().flatten().filter(|_| !subject.is_edited);
                subject.restarts_for_members |= changes.into_iter().any(|it| it.restarts);
                (sample.old, sample.new) = (old, new);
            }
        }
        Ok(())
    }

    fn compile_all(
        &self,
        program: &Path,
        after: &SystemModel,
        subjects: &[Subject],
        reveals: bool,
    ) -> Result<BTreeMap<Key, Catalog>> {
        let mut versions: BTreeMap<&Digest, (Vec<Key>, Vec<Node>)> = BTreeMap::new();
        for (at, subject) in subjects.iter().enumerate() {
            for (nth, sample) in subject.samples.iter().enumerate() {
                for (side, files, node) in self.nodes(after, subject, sample, nth == 0, reveals)? {
                    let (keys, nodes) = versions.entry(files).or_default();
                    keys.push((at, nth, side));
                    nodes.push(node);
                }
            }
        }
        let Some(first) = subjects.iter().find(|_| !versions.is_empty()) else {
            return Ok(BTreeMap::new());
        };
        let folder = subjects.iter().find(|it| it.is_masterless()).unwrap_or(first);
        let key_folder =
            Path::new(".").join(&self.spec_name).with_file_name(Origins::of(folder.code).root);
        let (mut request, mut keys) =
            (Request { reveals, key_folder, ..Request::default() }, Vec::new());
        for (digest, reference) in &self.known_secrets {
            let text = self.vault.as_ref().filter(|_| reveals).map(|it| it.open(reference));
            request.secrets.insert(digest.clone(), text.transpose()?);
        }
        for (files, (own_keys, nodes)) in versions {
            keys.extend(own_keys);
            request.versions.push((&self.bundles[files], nodes));
        }
        let mut catalogs =
            Vec::from_iter(compile::compile(program, &request)?.into_iter().flatten());
        if reveals {
            self.hide_real_secrets(&mut catalogs, &request)?;
        }
        Ok(keys.into_iter().zip(catalogs).collect())
    }

    /// The values of attributes are hidden anyway, but a title or an error may have a secret too.
    fn hide_real_secrets(&self, catalogs: &mut [Catalog], request: &Request) -> Result<()> {
        let eyaml =
            catalogs.iter().flat_map(|it| it.secrets.values()).chain(request.secrets.values());
        let mut secrets: Vec<String> = eyaml.flatten().cloned().collect();
        if let Some(vault) = &self.vault {
            let configs = self.blueprint.roles.values().map(|it| &it.role_config);
            for config in configs.chain(self.environment.model.role_configs.values()) {
                secrets.extend(
                    config
                        .secret_parameters()
                        .map(|it| vault.open(it))
                        .collect::<Result<Vec<_>>>()?,
                );
            }
        }
        let redactor = Redactor::of(&secrets);
        for catalog in catalogs {
            catalog.error.iter_mut().for_each(|it| it.message = redactor.text(&it.message));
            let resources = std::mem::take(&mut catalog.resources).into_iter();
            catalog.resources = resources.map(|(name, it)| (redactor.text(&name), it)).collect();
            let refreshes = catalog.resources.values_mut().flat_map(|it| &mut it.refreshes);
            refreshes.for_each(|it| *it = redactor.text(it));
        }
        Ok(())
    }

    /// Returns nothing for a member whose code and data both stay the same, unless a rotation
    /// is being prepared.
    fn nodes<'a>(
        &self,
        after: &SystemModel,
        subject: &Subject<'a>,
        sample: &Sample<'a>,
        is_first: bool,
        reveals: bool,
    ) -> Result<Vec<(Side, &'a Digest, Node)>> {
        let node = |model, instance, side| self.node(model, instance, subject, side, reveals);
        let Some(mut new) = node(after, sample.member, Side::New)? else { return Ok(Vec::new()) };
        let (mut nodes, config) = (Vec::new(), &subject.role.role_config);
        let reloads = subject.role.build.hooks.contains_key(&Hook::Reload);
        if is_first && reloads && self.checks_credentials(subject) {
            let sides = [
                (Side::OtherSecrets, !config.secrets.is_empty()),
                (Side::OtherCertificates, config.tls.is_some()),
            ];
            for (side, _) in sides.into_iter().filter(|it| it.1) {
                nodes
                    .extend(node(after, sample.member, side)?.map(|it| (side, subject.digest, it)));
            }
        }
        if let Some((instance, files)) = sample.former
            && let Some(old) = node(&self.environment.model, instance, Side::Old)?
        {
            if subject.is_edited
                || sample.base.is_none()
                || old.data["imports"] != new.data["imports"]
            {
                nodes.push((Side::Old, files, old));
            } else if nodes.is_empty() {
                return Ok(nodes);
            }
        }
        if is_first && subject.is_edited && reloads && !subject.role.role_config.imports.is_empty()
        {
            let (data, facts) = (with_other_members(new.data.clone()), new.facts.clone());
            nodes.push((Side::OtherMembers, subject.digest, Node { data, facts, decrypts: false }));
        }
        new.decrypts = self.vault.is_some() && subject.is_masterless();
        nodes.push((Side::New, subject.digest, new));
        Ok(nodes)
    }

    fn node(
        &self,
        model: &SystemModel,
        instance: &Instance,
        subject: &Subject,
        side: Side,
        reveals: bool,
    ) -> Result<Option<Node>> {
        let Some(mut data) = emit::instance_data(model, &self.environment.name, instance) else {
            return Ok(None);
        };
        // A channel's secret is random, so its stand-in is always as good.
        let vault = self.vault.as_ref().filter(|_| reveals);
        let paths = secret::replace(&mut data, &mut |reference| {
            let is_other =
                side == Side::OtherSecrets && credentials::has_phases(subject, reference);
            let suffix = if is_other { "0" } else { "" };
            match vault {
                Some(vault) if reference.starts_with(SEALED) => {
                    vault.open(reference).map(|it| it + suffix)
                }
                _ => {
                    Ok(format!("{STAND_IN}{}", Digest::of_parts([&format!("{reference}{suffix}")])))
                }
            }
        })?;
        if side == Side::OtherCertificates {
            credentials::move_certificates(&mut data);
        }
        data["ancor"]["secret_paths"] = paths.into();
        let os = model.build_of(instance).os();
        let facts = facts::for_preview(&data["ancor"], os, self.reported(subject, instance, os));
        Ok(facts.map(|facts| Node { data, facts, decrypts: false }))
    }

    /// Finds the instance's own facts, or else those of a similar member of its role.
    pub(super) fn reported(
        &self,
        subject: &Subject,
        instance: &Instance,
        os: &str,
    ) -> Option<Reported<'_>> {
        let own =
            self.facts.get(&instance.placement.id).map(|facts| Reported { facts, is_own: true });
        let others = subject.samples.iter().filter_map(|it| Some(it.former?.0));
        let mut similar = others.filter(|it| {
            it.placement.site == instance.placement.site
                && self.environment.model.build_of(it).os() == os
        });
        own.or_else(|| {
            let facts = similar.find_map(|it| self.facts.get(&it.placement.id))?;
            Some(Reported { facts, is_own: false })
        })
    }
}

/// A member that imports its own role keeps its own entry.
fn with_other_members(mut data: Value) -> Value {
    let own = data["ancor"]["instance"].clone();
    let roles = data["imports"].as_object_mut().into_iter().flat_map(|it| it.values_mut());
    for members in roles.filter_map(Value::as_object_mut) {
        let other = |(name, mut member): (String, Value)| {
            let address = member["ip_address"].as_str().and_then(|it| it.parse::<Ipv4Addr>().ok());
            member["ip_address"] =
                json!(address.map(|it| Ipv4Addr::from_bits(it.to_bits() ^ 1 << 16)));
            (if own == name { name } else { format!("{name}-other") }, member)
        };
        *members = std::mem::take(members).into_iter().map(other).collect();
    }
    data
}
