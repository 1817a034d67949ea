//! Reads an instance's data as tar archives, and loads such archives. `archive.sh` is the other side.

use ancor_compiler::requirement::Hook;
use ancor_sites::transport::{Command, Output, Streams, last_lines, quoted};
use tokio::io::{AsyncRead, empty, sink};

use super::error::HookError;
use super::{Lifecycle, container};
use crate::{Error, Result, random};

const SCRIPT: &str = include_str!("archive.sh");
/// The status of `pack-folder` for a folder that has nothing in it.
const EMPTY: i32 = 3;

type Input<'a> = &'a mut (dyn AsyncRead + Send + Unpin);

/// The private folder on an instance that a hook knows as `$ANCOR_BACKUP_DIR`. Creating one removes
/// any that a crash has left.
pub(crate) struct HookFolder<'a> {
    lifecycle: &'a Lifecycle,
    path: String,
}

impl Lifecycle {
    pub(crate) fn hook_folder(&self) -> HookFolder<'_> {
        let path = format!("{}/archive.{}", self.transport.root(), random::hex(1));
        HookFolder { lifecycle: self, path }
    }

    pub(crate) async fn pack_volume(&self, key: &str, output: Output<'_>) -> Result<()> {
        let mount = &self.instance.placement.volumes[key];
        let verb = if mount.is_shared { "pack-shared-volume" } else { "pack-volume" };
        self.pack(&[&[verb, &mount.path], self.owner_options()].concat(), output).await
    }

    /// Replaces all the files of a volume.
    pub(crate) async fn unpack_volume(&self, key: &str, input: Input<'_>) -> Result<()> {
        let (placement, is_image) =
            (&self.instance.placement, self.build.method.container().is_some());
        let path = &placement.volumes[key].path;
        self.unpack(&[&["unpack-volume", path], self.owner_options()].concat(), input).await?;
        match placement.shares_host && !is_image {
            true => self.unpack(&["give-volume", path], &mut empty()).await,
            false => Ok(()),
        }
    }

    /// A package's user may have another id on another machine. The users of an image have no name there.
    fn owner_options(&self) -> &'static [&'static str] {
        if self.build.method.container().is_some() { &["--numeric-owner"] } else { &[] }
    }

    async fn pack(&self, arguments: &[&str], output: Output<'_>) -> Result<()> {
        match self.run_archiver(arguments, &mut empty(), output).await? {
            (0, _) => Ok(()),
            (EMPTY, _) => Err(HookError::EmptyBackup.with_output(String::new())),
            (_, errors) => Err(HookError::NotPacked.with_output(errors)),
        }
    }

    async fn unpack(&self, arguments: &[&str], input: Input<'_>) -> Result<()> {
        match self.run_archiver(arguments, input, &mut sink()).await? {
            (0, _) => Ok(()),
            (_, errors) => Err(HookError::NotUnpacked.with_output(errors)),
        }
    }

    async fn run_archiver(
        &self,
        arguments: &[&str],
        input: Input<'_>,
        output: Output<'_>,
    ) -> Result<(i32, String)> {
        let command = self.agent().exec(&[&["sh", "-c", SCRIPT, "archive"], arguments].concat());
        let command = Command { hook: Some("archive"), has_large_output: true, ..command };
        let mut errors = Vec::new();
        let status =
            self.transport.run(&command, Streams { input, output, errors: &mut errors }).await?;
        Ok((status, last_lines(&errors)))
    }
}

impl HookFolder<'_> {
    pub async fn run_backup_hook(&self) -> Result<()> {
        self.lifecycle.unpack(&["create-folder", &self.path], &mut empty()).await?;
        self.run_hook(Hook::Backup).await
    }

    pub async fn run_restore_hook(&self) -> Result<()> {
        self.run_hook(Hook::Restore).await
    }

    pub async fn pack(&self, output: Output<'_>) -> Result<()> {
        self.lifecycle.pack(&["pack-folder", &self.path], output).await
    }

    pub async fn unpack(&self, input: Input<'_>) -> Result<()> {
        self.lifecycle.unpack(&["unpack-folder", &self.path], input).await
    }

    /// A folder that cannot be removed now is removed with the next one.
    pub async fn remove(self) {
        let _ = self.lifecycle.unpack(&["remove-folder", &self.path], &mut empty()).await;
    }

    async fn run_hook(&self, hook: Hook) -> Result<()> {
        let build = &self.lifecycle.build;
        let lacking = || Error::Refused(HookError::Missing { hook: hook.key() }.into());
        let hooks = build.options.backup_hooks.as_ref().ok_or_else(lacking)?;
        let (line, path) =
            (if hook == Hook::Backup { &hooks.backup } else { &hooks.restore }, quoted(&self.path));
        let line = match build.method.container() {
            Some(_) => {
                container::call(&format!("with-folder {} {path} {}", hook.key(), quoted(line)))
            }
            None => format!("export ANCOR_BACKUP_DIR={path}\n{line}"),
        };
        self.lifecycle.call(hook, &line).await?.into_result()
    }
}
