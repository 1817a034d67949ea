//! `ancor graph`: drawing a spec or an environment.

use std::path::Path;

use ancor_conductor::Result;
use ancor_conductor::query::Subject;
use ancor_conductor::source::SpecFile;
use ancor_conductor::stateless::StatelessSpec;
use clap::ValueEnum;
use serde_json::json;

use super::bundled;
use super::options::{Global, ValueOptions};
use super::session::{Cli, Status, done};
use crate::api::Query;
use crate::api::operations::graph::{Draw, GraphQuery, PictureFormat};

pub async fn draw(
    spec: Option<&Path>,
    format: PictureFormat,
    show: Option<GraphSubject>,
    values: &ValueOptions,
    global: &Global,
) -> Result<Status> {
    let subject = show.map(|show| match show {
        GraphSubject::Roles => Subject::Roles,
        GraphSubject::Instances => Subject::Instances,
        GraphSubject::Plan => Subject::Plan,
    });
    let text = match spec {
        Some(spec) => {
            let (file, library) = (SpecFile::read(spec)?, bundled::library());
            let values =
                ancor_compiler::arml::Values { allow_missing: true, ..values.stateless()? };
            let spec = StatelessSpec::new(&file, &values, &library)?;
            format.render(&spec.picture(subject.unwrap_or(Subject::Roles))?)?
        }
        None => {
            let cli = Cli::open(global).await?;
            cli.call::<Draw>((
                cli.slug(),
                Query(GraphQuery { format: Some(format), show: subject }),
            ))
            .await?
        }
    };
    done(global.json, json!({ "format": format, "graph": text }), text.clone())
}

#[derive(Clone, Copy, ValueEnum)]
pub enum GraphSubject {
    Roles,
    Instances,
    Plan,
}
