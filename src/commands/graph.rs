//! `graph`, of a spec or of an environment.

use std::path::Path;

use ancor_conductor::Result;
use ancor_conductor::operations::{Stateless, Subject};
use ancor_conductor::source::SpecFile;
use serde_json::json;

use super::{Context, Status, done};
use crate::arguments::{Global, PictureFormat, Shown, ValueOptions};
use crate::bundled;

pub async fn draw(
    spec: Option<&Path>,
    format: PictureFormat,
    show: Option<Shown>,
    values: &ValueOptions,
    global: &Global,
) -> Result<Status> {
    let subject = show.map(|show| match show {
        Shown::Roles => Subject::Roles,
        Shown::Instances => Subject::Instances,
        Shown::Plan => Subject::Plan,
    });
    let picture = match spec {
        Some(spec) => {
            let (file, library) = (SpecFile::read(spec)?, bundled::library());
            let values = ancor_compiler::arml::Values { are_optional: true, ..values.alone()? };
            Stateless::new(&file, &values, &library)?.picture(subject.unwrap_or(Subject::Roles))?
        }
        None => {
            Context::open(global)?.conductor.outlook(&global.environment).await?.picture(subject)?
        }
    };
    let (format, text) = match format {
        PictureFormat::Svg => ("svg", picture.svg()?),
        PictureFormat::Dot => ("dot", picture.dot()),
        PictureFormat::Mermaid => ("mermaid", picture.mermaid()),
    };
    done(global.json, json!({ "format": format, "graph": text }), text.clone())
}
