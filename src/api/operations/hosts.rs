//! Listing the hosts of `static` sites, and the request that changes them.

use std::num::NonZeroUsize;

use ancor_compiler::plan::Waivers;
use ancor_conductor::Result;
use ancor_conductor::change::hosts::HostAction;
use ancor_conductor::query::{self, HostRow};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::api::{Caller, List, Operation};

pub struct ListHosts;

impl Operation for ListHosts {
    const ROUTE: &str = "GET /v1/hosts";
    const ABOUT: &str = "List the hosts of static sites\n\n\
        This asks each host what it has and what it runs.";
    type Input = ();
    type Reply = List<HostRow>;

    async fn run(caller: &Caller, (): Self::Input) -> Result<Vec<HostRow>> {
        query::list_hosts(&caller.context).await
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct HostRequest {
    pub action: HostAction,
    #[serde(default)]
    pub waivers: Waivers,
    /// Returns the plan, and changes nothing.
    #[serde(default)]
    pub dry_run: bool,
    #[schema(value_type = Option<usize>, minimum = 1)]
    pub parallelism: Option<NonZeroUsize>,
    pub retries: Option<usize>,
}
