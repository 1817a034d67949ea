//! Decides the value that each channel secret has after a change.
//!
//! A secret keeps its value when its role or channel is renamed, because a database often sets its
//! password only once. A secret that was replaced by a secret of another name gets a new value if
//! its name is used again, because the old value may have leaked.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use ancor_compiler::blueprint::Blueprint;
use ancor_compiler::credentials::Secrets;
use ancor_compiler::target::{Purpose, Target};
use ancor_store::Write;

use super::ChangeError;
use crate::state::credentials::key_of_sealed;
use crate::state::environment::SECRET;
use crate::state::secrets::keep_for_redaction;
use crate::state::{Environment, Vault, put};
use crate::{Result, random};

/// The prefix of the keys, among an environment's secrets, that mark a value as replaced.
const REPLACED: &str = "@replaced:";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Name<'a> {
    role: &'a str,
    channel: &'a str,
    secret: &'a str,
}

/// Where a secret of a target gets its value.
enum Origin<'a> {
    /// The secret keeps the value that is stored under its name.
    Kept,
    /// The channel has been renamed, so the secret keeps the value of this old name.
    Renamed(Name<'a>),
    /// The channel could have been renamed from any of several channels.
    Unclear,
    /// A value is stored under this name, but another secret of the channel has replaced it.
    Replaced,
    New,
}

/// An environment's secrets, under the names that their roles have in a target.
struct Comparison<'a> {
    target: &'a Target,
    deployed: Vec<&'a Blueprint>,
    stored: BTreeMap<Name<'a>, &'a String>,
    replaced: BTreeSet<Name<'a>>,
    in_use: BTreeSet<Name<'a>>,
    wanted: BTreeSet<Name<'a>>,
}

impl<'a> Name<'a> {
    fn parse(reference: &'a str) -> Option<Self> {
        let mut parts = reference.splitn(3, '/');
        Some(Self { role: parts.next()?, channel: parts.next()?, secret: parts.next()? })
    }

    fn reference(self) -> String {
        Secrets::reference(&self.role.into(), &self.channel.into(), self.secret)
    }
}

impl fmt::Display for Name<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.role, self.channel, self.secret)
    }
}

fn names(blueprint: &Blueprint) -> impl Iterator<Item = Name<'_>> {
    let channels =
        blueprint.roles.values().flat_map(|it| it.role_config.secrets.values()).flatten();
    channels.flat_map(|(channel, Secrets { owner, names, .. })| {
        names.iter().map(|secret| Name { role: owner.as_str(), channel: channel.as_str(), secret })
    })
}

impl<'a> Comparison<'a> {
    fn new(environment: &'a Environment, target: &'a Target) -> Self {
        let renamed = |name: Name<'a>| {
            target.renames.get(name.role).map(|role| Name { role: role.as_str(), ..name })
        };
        let all = environment.secrets.iter().filter_map(|(key, it)| Some((Name::parse(key)?, it)));
        let mut stored: BTreeMap<_, _> = all.clone().collect();
        stored.extend(all.filter_map(|(name, sealed)| Some((renamed(name)?, sealed))));
        let deployed: Vec<_> = environment.revisions().map(|it| &it.target.blueprint).collect();
        let in_use = deployed.iter().flat_map(|it| names(it)).map(|it| renamed(it).unwrap_or(it));
        let (in_use, wanted) = (in_use.collect(), names(&target.blueprint).collect());
        let replaced = stored.iter().filter(|it| environment.secrets.contains_key(&mark_of(it.1)));
        let replaced = replaced.map(|it| *it.0).collect();
        Self { target, deployed, stored, replaced, in_use, wanted }
    }

    fn origin(&self, name: Name<'a>) -> Origin<'a> {
        if self.stored.contains_key(&name) {
            let is_sibling = |it: &Name| (it.role, it.channel) == (name.role, name.channel);
            let is_replaced = !self.in_use.contains(&name)
                && (self.replaced.contains(&name) || self.in_use.iter().any(is_sibling));
            return if is_replaced { Origin::Replaced } else { Origin::Kept };
        }
        let is_alike = |it: &Name| (it.role, it.secret) == (name.role, name.secret);
        let is_new = |it: &Name| !self.stored.contains_key(it) && !self.has_channel(*it);
        // A removed role may have left volumes, which may need any of its stored secrets.
        let was_in_use = |it: &Name| {
            self.in_use.contains(it) || !(self.is_deployed(it.role) || self.replaced.contains(it))
        };
        let is_gone = |it: &Name| was_in_use(it) && !exports(&self.target.blueprint, *it);
        let gone: Vec<_> = self.stored.keys().filter(|it| is_alike(it) && is_gone(it)).collect();
        let arriving = self.wanted.iter().filter(|it| is_alike(it) && is_new(it)).count();
        match gone[..] {
            _ if gone.is_empty() || !is_new(&name) => Origin::New,
            [&old] if arriving == 1 => Origin::Renamed(old),
            _ => Origin::Unclear,
        }
    }

    fn has_channel(&self, name: Name) -> bool {
        self.deployed.iter().any(|it| exports(it, name))
    }

    fn is_deployed(&self, role: &str) -> bool {
        let former = self.target.renames.iter().filter(|it| it.1.as_str() == role);
        let mut names = former.map(|it| it.0.as_str()).chain([role]);
        names.any(|name| self.deployed.iter().any(|it| it.roles.contains_key(name)))
    }

    fn keeps_data(&self, role: &str) -> bool {
        let build = self.target.blueprint.roles.get(role).map(|it| &it.build);
        build.is_some_and(|it| it.options.stateful || !it.volumes.is_empty())
    }
}

fn mark_of(sealed: &str) -> String {
    format!("{REPLACED}{}", key_of_sealed(sealed))
}

fn exports(blueprint: &Blueprint, name: Name) -> bool {
    blueprint.roles.get(name.role).is_some_and(|it| it.build.exports.contains_key(name.channel))
}

/// Returns the notes for the plan, and refuses a change that could lock a role out of its own data.
/// Unless `may_restore` is set, it also refuses a rollback to a secret that has been replaced.
pub(super) fn review(
    environment: &Environment,
    target: &Target,
    may_restore: bool,
) -> Result<Vec<String>> {
    let (comparison, mut notes) = (Comparison::new(environment, target), Vec::new());
    for &name in &comparison.wanted {
        let role = name.role;
        notes.push(match comparison.origin(name) {
            Origin::Renamed(old) => format!("the secret `{name}` keeps the value of `{old}`"),
            Origin::Replaced if target.purpose == Purpose::Rollback && may_restore => {
                format!("the secret `{name}` goes back to the value that it had")
            }
            Origin::Replaced if target.purpose == Purpose::Rollback => {
                return Err(ChangeError::RestoresChannelSecret { name: name.to_string() }.into());
            }
            Origin::Unclear if comparison.keeps_data(role) => {
                let (role, secret, name) = (role.into(), name.secret.into(), name.to_string());
                return Err(ChangeError::AmbiguousSecret { role, secret, name }.into());
            }
            Origin::Kept => continue,
            _ if !comparison.is_deployed(role) => continue,
            _ => format!(
                "the secret `{name}` gets a new value. If `{role}` has stored an earlier value, \
                 its hooks must update it"
            ),
        });
    }
    Ok(notes)
}

/// Gives each secret of `target` a value. Call this before the change becomes the active change.
pub(super) fn provide(
    environment: &mut Environment,
    vault: &Vault,
    target: &Target,
) -> Result<Vec<Write>> {
    let comparison = Comparison::new(environment, target);
    let stored = comparison.stored.iter().map(|(name, it)| (name.reference(), (*it).clone()));
    let mut values: BTreeMap<_, _> = stored.collect();
    for &name in &comparison.wanted {
        let sealed = match comparison.origin(name) {
            Origin::Kept => continue,
            // `review` has allowed the rollback to restore this value.
            Origin::Replaced if target.purpose == Purpose::Rollback => continue,
            Origin::Renamed(old) => comparison.stored[&old].clone(),
            Origin::Replaced | Origin::Unclear | Origin::New => vault.seal(&random::hex(2))?,
        };
        values.insert(name.reference(), sealed);
    }
    let mut batch = Vec::new();
    for (reference, sealed) in values {
        if environment.secrets.get(&reference) != Some(&sealed) {
            batch.push(put(SECRET, reference.clone(), Some(&sealed))?);
            if let Some(former) = Arc::make_mut(&mut environment.secrets).insert(reference, sealed)
            {
                batch.push(keep_for_redaction(environment, former)?);
            }
        }
    }
    Ok(batch)
}

/// Marks the values that a change has replaced, and unmarks those that it uses again. Marks are
/// keyed by value, so they survive renames and removals. Call this before committing the change.
pub(super) fn mark_replaced(environment: &mut Environment, target: &Target) -> Result<Vec<Write>> {
    let it = Comparison::new(environment, target);
    let values: BTreeSet<_> = it.wanted.iter().filter_map(|name| it.stored.get(name)).collect();
    let is_new_channel = |name: Name| {
        environment.committed.as_ref().is_some_and(|it| !exports(&it.target.blueprint, name))
    };
    let has_successor = |old: &Name| {
        let mut of_role = it.wanted.iter().filter(|new| new.role == old.role);
        of_role.any(|new| new.channel == old.channel || is_new_channel(*new))
    };
    let replaced =
        it.in_use.iter().filter(|old| has_successor(old)).filter_map(|old| it.stored.get(old));
    let replaced: Vec<String> =
        replaced.filter(|it| !values.contains(it)).map(|it| (*it).clone()).collect();
    let restored: Vec<_> = values.iter().map(|it| mark_of(it)).collect();

    let (secrets, mut batch) = (Arc::make_mut(&mut environment.secrets), Vec::new());
    for key in restored {
        batch.extend(secrets.remove(&key).map(|_| Write::Delete { kind: SECRET, key }));
    }
    for sealed in replaced {
        batch.push(put(SECRET, mark_of(&sealed), Some(&sealed))?);
        secrets.insert(mark_of(&sealed), sealed);
    }
    Ok(batch)
}

/// Forgets the old names of renamed roles and channels, so that reusing a name gives new secrets.
pub(super) fn forget_old_names(environment: &mut Environment, target: &Target) -> Vec<Write> {
    let Environment { secrets, model, .. } = environment;
    let wanted: BTreeSet<_> = names(&target.blueprint).collect();
    let value = |it: &Name| secrets.get(&it.reference()).cloned();
    let values: BTreeSet<_> = wanted.iter().filter_map(|it| Some((it.role, value(it)?))).collect();
    let is_old_role = |role: &str| {
        target.former_names.values().any(|names| names.contains(role))
            && !target.blueprint.roles.contains_key(role)
            && model.volumes.values().all(|it| it.role.as_str() != role)
    };
    let is_old = |name: Name, sealed: &String| {
        let has_moved = !wanted.contains(&name) && values.contains(&(name.role, sealed.clone()));
        has_moved || is_old_role(name.role)
    };
    let old = Arc::make_mut(secrets)
        .extract_if(.., |key, sealed| Name::parse(key).is_some_and(|it| is_old(it, sealed)));
    old.map(|(key, _)| Write::Delete { kind: SECRET, key }).collect()
}
