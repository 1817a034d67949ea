//! `ancor graph`: drawing a spec or an environment.

use std::path::PathBuf;

use ancor_conductor::Result;
use ancor_conductor::query::Subject;
use ancor_conductor::source::SpecFile;
use ancor_conductor::stateless::StatelessSpec;
use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde_json::json;

use super::bundled;
use super::options::{Global, ValueOptions};
use super::session::{Cli, Status, done};
use crate::api::Query;
use crate::api::operations::graph::{Draw, GraphQuery, PictureFormat};

#[derive(Args)]
pub struct GraphArguments {
    spec: Option<PathBuf>,
    #[arg(long, value_enum, default_value_t = PictureFormat::Svg)]
    format: PictureFormat,
    /// What to draw [default: a spec's roles; an environment's pending plan, or else its instances]
    #[arg(long, value_parser = subject())]
    show: Option<Subject>,
    #[command(flatten)]
    values: ValueOptions,
}

fn subject() -> impl TypedValueParser<Value = Subject> {
    PossibleValuesParser::new(["roles", "instances", "plan"])
        .try_map(|name| serde_json::from_value(name.into()))
}

pub async fn draw(arguments: GraphArguments, global: &Global) -> Result<Status> {
    let GraphArguments { spec, format, show, values } = arguments;
    let text = match spec {
        Some(spec) => {
            let (file, library) = (SpecFile::read(&spec)?, bundled::library());
            let values =
                ancor_compiler::arml::Values { allow_missing: true, ..values.stateless()? };
            let spec = StatelessSpec::new(&file, &values, &library)?;
            format.render(&spec.picture(show.unwrap_or(Subject::Roles))?)?
        }
        None => {
            let cli = Cli::open(global).await?;
            let query = Query(GraphQuery { format: Some(format), show });
            cli.call::<Draw>((cli.slug(), query)).await?
        }
    };
    done(global.json, json!({ "format": format, "graph": text }), text.clone())
}
