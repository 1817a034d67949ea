//! Reports the last good backup of each role, from the store alone.

use std::collections::BTreeMap;

use ancor_compiler::name::RoleName;

use super::ReadModel;
use crate::Result;
use crate::state::Context;
use crate::state::last_backups::LastBackup;

impl ReadModel {
    /// Has each role that asks for backups or has had one, and each role with data if there is a repository.
    pub async fn last_backups(&self, context: &Context) -> Result<BTreeMap<RoleName, LastBackup>> {
        let environment = self.environment();
        let Some(blueprint) = environment.latest().map(|it| &it.target.blueprint) else {
            return Ok(BTreeMap::new());
        };
        let with_data =
            Vec::from_iter(blueprint.roles.iter().filter(|it| blueprint.can_back_up(it.0)));
        if with_data.is_empty() {
            return Ok(BTreeMap::new());
        }
        let mut stored = context.notes(&environment.name).last_backups().await?;
        let rows = with_data.into_iter().filter_map(|(name, role)| {
            let is_expected = role.backup.is_some() || context.config.backups.is_some();
            Some((name.clone(), stored.remove(name).or(is_expected.then(LastBackup::default))?))
        });
        Ok(rows.collect())
    }
}
