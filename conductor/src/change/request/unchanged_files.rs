//! Avoids replacing instances whose files are unchanged but were read differently.
//!
//! Deployed files can include an editor's temporary files, or a copy in place of a link. Reading
//! the same folder now gives another digest, though the user has changed nothing.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use ancor_compiler::blueprint::Blueprint;
use ancor_compiler::bundle::{Bundle, File};
use ancor_compiler::resolve::Resolved;

use crate::Result;
use crate::source::filtered;
use crate::source::folder::is_shipped;
use crate::state::{Context, Environment};

/// Gives each role with unchanged files the `content` digest that it has in `deployed`.
pub(super) async fn keep_unchanged_content(
    context: &Context,
    environment: &Environment,
    deployed: &Blueprint,
    resolved: &mut Resolved,
) -> Result<()> {
    let mut loaded = HashMap::new();
    for (name, role) in &mut resolved.blueprint.roles {
        let Some(old) = deployed.predecessor_of(name, role).map(|it| &it.build) else { continue };
        let new = &role.build;
        let (Some(old_files), Some(new_files)) = (&old.options.files, &new.options.files) else {
            continue;
        };
        if old.content == new.content || old.method != new.method {
            continue;
        }
        let old_files = match loaded.entry(old_files) {
            Entry::Occupied(it) => it.into_mut(),
            // Damaged files are no reason to refuse the change that replaces them.
            Entry::Vacant(it) => {
                let files = environment.load_files(context.store(), old_files).await;
                it.insert(files.ok().map(|it| filtered(&it, is_shipped)))
            }
        };
        let Some(old_files) = old_files else { continue };
        if resolved.bundles.get(new_files).is_some_and(|it| is_same(old_files, it)) {
            Arc::make_mut(&mut role.build).content = old.content.clone();
        }
    }
    Ok(())
}

/// Returns true if the bundles are equal, except that `new` may have links where `old` has copies.
fn is_same(old: &Bundle, new: &Bundle) -> bool {
    let is_alike = |a: &File, b: &File| {
        (&a.bytes, a.executable, a.is_link) == (&b.bytes, b.executable, b.is_link)
    };
    let is_in_new = |(path, file): (&str, &File)| {
        let found = if file.is_link { new.get(path) } else { new.follow(path) };
        found.is_some_and(|it| is_alike(it, file))
    };
    let is_in_old = |(path, file): (&str, &File)| {
        old.get(path).is_some() || (file.is_link && old.below(path).next().is_some())
    };
    old.iter().all(is_in_new) && new.iter().all(is_in_old)
}
