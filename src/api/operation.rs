//! How an operation is declared, and how that declaration becomes a route of the server.

use axum::extract::Request;
use axum::handler::Handler;
use axum::http::Method;
use axum::routing::{MethodFilter, on};
use utoipa::openapi::{HttpMethod, Paths};
use utoipa_axum::router::UtoipaMethodRouter;

use super::{ApiResult, Caller, Description, Input, Reply, offload};

/// A request that has a single response. The command line runs an operation in its own process or
/// sends it to a server, and the server calls the same `run`.
pub trait Operation: 'static {
    /// The method and the path, such as `GET /v1/environments/{slug}`.
    const ROUTE: &str;
    /// The summary for the OpenAPI document. A longer description may follow after a blank line.
    const ABOUT: &str;
    /// One of `Path`, `Query`, `Json` and `Body`, or a pair of them.
    type Input: Input;
    /// The form of the HTTP response, such as `Json<T>` or `List<T>`.
    type Reply: Reply;

    async fn run(caller: &Caller, input: Self::Input) -> ancor_conductor::Result<ValueOf<Self>>;

    fn method_and_path() -> (Method, &'static str) {
        let parsed = Self::ROUTE.split_once(' ').and_then(|it| Some((it.0.parse().ok()?, it.1)));
        parsed.expect("a ROUTE has a method and a path")
    }
}

pub type ValueOf<O> = <<O as Operation>::Reply as Reply>::Value;

/// Serves an operation. `id` is its `operationId` in the OpenAPI document.
pub fn route<O: Operation, S: Clone + Send + Sync + 'static>(id: &str) -> UtoipaMethodRouter<S> {
    route_with::<O, _, _>(id, handle::<O>)
}

/// Describes an operation as [`route`] does, but serves it with a handler of its own.
pub fn route_with<O: Operation, S: Clone + Send + Sync + 'static, T: 'static>(
    id: &str,
    handler: impl Handler<T, S>,
) -> UtoipaMethodRouter<S> {
    let mut description = Description::new(id, O::ABOUT);
    O::Input::describe(&mut description);
    O::Reply::describe(&mut description);
    let (method, path) = O::method_and_path();
    let (method, filter) = match method {
        Method::GET => (HttpMethod::Get, MethodFilter::GET),
        Method::POST => (HttpMethod::Post, MethodFilter::POST),
        Method::PUT => (HttpMethod::Put, MethodFilter::PUT),
        Method::DELETE => (HttpMethod::Delete, MethodFilter::DELETE),
        other => unreachable!("no route uses the method {other}"),
    };
    let mut paths = Paths::new();
    paths.add_path_operation(path, vec![method], description.operation);
    (description.schemas, paths, on(filter, handler))
}

async fn handle<O: Operation>(caller: Caller, mut request: Request) -> ApiResult {
    let uri = request.uri().clone();
    let input = O::Input::read(&mut request).await?;
    O::Reply::check(&uri)?;
    let work =
        async move |caller: &Caller| Ok(O::Reply::respond(O::run(caller, input).await?, &uri));
    offload(&caller, work).await?
}
