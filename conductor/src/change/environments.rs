//! Adds an empty environment, and turns an environment's protection on or off.

use super::ChangeError;
use crate::Result;
use crate::state::environment::check_name;
use crate::state::{Context, Environment};

pub async fn add_environment(context: &Context, name: &str) -> Result<()> {
    check_name(name)?;
    let lease = context.store.lease(name).await?;
    if Environment::load(context.store(), name).await?.is_some() {
        return Err(ChangeError::EnvironmentExists { environment: name.into() }.into());
    }
    Ok(context.store.write(&lease, vec![Environment::new(name)?.write_header()?]).await?)
}

pub async fn protect(context: &Context, name: &str, protected: bool) -> Result<()> {
    check_name(name)?;
    let lease = context.store.lease(name).await?;
    let mut environment = context.environment(name).await?;
    environment.header.protected = protected;
    Ok(context.store.write(&lease, vec![environment.write_header()?]).await?)
}
