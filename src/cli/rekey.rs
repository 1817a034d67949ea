//! `ancor state rekey`: sealing the store with another key, and saying what is left to do.

use std::path::Path;

use ancor_conductor::Result;
use ancor_conductor::config::StoreKind;
use ancor_conductor::runtime::repository::Passwords;
use ancor_conductor::state::rekey::{KeyUser, Rekeyed, rekey};

use super::backend::Backend;
use super::error::CliError;
use super::output;
use super::session::{Cli, Status, done};
use crate::text::counted;

impl Cli {
    /// This is not an operation of the API. A server could not put the key where its next start and
    /// the other servers find it, and a token would be enough to take the store from its owners.
    pub async fn rekey(&self, new_key_file: &Path) -> Result<Status> {
        let Backend::Local(caller) = &self.backend else {
            return Err(CliError::RekeyThroughServer.into());
        };
        let passwords = Passwords::of(&caller.context);
        let user = passwords.as_ref().map(|it| it as &dyn KeyUser);
        let rekeyed = Box::pin(rekey(&caller.context, new_key_file, user)).await?;
        let is_shared = !matches!(caller.context.config.store, StoreKind::Sqlite);
        let summary = format!(
            "The store has the new key. Encrypted {} again, in {}.",
            counted(rekeyed.secrets, "secret"),
            counted(rekeyed.environments.len(), "environment")
        );
        let steps = next_steps(&rekeyed, new_key_file, is_shared).join("\n");
        if self.json {
            output::eprint(&steps);
        }
        done(self.json, &rekeyed, format!("{summary}\n{steps}"))
    }
}

fn next_steps(rekeyed: &Rekeyed, new_key_file: &Path, is_shared: bool) -> Vec<String> {
    let new = new_key_file.display();
    let mut steps = vec![match (&rekeyed.key_file, rekeyed.is_installed) {
        (Some(file), true) => format!("The new key is in {}. Back it up.", file.display()),
        (None, true) => "The new key is in ANCOR_SECRET_KEY. Back it up.".into(),
        (Some(file), false) => format!(
            "Now back up both keys, and replace {} with {new}. A server needs no restart.",
            file.display()
        ),
        (None, false) => format!(
            "Now back up both keys, set ANCOR_SECRET_KEY to the content of {new}, and restart \
             each server that has that variable."
        ),
    }];
    steps
        .extend(is_shared.then(|| "Give the new key to every machine that uses the store.".into()));
    steps.push(match &rekeyed.old_key_file {
        Some(file) => {
            format!("Earlier exports need the old key, which is now in {}.", file.display())
        }
        None => "Earlier exports still need the old key.".into(),
    });
    steps
}
