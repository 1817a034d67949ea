//! Reading the traces of past changes.

use ancor_conductor::state::trace::{Head, Trace};
use ancor_conductor::{Result, query};
use serde::{Deserialize, Serialize};
use utoipa::IntoParams;

use crate::api::{Caller, Json, List, Operation, Path, Query, Slug};

pub struct ListTraces;

impl Operation for ListTraces {
    const ROUTE: &str = "GET /v1/environments/{slug}/traces";
    const ABOUT: &str = "List the changes whose traces are kept, oldest first";
    type Input = Path<Slug>;
    type Reply = List<Head>;

    async fn run(caller: &Caller, Path(Slug { slug }): Self::Input) -> Result<Vec<Head>> {
        query::list_traces(&caller.context, &caller.existing(&slug).await?).await
    }
}

#[derive(Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct TraceQuery {
    /// Any revision of the change. Default: the last change.
    pub revision: Option<u64>,
}

pub struct ShowTrace;

impl Operation for ShowTrace {
    const ROUTE: &str = "GET /v1/environments/{slug}/trace";
    const ABOUT: &str = "Get a change's trace, for `ancor debug replay`";
    type Input = (Path<Slug>, Query<TraceQuery>);
    type Reply = Json<Trace>;

    async fn run(caller: &Caller, (Path(at), Query(which)): Self::Input) -> Result<Trace> {
        query::show_trace(&caller.context, &caller.existing(&at.slug).await?, which.revision).await
    }
}
