//! The stateless routes `check`, `compile` and `diff`, for clients without an `ancor` binary.

use std::collections::BTreeMap;

use ancor_compiler::arml::Values;
use ancor_conductor::plan_report::PlanReport;
use ancor_conductor::puppet::Puppet;
use ancor_conductor::state::token::Scope;
use ancor_conductor::stateless::StatelessSpec;
use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

use crate::api::{
    ApiResult, Caller, DEFAULT_ENVIRONMENT, Files, Findings, Json, PostedSpec, offload,
};
use crate::server::state::State;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CheckRequest {
    spec: PostedSpec,
    #[serde(default)]
    values: BTreeMap<String, Value>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CompileRequest {
    spec: PostedSpec,
    #[serde(default)]
    values: BTreeMap<String, Value>,
    /// The environment's name in the compiled data. Default: `production`.
    environment: Option<String>,
    /// A prefix for every top-level key.
    #[serde(default)]
    prefix: String,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct DiffRequest {
    old: PostedSpec,
    new: PostedSpec,
    #[serde(default)]
    values: BTreeMap<String, Value>,
}

/// Type-check and lint a spec
///
/// The status is 200 even if the spec has errors.
#[utoipa::path(post, path = "/v1/check", request_body = CheckRequest,
    responses((status = 200, body = Findings)))]
pub async fn check(
    server: State,
    caller: Caller,
    Json(request): Json<CheckRequest>,
) -> ApiResult<Json<Findings>> {
    let (CheckRequest { spec, values }, puppet) = (request, puppet_for(&caller));
    offload(&server, async move |server| {
        let found =
            StatelessSpec::diagnose(&spec.into_file()?, values, &server.context.library, &puppet)?;
        Ok(Json(Findings::of(&found)))
    })
    .await
}

/// Compile a spec to its Hiera data and model
#[utoipa::path(post, path = "/v1/compile", request_body = CompileRequest,
    responses((status = 200, body = Files)))]
pub async fn compile(server: State, Json(request): Json<CompileRequest>) -> ApiResult<Json<Files>> {
    let CompileRequest { spec, values, environment, prefix } = request;
    offload(&server, async move |server| {
        let (file, values) = (spec.into_file()?, Values { given: values, ..Values::default() });
        let spec = StatelessSpec::new(&file, &values, &server.context.library)?;
        let environment = environment.as_deref().unwrap_or(DEFAULT_ENVIRONMENT);
        Ok(Json(Files::from(&spec.compile(environment, &prefix)?)))
    })
    .await
}

/// Plan the change from one spec, as if deployed, to another
#[utoipa::path(post, path = "/v1/diff", request_body = DiffRequest,
    responses((status = 200, body = PlanReport)))]
pub async fn diff(
    server: State,
    caller: Caller,
    Json(request): Json<DiffRequest>,
) -> ApiResult<Json<PlanReport>> {
    let (DiffRequest { old, new, values }, puppet) = (request, puppet_for(&caller));
    offload(&server, async move |server| {
        let (old, new) = (old.into_file()?, new.into_file()?);
        let [old, new] = StatelessSpec::pair(&old, &new, values, &server.context.library)?;
        Ok(Json(new.diff_from(&old, DEFAULT_ENVIRONMENT, &puppet)?))
    })
    .await
}

/// Puppet code can read any file of the server, such as the key of its secrets.
fn puppet_for(caller: &Caller) -> Puppet {
    Puppet::find().allowed_if(caller.require(Scope::Operate).is_ok())
}
