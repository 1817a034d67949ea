//! Drawing an environment.

use ancor_conductor::Result;
use ancor_conductor::query::Subject;
use axum::http::{Uri, header};
use axum::response::IntoResponse;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, PartialSchema, ToSchema};

use crate::api::{ApiResult, Caller, Description, Operation, Path, Query, Reply, Slug};

#[derive(Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct GraphQuery {
    pub format: Option<PictureFormat>,
    /// What to draw. Default: the pending plan if there is one, or else the instances.
    pub show: Option<Subject>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize, ToSchema, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum PictureFormat {
    #[default]
    Svg,
    Dot,
    Mermaid,
}

impl PictureFormat {
    pub fn render(self, picture: &ancor_compiler::emit::Picture) -> Result<String> {
        Ok(match self {
            Self::Svg => picture.svg()?,
            Self::Dot => picture.dot(),
            Self::Mermaid => picture.mermaid(),
        })
    }
}

pub struct Draw;

impl Operation for Draw {
    const ROUTE: &str = "GET /v1/environments/{slug}/graph";
    const ABOUT: &str = "Draw the roles, the instances or the pending plan";
    type Input = (Path<Slug>, Query<GraphQuery>);
    type Reply = Picture;

    async fn run(caller: &Caller, (Path(at), Query(drawing)): Self::Input) -> Result<String> {
        let picture = caller.read_model(&at.slug).await?.picture(drawing.show)?;
        drawing.format.unwrap_or_default().render(&picture)
    }
}

/// A response that is SVG, or the plain text of another format.
pub struct Picture;

impl Reply for Picture {
    type Value = String;

    fn respond(text: String, uri: &Uri) -> ApiResult {
        let Query(GraphQuery { format, .. }) = Query::from_uri(uri)?;
        let is_svg = matches!(format.unwrap_or_default(), PictureFormat::Svg);
        Ok((is_svg.then_some([(header::CONTENT_TYPE, "image/svg+xml")]), text).into_response())
    }

    fn parse(body: &[u8]) -> Result<String> {
        Ok(String::from_utf8_lossy(body).into())
    }

    fn describe(description: &mut Description) {
        description.add_response(200, &["image/svg+xml", "text/plain"], String::schema());
    }
}
