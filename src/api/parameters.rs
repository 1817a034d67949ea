//! Path and query parameters that several routes take.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::Path;

#[derive(Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct Slug {
    /// An environment's name or id.
    #[param(example = "production")]
    pub slug: String,
}

#[derive(Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct Id {
    /// An instance's name or id.
    pub id: String,
}

#[derive(Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Within {
    /// An environment's name or id. Default: all that the token covers, or `production` for a role.
    pub environment: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Version {
    pub version: String,
}

impl Version {
    pub fn own() -> Self {
        Self { version: env!("CARGO_PKG_VERSION").into() }
    }
}

pub const DEFAULT_ENVIRONMENT: &str = "production";

impl Slug {
    pub fn path(environment: &str) -> Path<Self> {
        Path(Self { slug: environment.into() })
    }
}
