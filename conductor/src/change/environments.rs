//! Adding an empty environment, and protecting one.

use crate::state::context::Conductor;
use crate::state::environment::{Environment, check_name};
use crate::{Error, Result};

impl Conductor {
    pub async fn add_environment(&self, name: &str) -> Result<()> {
        check_name(name)?;
        let lease = self.store.lease(name).await?;
        if Environment::load(self.store(), name).await?.is_some() {
            return Err(Error::Refused(format!("the environment `{name}` exists already").into()));
        }
        Ok(self.store.write(&lease, vec![Environment::new(name)?.write_header()?]).await?)
    }

    pub async fn protect(&self, name: &str, protected: bool) -> Result<()> {
        check_name(name)?;
        let lease = self.store.lease(name).await?;
        let mut environment = self.environment(name).await?;
        environment.header.protected = protected;
        Ok(self.store.write(&lease, vec![environment.write_header()?]).await?)
    }
}
