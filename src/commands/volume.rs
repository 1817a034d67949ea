//! `volume`.

use ancor_conductor::Result;

use super::change::ask;
use super::{Cli, Status, done};
use crate::arguments::VolumeCommand;
use crate::output::{or_dash, rows};

impl Cli {
    pub async fn volume(&self, command: VolumeCommand) -> Result<Status> {
        match command {
            VolumeCommand::List => {
                let volumes = self.listed(async |name| self.backend.volumes(name).await).await?;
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
                let purged = self.backend.purge_volume(&self.environment, &name).await?;
                done(self.json, &purged, format!("Deleted the volume {name}."))
            }
        }
    }
}
