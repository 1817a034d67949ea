//! Finds what has been edited for each role, and chooses the members whose catalogs are compiled.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use ancor_compiler::blueprint::RoleBlueprint;
use ancor_compiler::bundle::Bundle;
use ancor_compiler::code::{Code, CodeRevision};
use ancor_compiler::name::{Digest, InstanceId, RoleName};
use ancor_compiler::plan::ResourceChange;
use ancor_compiler::puppet::{self, ENVIRONMENT};
use ancor_compiler::requirement::Method;
use ancor_compiler::system::Instance;

use super::Previewer;
use crate::puppet::compile::Catalog;
use crate::puppet::environment::{self, ORIGINS};
use crate::source::folder::is_shipped;

/// In a system with more Puppet instances than this, only some members of each role are compiled.
const MAX_COMPILED: usize = 24;

/// One role that Puppet or Ansible configures.
pub(super) struct Subject<'a> {
    pub name: &'a RoleName,
    pub role: &'a RoleBlueprint,
    pub digest: &'a Digest,
    pub code: &'a Bundle,
    /// One for each revision that a member runs. A failed rollout leaves more than one.
    pub bases: Vec<Base<'a>>,
    /// Whether the role has yet to come up, or its files, data or build have changed.
    pub is_edited: bool,
    pub samples: Vec<Sample<'a>>,
    /// How many members the role has after the change.
    pub size: usize,
    /// Whether other members in the role's imports restart a service.
    pub restarts_for_members: bool,
    /// The same for other secrets, and for other certificates.
    pub restarts_for_secrets: bool,
    pub restarts_for_certificates: bool,
}

/// The code that some of a role's members run now.
pub(super) struct Base<'a> {
    pub code: &'a Code,
    /// The role as it was deployed, or `None` if no stored blueprint has this revision any more.
    pub role: Option<&'a RoleBlueprint>,
    /// `None` if the deployed files are unknown.
    pub changed_files: Option<BTreeSet<String>>,
    pub has_new_data: bool,
}

/// One member after the change, and what it is compared with.
pub(super) struct Sample<'a> {
    pub member: &'a Instance,
    /// The same instance before the change, or the one that it replaces, with its files.
    pub former: Option<(&'a Instance, &'a Digest)>,
    /// The index of the member's base, unless the member is new.
    pub base: Option<usize>,
    pub old: Option<Catalog>,
    pub new: Option<Catalog>,
    /// `None` if a catalog is missing or has failed.
    pub changes: Option<Vec<ResourceChange>>,
}

impl Subject<'_> {
    pub fn is_masterless(&self) -> bool {
        matches!(self.role.build.method, Method::Puppet { .. })
    }

    pub fn changed_files(&self) -> BTreeSet<&String> {
        self.bases.iter().flat_map(|it| it.changed_files.iter().flatten()).collect()
    }

    /// Lists each resource once, as it changes on the first member where it does.
    pub fn merged_changes(&self) -> impl Iterator<Item = ResourceChange> {
        // A member that joins an existing role would only repeat the role's whole catalog.
        let is_new = self.bases.is_empty() && self.samples.iter().all(|it| it.former.is_none());
        let shown = self.samples.iter().enumerate();
        let is_compared =
            |it: &Sample| it.former.is_some() && (self.is_edited || it.base.is_some());
        let shown = shown.filter(|(nth, it)| is_compared(it) || (is_new && *nth == 0));
        let mut merged: BTreeMap<_, ResourceChange> = BTreeMap::new();
        for change in shown.flat_map(|(_, it)| it.changes.iter().flatten()) {
            merged.entry(&change.resource).or_insert_with(|| change.clone()).restarts |=
                change.restarts;
        }
        Vec::from_iter(merged.into_values()).into_iter()
    }
}

impl Previewer {
    pub(super) fn subjects(&self) -> Vec<Subject<'_>> {
        let before = self.environment.model.by_role();
        let after = self.after.as_ref().map(|it| it.by_role()).unwrap_or_default();
        let roles = self.blueprint.roles.iter().filter(|it| it.1.build.method.manages_machine());
        let count: usize = roles.clone().filter_map(|it| after.get(it.0)).map(Vec::len).sum();
        let (mut differences, mut mentions) = (HashMap::new(), HashMap::new());
        let mut subjects = Vec::new();
        for (name, role) in roles {
            let Some((digest, code)) = self.files_of(role) else { continue };
            let class = role.build.method.class();
            if class.is_some_and(|it| is_elsewhere(code, it)) {
                continue;
            }
            let old = [name].into_iter().chain(&role.renamed_from).find_map(|it| before.get(it));
            let old = old.map_or(&[][..], Vec::as_slice);
            let codes = old.iter().filter_map(|it| self.code_of(it));
            let revisions: BTreeMap<_, _> = codes.map(|it| (&it.revision, it)).collect();
            let base = |(revision, running)| {
                let deployed = self.deployed(name, role, revision);
                let changed_files =
                    deployed.and_then(|it| self.files_of(it)).map(|(old, files)| {
                        let found = differences.entry((old, digest));
                        found.or_insert_with(|| different_files(files, code)).clone()
                    });
                let has_new_data = deployed.is_none_or(|it| {
                    let [old, new] = [it, role].map(|it| it.role_config.without_versions(name));
                    !old.differs_only_in_code(&new)
                });
                Base { code: running, role: deployed, changed_files, has_new_data }
            };
            let bases: Vec<_> = revisions.into_iter().map(base).collect();
            let is_edited = |it: &Base| {
                it.has_new_data
                    || it.changed_files.as_ref().is_none_or(|it| !it.is_empty())
                    || it.role.is_some_and(|it| !it.build.is_compatible_with(&role.build))
            };
            let is_edited = !self.occasion.keeps_spec()
                && (old.iter().all(|it| !it.has_served) || bases.iter().any(is_edited));
            let members =
                after.get(name).filter(|_| class.is_some()).map_or(&[][..], Vec::as_slice);
            let mut samples: Vec<_> =
                members.iter().map(|it| self.sample(it, old, &bases)).collect();
            // A new member may need an eyaml value that the others do not.
            let has_eyaml = || !environment::ciphertexts(code).is_empty();
            if !is_edited && samples.iter().any(|it| it.base.is_none()) && !has_eyaml() {
                samples.retain(|it| it.base.is_some());
            }
            if count > MAX_COMPILED {
                let text = mentions.entry(digest).or_insert_with(|| node_names(code));
                keep_representatives(&mut samples, text);
            }
            subjects.push(Subject {
                name,
                role,
                digest,
                code,
                bases,
                is_edited,
                samples,
                size: members.len(),
                restarts_for_members: false,
                restarts_for_secrets: false,
                restarts_for_certificates: false,
            });
        }
        subjects
    }

    /// The instances whose stored facts a preview could use.
    pub(super) fn fact_sources(&self) -> BTreeSet<InstanceId> {
        let subjects = self.subjects();
        let formers = subjects.iter().flat_map(|it| &it.samples).filter_map(|it| it.former);
        formers.map(|it| it.0.placement.id.clone()).collect()
    }

    fn files_of(&self, role: &RoleBlueprint) -> Option<(&Digest, &Bundle)> {
        self.bundles.get_key_value(role.build.options.files.as_ref()?)
    }

    fn code_of(&self, instance: &Instance) -> Option<&Code> {
        let config = instance.published.as_ref()?;
        Some(&self.environment.model.role_configs[&config.role_config].code)
    }

    /// Finds the newest stored definition of the role that has this revision. A failed replacement
    /// leaves two of them, and the members that stay have the one with a compatible build.
    fn deployed(
        &self,
        name: &RoleName,
        role: &RoleBlueprint,
        revision: &CodeRevision,
    ) -> Option<&RoleBlueprint> {
        let stored = self.environment.active.iter().chain(&self.environment.committed);
        let roles = stored.filter_map(|it| it.target.blueprint.predecessor_of(name, role));
        let roles = roles.filter(|it| it.role_config.code.revision == *revision);
        roles.min_by_key(|it| !it.build.is_compatible_with(&role.build))
    }

    /// `old` has the role's instances before the change.
    fn sample<'a>(
        &'a self,
        member: &'a Instance,
        old: &[&'a Instance],
        bases: &[Base<'a>],
    ) -> Sample<'a> {
        let model = &self.environment.model;
        let kept = model.instances.get(&member.placement.id).filter(|it| it.published.is_some());
        let replaced = || {
            let at = old.partition_point(|it| it.placement.index < member.placement.index);
            let same_index = old.get(at).filter(|it| it.placement.index == member.placement.index);
            same_index.copied().filter(|it| it.published.is_some())
        };
        let former = kept.or_else(replaced);
        let base = former.and_then(|it| self.code_of(it)).map(|it| &it.revision);
        let base = bases.iter().position(|it| Some(&it.code.revision) == base);
        let deployed =
            base.and_then(|it| bases[it].role).filter(|it| it.build.method.runs_puppet());
        let former = former.zip(deployed.and_then(|it| self.files_of(it)).map(|it| it.0));
        Sample {
            member,
            former,
            base: base.filter(|_| kept.is_some()),
            old: None,
            new: None,
            changes: None,
        }
    }
}

/// Without a site, a class that is not here is assumed to be in the site's `module_path`. A Puppet
/// environment is meant to be complete.
pub(crate) fn is_elsewhere(code: &Bundle, class: &str) -> bool {
    !puppet::has_environment(code) && puppet::manifest_of(code, class).is_none()
}

/// Keeps the first and the last member of each kind, and every member that the code names.
fn keep_representatives(samples: &mut Vec<Sample>, node_names: &str) {
    let mut ends: HashMap<_, [usize; 2]> = HashMap::new();
    for (nth, it) in samples.iter().enumerate() {
        let placement = &it.member.placement;
        ends.entry((&placement.site, &placement.zone, it.base)).or_insert([nth; 2])[1] = nth;
    }
    let (ends, mut positions) = (BTreeSet::from_iter(ends.into_values().flatten()), 0..);
    samples.retain(|it| {
        positions.next().is_some_and(|nth| ends.contains(&nth))
            || node_names.contains(&it.member.placement.name)
    });
}

/// The places where an environment can name a node: its files' names, and its main manifests.
fn node_names(code: &Bundle) -> String {
    let paths = code.below(ENVIRONMENT).map(|it| it.0.to_owned());
    let manifests = code.below(puppet::MAIN_MANIFESTS).map(|it| environment::text(it.1));
    Vec::from_iter(paths.chain(manifests)).join("\n")
}

/// Older versions of ancor stored an editor's temporary files, which do not count.
fn different_files(old: &Bundle, new: &Bundle) -> BTreeSet<String> {
    let paths = old.iter().chain(new.iter()).map(|it| it.0);
    let differs = |path: &&str| {
        let [old, new] = [old, new].map(|it| it.get(path).map(|it| (&it.bytes, it.executable)));
        old != new && is_shipped(path) && *path != ORIGINS
    };
    paths.filter(differs).map(String::from).collect()
}
