//! Exporting and importing all the state of a store.

use ancor_conductor::state::backup;
use ancor_conductor::state::state_file::{StateFile, StateSummary};
use ancor_conductor::{Result, backups};
use axum::http::{Uri, header};
use axum::response::IntoResponse;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, PartialSchema, ToSchema};

use crate::api::{ApiResult, Body, Caller, Description, Json, Operation, Query, Reply};

const NDJSON: &str = "application/x-ndjson";

pub struct ExportState;

impl Operation for ExportState {
    const ROUTE: &str = "GET /v1/state";
    const ABOUT: &str = "Export all the state";
    type Input = ();
    type Reply = StateFile;

    async fn run(caller: &Caller, (): Self::Input) -> Result<StateFile> {
        backup::export(&caller.context).await
    }
}

impl Reply for StateFile {
    type Value = Self;

    fn respond(file: Self, _: &Uri) -> ApiResult {
        Ok(([(header::CONTENT_TYPE, NDJSON)], file.to_text()).into_response())
    }

    fn parse(body: &[u8]) -> Result<Self> {
        Self::from_bytes(body)
    }

    fn describe(description: &mut Description) {
        description.add_response(200, &[NDJSON], String::schema());
    }
}

#[derive(Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Import {
    /// Overwrite a stored environment if the file has a different one of the same name.
    pub replace: Option<bool>,
}

pub struct ImportState;

impl Operation for ImportState {
    const ROUTE: &str = "POST /v1/state";
    const ABOUT: &str = "Import an exported state";
    type Input = (Query<Import>, Body);
    type Reply = Json<StateSummary>;

    async fn run(caller: &Caller, (Query(query), Body(body)): Self::Input) -> Result<StateSummary> {
        let file = StateFile::from_bytes(&body)?;
        let summary = file.summary();
        backup::import(&caller.context, file, query.replace == Some(true)).await?;
        Ok(summary)
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct FromBackup {
    /// The backup whose copy of the store is imported. Default: the latest copy.
    pub id: Option<String>,
    /// Overwrite a stored environment if the backup has a different one of the same name.
    #[serde(default)]
    pub replace: bool,
}

pub struct ImportBackedUpState;

impl Operation for ImportBackedUpState {
    const ROUTE: &str = "POST /v1/state/from-backup";
    const ABOUT: &str = "Import the state from the repository for backups";
    type Input = Json<FromBackup>;
    type Reply = Json<StateSummary>;

    async fn run(
        caller: &Caller,
        Json(FromBackup { id, replace }): Self::Input,
    ) -> Result<StateSummary> {
        let file = backups::read_store(&caller.context, id.as_deref()).await?;
        let summary = file.summary();
        backup::import(&caller.context, file, replace).await.map(|()| summary)
    }
}
