//! Running a command on an instance through the server.

use ancor_conductor::runtime::configurer::Terminal;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Bytes, Problem};

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Exec {
    /// The program and its arguments. No shell reads them.
    #[schema(min_items = 1)]
    pub command: Vec<String>,
    /// Run the command in a terminal. All its output then arrives as `stdout`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub terminal: Option<Terminal>,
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
