//! What the server and its client say to each other, beyond the conductor's own rows and reports.
//! The doc comments here are the text of the OpenAPI document.

mod change;
mod files;
mod original;
mod problem;

use std::collections::BTreeMap;

use ancor_conductor::state::catalogue::Terms;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use change::{Action, Apply, ChangeRequest, PlanRequest, Planned, PostedPlan, Update};
pub use files::{Bytes, Files, PostedSpec};
pub use original::{Instance, Task};
pub use problem::{Findings, Problem};

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Version {
    pub version: String,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct NewEnvironment {
    #[schema(example = "staging")]
    pub slug: String,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Publication {
    pub spec: PostedSpec,
    /// Fixes parameters, which requesters then cannot set. They add to those of the last version, and null unsets.
    #[serde(default)]
    pub values: BTreeMap<String, serde_json::Value>,
    #[serde(default)]
    pub terms: Terms,
}

/// Give one of the two.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct EnvironmentEdit {
    /// Run the pending plan, or go on with an unfinished change.
    pub commit: Option<bool>,
    /// Whether to refuse removing the environment, or giving it another system.
    pub protected: Option<bool>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize, ToSchema, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum PictureFormat {
    #[default]
    Svg,
    Dot,
    Mermaid,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Exec {
    /// The program and its arguments. No shell reads them.
    #[schema(min_items = 1)]
    pub command: Vec<String>,
}

/// One event of a command on an instance. The last is `exit` or `error`.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Output {
    Stdout { bytes: Bytes },
    Stderr { bytes: Bytes },
    Exit { status: i32 },
    Error { problem: Problem },
}

impl Version {
    pub fn own() -> Self {
        Self { version: env!("CARGO_PKG_VERSION").into() }
    }
}

impl PictureFormat {
    pub fn render(
        self,
        picture: &ancor_compiler::emit::Picture,
    ) -> ancor_conductor::Result<String> {
        Ok(match self {
            Self::Svg => picture.svg()?,
            Self::Dot => picture.dot(),
            Self::Mermaid => picture.mermaid(),
        })
    }
}
