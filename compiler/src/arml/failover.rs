//! Checks each role's `failover`: an instance of the named role must be able to replace the master.

use foldhash::HashMap;

use super::link::find_role;
use super::role::Draft;
use crate::requirement::Role;
use crate::yaml::Reader;

pub(super) fn link(reader: &mut Reader, drafts: &mut [Draft]) {
    let mut masters = HashMap::default();
    for at in 0..drafts.len() {
        let Some((name, span)) = drafts[at].failover else { continue };
        let Some(id) = find_role(reader, drafts, name, span) else { continue };
        let (master, replica) = (&drafts[at].role, &drafts[id.0]);
        let incompatibility = match masters.insert(id, master.slug.clone()) {
            Some(other) => Some((
                format!("it is the `failover` of `{other}` too"),
                "give each master replicas of its own",
            )),
            None => incompatibility(master, replica),
        };
        if let Some((why, help)) = incompatibility {
            let message = format!("`{name}` cannot take over from `{}`: {why}", master.slug);
            reader
                .error("bad-failover", span, message)
                .with_related(replica.role.span, "the replicas")
                .with_help(help);
        }
        let master = &mut drafts[at].role;
        (master.failover, master.max) = (Some((id, span)), master.max.or(Some(1)));
    }
}

/// If the replica cannot replace the master, returns the reason and the fix.
fn incompatibility(master: &Role, replica: &Draft) -> Option<(String, &'static str)> {
    let channels =
        |role: &Role| Vec::from_iter(role.exports.iter().map(|it| (it.name.clone(), it.channel)));
    let paths = |role: &Role| {
        Vec::from_iter(
            role.volumes.iter().map(|(key, it)| (key.clone(), it.path.clone(), it.is_shared)),
        )
    };
    let imports_master =
        replica.imports.iter().any(|it| it.role == master.slug.as_str() && !it.weak);
    let (why, help) = if master.min.max(master.max.unwrap_or(0)) > 1 {
        ("a master can have only one instance", "remove the master's `min` and `max`")
    } else if replica.failover.is_some() || replica.role.is_external() {
        ("it is external, or has a `failover` of its own", "name the role of the replicas")
    } else if master.is_stable || replica.role.is_stable {
        ("a promotion changes a member's role", "remove `identity: stable` from both")
    } else if !imports_master {
        (
            "it does not import the master, or the import is weak",
            "import the channel that it replicates over",
        )
    } else if replica.exports_known && channels(master) != channels(&replica.role) {
        (
            "their exports differ",
            "a promoted replica keeps its ports, so give both the same channels",
        )
    } else if paths(master) != paths(&replica.role) {
        (
            "their volumes differ",
            "a promoted replica keeps its volumes, so give both the same names and paths",
        )
    } else {
        return None;
    };
    Some((why.into(), help))
}
