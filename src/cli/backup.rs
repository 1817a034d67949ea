//! `ancor backup`: taking, listing, verifying, restoring and deleting backups.

use std::collections::BTreeSet;

use ancor_conductor::Result;
use ancor_conductor::backups::{Backup, Created};
use ancor_conductor::change::Request;
use ancor_conductor::executor::Controls;
use clap::Subcommand;

use super::backend::Backend;
use super::change::ask;
use super::interrupt::{self, Work};
use super::options::{Confirm, RunOptions};
use super::output::{self, cells, rows};
use super::progress::Progress;
use super::session::{Cli, Status, done};
use crate::api::operations::backups::{
    BackupPath, BackupRequest, CreateBackups, DeleteBackup, ListBackups, VerifyBackup,
};
use crate::api::{Json, Path};
use crate::text::{time, word};

#[derive(Subcommand)]
pub enum BackupCommand {
    /// Back up a role's data, or that of every role. A role with no `backup` hook restarts for it
    Create {
        role: Option<String>,
        #[command(flatten)]
        run: RunOptions,
    },
    /// List the backups of every environment, from old to new
    List,
    /// Replace data with backups, which may be of another environment. What uses the data stops meanwhile
    Restore {
        /// At most one backup for each role
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
        #[command(flatten)]
        confirm: Confirm,
        #[command(flatten)]
        run: RunOptions,
    },
    /// Restore a backup into a throwaway environment, and run its ready check
    Verify { id: String },
    /// Permanently delete a backup, after asking for confirmation
    Delete {
        id: String,
        #[command(flatten)]
        confirm: Confirm,
    },
}

impl Cli {
    pub async fn backup(&self, command: BackupCommand) -> Result<Status> {
        match command {
            BackupCommand::Create { role, run } => self.create_backups(role, &run).await,
            BackupCommand::List => {
                self.print_backups(&self.call::<ListBackups>(()).await?);
                Ok(0)
            }
            BackupCommand::Restore { ids, confirm, run } => {
                self.change(Request::Restore { ids: &ids }, Some(&confirm), &run).await
            }
            BackupCommand::Verify { id } => {
                let backup = match &self.backend {
                    Backend::Local(caller) => {
                        let work = async |controls: Controls<'_>| {
                            VerifyBackup::run_with(caller, &id, &controls).await
                        };
                        interrupt::guard(Work::Scratch, Progress::new(), work).await?
                    }
                    Backend::Remote(_) => {
                        self.call::<VerifyBackup>(Path(BackupPath { id })).await?
                    }
                };
                let text = format!(
                    "The backup {} can be restored: {} passed its ready check with it.",
                    backup.id, backup.role
                );
                done(self.json, &backup, text)
            }
            BackupCommand::Delete { id, confirm } => {
                if !confirm.yes {
                    ask(&format!("Permanently delete the backup {id}?"))?;
                }
                let backup = self.call::<DeleteBackup>(Path(BackupPath { id })).await?;
                done(self.json, &backup, format!("Deleted the backup {}.", backup.id))
            }
        }
    }

    async fn create_backups(&self, role: Option<String>, run: &RunOptions) -> Result<Status> {
        let request = Json(BackupRequest { role, dry_run: run.plan.dry_run });
        let Created { mut backups, remaining, failures, notes } =
            self.call::<CreateBackups>((self.slug(), request)).await?;
        notes.iter().for_each(output::eprint);
        failures.iter().for_each(|it| output::eprint(format_args!("error: {it}")));
        if !remaining.is_empty() {
            backups
                .iter()
                .for_each(|it| output::eprint(format_args!("Backed up {} as {}.", it.role, it.id)));
            let roles = Vec::from_iter(remaining.iter().map(ToString::to_string));
            self.run_change(Request::Backup { roles: &roles }, None, run).await?;
            if run.plan.dry_run {
                return Ok(0);
            }
            // The change has named each backup, and listing a large repository takes long.
            if !self.json {
                return Ok((!failures.is_empty()).into());
            }
            let mut awaited = BTreeSet::from_iter(remaining);
            let newest_first = self.call::<ListBackups>(()).await?.into_iter().rev();
            backups.extend(
                newest_first
                    .filter(|it| it.environment == self.environment && awaited.remove(&it.role)),
            );
        }
        if self.json || !backups.is_empty() {
            self.print_backups(&backups);
        }
        Ok((!failures.is_empty()).into())
    }

    fn print_backups(&self, backups: &[Backup]) {
        rows(
            self.json,
            backups,
            ["ID", "ENVIRONMENT", "ROLE", "CREATED", "SIZE", "REASON"],
            |it| {
                cells![
                    it.id,
                    it.environment,
                    it.role,
                    time(it.created_at),
                    indicatif::BinaryBytes(it.size),
                    word(it.reason)
                ]
            },
        );
    }
}
