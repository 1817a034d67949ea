//! `ancor volume`: listing and deleting volumes.

use ancor_conductor::Result;
use ancor_conductor::query::VolumeRow;
use clap::Subcommand;

use super::change::ask;
use super::options::Confirm;
use super::output::{cells, rows};
use super::session::{Cli, Status, done};
use crate::api::operations::volumes::{ListVolumes, Purge, PurgeVolume, VolumePath};
use crate::api::{Path, Query};
use crate::text::or_dash;

#[derive(Subcommand)]
pub enum VolumeCommand {
    /// List volumes, including those of removed roles or of a removed environment
    List,
    /// Permanently delete a volume and its data, after asking for confirmation
    Purge {
        name: String,
        /// Do not back the volume up first, even if ancor.yaml has `backups`
        #[arg(long)]
        no_backup: bool,
        #[command(flatten)]
        confirm: Confirm,
    },
}

impl Cli {
    pub async fn volume(&self, command: VolumeCommand) -> Result<Status> {
        match command {
            VolumeCommand::List => {
                let volumes = self.list::<ListVolumes>(self.within()).await?;
                let header =
                    ["NAME", "ROLE", "INDEX", "VOLUME", "SITE", "SIZE", "STATE", "INSTANCE"];
                rows(self.json, &volumes, header, |it| {
                    let VolumeRow { name, role, index, volume, site, size, state, .. } = it;
                    let instance = or_dash(it.instance.as_ref());
                    cells![name, role, index, volume, site, size, state, instance]
                });
                Ok(0)
            }
            VolumeCommand::Purge { name, no_backup, confirm } => {
                if !confirm.yes {
                    ask(&format!("Permanently delete {name} and its data?"))?;
                }
                let volume = VolumePath(self.environment.clone(), name.clone());
                let options = Query(Purge { backup: no_backup.then_some(false) });
                let purged = self.call::<PurgeVolume>((Path(volume), options)).await?;
                let saved =
                    purged.backup.as_ref().map(|id| format!(" Its data is in the backup {id}."));
                done(
                    self.json,
                    &purged,
                    format!("Deleted the volume {name}.{}", saved.unwrap_or_default()),
                )
            }
        }
    }
}
