//! The parts of an HTTP request. The client writes them, and the server reads them. They wrap
//! axum's extractors so that an invalid request is rejected with a [`Problem`].

use axum::RequestExt;
use axum::extract::{self, FromRequest, FromRequestParts, Request};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use utoipa::{IntoParams, PartialSchema, ToSchema};

use super::{ApiResult, Description, Problem};

pub trait Input: Sized + Send + 'static {
    fn read(request: &mut Request) -> impl Future<Output = ApiResult<Self>> + Send;
    fn write(self, request: &mut Outgoing);
    fn describe(description: &mut Description);
}

/// A request that the client is about to send.
#[derive(Default)]
pub struct Outgoing {
    /// The parameters by name. Any that the route's path does not name go into the query.
    pub parameters: Map<String, Value>,
    /// The media type and the content.
    pub body: Option<(&'static str, axum::body::Bytes)>,
}

pub struct Path<T>(pub T);
pub struct Query<T>(pub T);
pub struct Json<T>(pub T);
pub struct Body(pub axum::body::Bytes);

fn too_large(limit: &str) -> Problem {
    let why = format!("the body is over {limit}. Have `configure` fetch large files");
    Problem::new(StatusCode::PAYLOAD_TOO_LARGE, "too-large", why)
}

/// Rejects a request by its `Content-Length`, before any of its body is read.
pub fn refuse_large(headers: &HeaderMap, limit: usize) -> ApiResult<()> {
    let length = headers.get(header::CONTENT_LENGTH).and_then(|it| it.to_str().ok()?.parse().ok());
    match length.is_some_and(|it: usize| it > limit) {
        true => Err(too_large(&format!("this route's limit of {} MiB", limit >> 20))),
        false => Ok(()),
    }
}

fn rejected(status: StatusCode, why: String) -> Problem {
    match status {
        StatusCode::PAYLOAD_TOO_LARGE => too_large("this route's limit"),
        StatusCode::UNSUPPORTED_MEDIA_TYPE => Problem::new(status, "media-type", why),
        _ => Problem::malformed(why),
    }
}

impl<T: DeserializeOwned + Send, S: Send + Sync> FromRequestParts<S> for Path<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> ApiResult<Self> {
        let found = extract::Path::from_request_parts(parts, state).await;
        found.map(|it| Self(it.0)).map_err(|it| rejected(it.status(), it.body_text()))
    }
}

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Query<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> ApiResult<Self> {
        Self::from_uri(&parts.uri)
    }
}

impl<T: DeserializeOwned> Query<T> {
    pub fn from_uri(uri: &Uri) -> ApiResult<Self> {
        let found = extract::Query::try_from_uri(uri);
        found.map(|it| Self(it.0)).map_err(|it| rejected(it.status(), it.body_text()))
    }
}

impl<T: DeserializeOwned, S: Send + Sync> FromRequest<S> for Json<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, state: &S) -> ApiResult<Self> {
        let found = axum::Json::from_request(request, state).await;
        found.map(|it| Self(it.0)).map_err(|it| rejected(it.status(), it.body_text()))
    }
}

impl<T: Serialize> IntoResponse for Json<T> {
    fn into_response(self) -> Response {
        axum::Json(self.0).into_response()
    }
}

impl<S: Send + Sync> FromRequest<S> for Body {
    type Rejection = Problem;

    async fn from_request(request: Request, state: &S) -> ApiResult<Self> {
        let found = axum::body::Bytes::from_request(request, state).await;
        found.map(Self).map_err(|it| rejected(it.status(), it.body_text()))
    }
}

/// Rejects a body of an unknown media type. The error suggests the first of `known`.
pub fn require_type(headers: &HeaderMap, known: &[&str]) -> ApiResult<()> {
    let value = headers.get(header::CONTENT_TYPE).and_then(|it| it.to_str().ok());
    let given = value.and_then(|it| it.split(';').next()).unwrap_or_default().trim();
    if known.iter().any(|it| given.eq_ignore_ascii_case(it)) {
        return Ok(());
    }
    Err(rejected(StatusCode::UNSUPPORTED_MEDIA_TYPE, format!("send this as {}", known[0])))
}

/// Guards requests that change something, where ignoring `?dry_run=true` would do harm.
pub fn refuse_unknown_parameters(uri: &Uri) -> ApiResult<()> {
    let mut names =
        uri.query().unwrap_or_default().split('&').filter_map(|it| it.split('=').next());
    match names.find(|name| !["", "environment", "replace"].contains(name)) {
        Some(name) => Err(Problem::malformed(format!(
            "this route has no parameter `{name}`. Dry runs and waivers go in the body of \
             POST /v1/environments/NAME/changes"
        ))),
        None => Ok(()),
    }
}

macro_rules! parameters_are_input {
    ($part:ident) => {
        impl<T: IntoParams + Serialize + DeserializeOwned + Send + 'static> Input for $part<T> {
            async fn read(request: &mut Request) -> ApiResult<Self> {
                request.extract_parts().await
            }

            fn write(self, request: &mut Outgoing) {
                let names = T::into_params(|| None).into_iter().map(|parameter| parameter.name);
                match json!(self.0) {
                    Value::Object(fields) => request.parameters.extend(fields),
                    Value::Array(tuple) => request.parameters.extend(names.zip(tuple)),
                    only => request.parameters.extend(names.zip([only])),
                }
            }

            fn describe(description: &mut Description) {
                description.add_parameters::<T>();
            }
        }
    };
}

parameters_are_input!(Path);
parameters_are_input!(Query);

impl<T: ToSchema + Serialize + DeserializeOwned + Send + 'static> Input for Json<T> {
    async fn read(request: &mut Request) -> ApiResult<Self> {
        std::mem::take(request).extract().await
    }

    fn write(self, request: &mut Outgoing) {
        request.body = Some(("application/json", json!(self.0).to_string().into()));
    }

    fn describe(description: &mut Description) {
        let schema = description.schema_of::<T>();
        description.set_body("application/json", schema);
    }
}

impl Input for Body {
    async fn read(request: &mut Request) -> ApiResult<Self> {
        std::mem::take(request).extract().await
    }

    fn write(self, request: &mut Outgoing) {
        request.body = Some(("application/octet-stream", self.0));
    }

    fn describe(description: &mut Description) {
        description.set_body("application/octet-stream", String::schema());
    }
}

impl Input for () {
    async fn read(_: &mut Request) -> ApiResult<Self> {
        Ok(())
    }

    fn write(self, _: &mut Outgoing) {}

    fn describe(_: &mut Description) {}
}

/// Reading a body consumes the request, so the body must be the second of a pair.
impl<A: Input, B: Input> Input for (A, B) {
    async fn read(request: &mut Request) -> ApiResult<Self> {
        Ok((A::read(request).await?, B::read(request).await?))
    }

    fn write(self, request: &mut Outgoing) {
        self.0.write(request);
        self.1.write(request);
    }

    fn describe(description: &mut Description) {
        A::describe(description);
        B::describe(description);
    }
}
