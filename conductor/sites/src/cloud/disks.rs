//! Creates, attaches, grows and deletes the disks that hold volumes.

use ancor_compiler::requirement::Size;

use super::{
    Backoff, CloudError, CloudProvider, Disk, DiskState, Fault, Outcome, Pending, Server, ensure,
};
use crate::error::{Result, SharedError};
use crate::layout::{Layout, Machine, SiteInstance};
use crate::ssh::{self, SshAccess, VolumeSource, mount_script};

impl CloudProvider {
    /// Lists disks, with attached ones first and otherwise the oldest first.
    pub(super) async fn disks(&self, name: Option<&str>) -> Outcome<Vec<Disk>> {
        let mut disks = self.cloud.disks(name).await?;
        disks.sort_by_key(|it| it.holder.is_none());
        Ok(disks)
    }

    /// Returns a machine's disks in the order of their keys, and creates any that are new. A lost
    /// disk that has held data is an error, because its replacement would be empty.
    pub(super) async fn ensure_disks(&self, machine: &Machine) -> Outcome<Vec<Disk>> {
        let mut disks = Vec::new();
        for (key, mount) in &machine.placement.volumes {
            let name = mount.id.as_str();
            let size = machine.build.options.sizes.get(key).copied().unwrap_or(Size(1));
            let find = || async { Ok(self.disks(Some(name)).await?.into_iter().next()) };
            if !machine.used_volumes.contains(&mount.id)
                && let Some(Disk { state: DiskState::Failed(_), .. }) = find().await?
            {
                self.delete_disks(name).await?;
            }
            let create = || async {
                if machine.used_volumes.contains(&mount.id) {
                    return Err(Fault::Fatal(SharedError::VolumeGone(mount.id.clone()).into()));
                }
                self.cloud.create_disk(name, size, machine.placement.zone.as_deref()).await
            };
            disks.push(ensure(find, create).await?);
        }
        Ok(disks)
    }

    /// Waits until a disk is not busy. Returns `None` if the disk does not exist.
    async fn settled_disk(&self, name: &str) -> Outcome<Option<Disk>> {
        let mut backoff = Backoff::new();
        loop {
            match self.disks(Some(name)).await?.into_iter().next() {
                Some(Disk { state: DiskState::Busy(state), .. }) => {
                    backoff.poll(Pending::Volume { name: name.into(), state }).await?
                }
                disk => return Ok(disk),
            }
        }
    }

    pub(super) async fn attach_disk(&self, server: &Server, name: &str, nth: usize) -> Outcome<()> {
        let (mut waiting, mut trying) = (Backoff::new(), Backoff::new());
        loop {
            match self.settled_disk(name).await? {
                Some(Disk { state: DiskState::Attached(holder), .. }) if holder == server.id => {
                    return Ok(());
                }
                Some(Disk { state: DiskState::Failed(state), .. }) => {
                    return Err(CloudError::VolumeFailed { name: name.into(), state }.into());
                }
                Some(disk @ Disk { state: DiskState::Free, .. }) => {
                    match self.cloud.attach(server, &disk, nth).await {
                        Err(fault @ (Fault::Unsure(_) | Fault::Conflict(_))) => {
                            trying.after(fault).await?
                        }
                        outcome => outcome?,
                    }
                }
                // The disk is not listed yet, or is still attached to a deleted server.
                _ => {}
            }
            waiting.poll(Pending::Attachment { name: name.into() }).await?;
        }
    }

    pub(super) async fn delete_disks(&self, name: &str) -> Outcome<()> {
        let mut backoff = Backoff::new();
        while let Some(disk) = self.settled_disk(name).await? {
            match self.cloud.delete_disk(&disk).await {
                Err(fault @ (Fault::Unsure(_) | Fault::Conflict(_))) => {
                    backoff.after(fault).await?
                }
                outcome => outcome?,
            }
        }
        Ok(())
    }

    pub(super) fn mount_script(&self, machine: &Machine, disks: &[Disk]) -> String {
        let device = |(nth, disk)| VolumeSource::Device(self.cloud.device_paths(disk, nth));
        mount_script(machine, disks.iter().enumerate().map(device))
    }

    /// Deletes duplicate disks, and grows disks and their file systems to the layout's sizes.
    pub(super) async fn reconcile_disks(&self, layout: &Layout) -> Result<()> {
        if layout.volumes.is_empty() {
            return Ok(());
        }
        let disks = self.disks(None).await?;
        // A retried create can leave an empty duplicate within minutes of the original. A later
        // disk with the same name is kept, because it may be a restored backup.
        for (nth, disk) in disks.iter().enumerate().filter(|it| it.1.state == DiskState::Free) {
            let is_original = |it: &Disk| {
                it.name == disk.name
                    && matches!(it.state, DiskState::Attached(_))
                    && it.created > 0
                    && (0..240).contains(&(disk.created - it.created))
            };
            if disks[..nth].iter().any(is_original) {
                self.cloud.delete_disk(disk).await?;
            }
        }
        for SiteInstance { placement, build, .. } in layout.running() {
            let (mut devices, mut has_grown) = (Vec::new(), false);
            for (nth, (key, mount)) in placement.volumes.iter().enumerate() {
                let found = disks.iter().find(|it| it.name == mount.id.as_str());
                let Some((disk, &size)) = found.zip(build.options.sizes.get(key)) else { continue };
                if disk.gibibytes < size.gibibytes() {
                    self.grow(&disk.name, size).await.map_err(CloudError::VolumeNotGrown)?;
                    has_grown = true;
                }
                devices.push((self.cloud.device_paths(disk, nth), size.gibibytes()));
            }
            // An earlier commit may have stopped after growing a disk but before its file system.
            let is_complete = !devices.is_empty() && devices.len() == placement.volumes.len();
            if (has_grown || !layout.is_forced) && is_complete && !build.method.is_immutable() {
                let script = ssh::grow_script(devices.into_iter());
                let grow = async {
                    let connection = self.open(placement).await?;
                    connection.run_script("grow the file system", &script, &[], &[]).await
                };
                if let Err(error) = grow.await
                    && has_grown
                {
                    return Err(error);
                }
            }
        }
        Ok(())
    }

    async fn grow(&self, name: &str, size: Size) -> Outcome<()> {
        let (mut backoff, mut is_requested) = (Backoff::new(), false);
        let is_too_small = |disk: &Disk| disk.gibibytes < size.gibibytes();
        while let Some(disk) = self.settled_disk(name).await?.filter(is_too_small) {
            match disk.state {
                DiskState::Failed(state) => {
                    return Err(CloudError::GrowthFailed { name: disk.name, state }.into());
                }
                _ if is_requested => backoff.poll(Pending::Growth { name: disk.name }).await?,
                _ => match self.cloud.grow_disk(&disk, size).await {
                    Err(fault @ Fault::Unsure(_)) => backoff.after(fault).await?,
                    outcome => is_requested = outcome.map(|()| true)?,
                },
            }
        }
        Ok(())
    }
}
