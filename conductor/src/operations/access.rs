//! Looking inside one instance.

use ancor_compiler::plan::Reason;
use ancor_compiler::system::Phase;

use super::{Conductor, find_instance};
use crate::configurer::Lifecycle;
use crate::transport::Streams;
use crate::{Error, Result};

impl Conductor {
    /// Runs a command in an instance's working folder, with its hooks' variables.
    pub async fn exec(
        &self,
        environment: &str,
        name: &str,
        command: &[&str],
        streams: Streams<'_>,
    ) -> Result<i32> {
        self.reach(environment, name).await?.exec(command, streams).await
    }

    /// Writes out what an instance's hooks and `run` have printed: all of it, or the last `lines`.
    pub async fn logs(
        &self,
        environment: &str,
        name: &str,
        lines: Option<usize>,
        follow: bool,
        streams: Streams<'_>,
    ) -> Result<i32> {
        self.reach(environment, name).await?.log(lines, follow, streams).await
    }

    async fn reach(&self, environment: &str, name: &str) -> Result<Lifecycle> {
        let environment = self.environment(environment).await?;
        let instance = find_instance(&environment.model, name)?;
        if instance.phase < Phase::Created {
            return Err(Error::Refused(format!("{name} has not been created yet")));
        }
        let site = &instance.placement.site;
        Ok(Lifecycle {
            transport: self.provider(&environment, site).await?.transport(&instance.placement),
            build: environment.model.build_of(instance).clone(),
            instance: instance.clone(),
            reason: Reason::Change,
        })
    }
}
