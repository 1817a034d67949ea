//! `volume`.

use ancor_conductor::Result;
use clap::Subcommand;

use super::change::ask;
use super::options::Confirm;
use super::output::rows;
use super::session::{Cli, Status, done};
use crate::api::Path;
use crate::api::operations::volumes::{ListVolumes, PurgeVolume, VolumePath};
use crate::text::or_dash;

#[derive(Subcommand)]
pub enum VolumeCommand {
    /// List volumes, also those that a role or the environment has left
    List,
    /// Delete a volume and its data for good. It asks first
    Purge {
        name: String,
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
                    [
                        it.name.to_string(),
                        it.role.to_string(),
                        it.index.to_string(),
                        it.volume.clone(),
                        it.site.to_string(),
                        it.size.to_string(),
                        it.state.clone(),
                        or_dash(it.instance.as_ref()),
                    ]
                });
                Ok(0)
            }
            VolumeCommand::Purge { name, confirm } => {
                if !confirm.yes {
                    ask(&format!("Delete {name} and its data for good?"))?;
                }
                let volume = VolumePath { slug: self.environment.clone(), name: name.clone() };
                let purged = self.call::<PurgeVolume>(Path(volume)).await?;
                done(self.json, &purged, format!("Deleted the volume {name}."))
            }
        }
    }
}
