//! The forms of an operation's HTTP response. The server writes them, and the client reads them.

use std::marker::PhantomData;
use std::num::NonZeroUsize;

use ancor_conductor::Result;
use axum::http::{StatusCode, Uri, header};
use axum::response::IntoResponse;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use utoipa::openapi::Array;
use utoipa::{IntoParams, PartialSchema, ToSchema};

use super::error::ApiError;
use super::{ApiResult, Description, Json, Query};

const JSON: &[&str] = &["application/json"];

pub trait Reply {
    type Value: Send + 'static;

    /// Refuses a request that [`Self::respond`] would refuse, before the operation does any work.
    fn check(_: &Uri) -> ApiResult<()> {
        Ok(())
    }

    fn respond(value: Self::Value, uri: &Uri) -> ApiResult;
    fn parse(body: &[u8]) -> Result<Self::Value>;
    fn describe(description: &mut Description);
}

/// A type that can be sent as JSON.
pub trait Data: Serialize + DeserializeOwned + ToSchema + Send + 'static {}

impl<T: Serialize + DeserializeOwned + ToSchema + Send + 'static> Data for T {}

/// A JSON array. If it is `PAGED`, a client can ask for one [`Page`] of it.
pub struct List<T, const PAGED: bool = true>(PhantomData<T>);

/// JSON with the status 201.
pub struct Created<T>(PhantomData<T>);

/// The status 202, with no body.
pub struct Accepted;

pub trait Resource: Data {
    /// The path at which the new resource can be read, for the `Location` header.
    fn location(&self) -> Option<String> {
        None
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Page {
    /// The most items to give. Default: all. A `Link` header leads to the next page.
    #[param(value_type = Option<u32>, minimum = 1)]
    limit: Option<NonZeroUsize>,
    /// How many to skip.
    offset: Option<usize>,
}

impl<T: Data> Reply for Json<T> {
    type Value = T;

    fn respond(value: T, _: &Uri) -> ApiResult {
        Ok(Json(value).into_response())
    }

    fn parse(body: &[u8]) -> Result<T> {
        parse_json(body)
    }

    fn describe(description: &mut Description) {
        let schema = description.schema_of::<T>();
        description.add_response(200, JSON, schema);
    }
}

impl<T: Data, const PAGED: bool> Reply for List<T, PAGED> {
    type Value = Vec<T>;

    fn check(uri: &Uri) -> ApiResult<()> {
        if PAGED { Query::<Page>::from_uri(uri).map(drop) } else { Ok(()) }
    }

    fn respond(all: Vec<T>, uri: &Uri) -> ApiResult {
        if PAGED { Page::respond(all, uri, |it| it) } else { Ok(Json(all).into_response()) }
    }

    fn parse(body: &[u8]) -> Result<Vec<T>> {
        parse_json(body)
    }

    fn describe(description: &mut Description) {
        if PAGED {
            description.add_parameters::<Page>();
        }
        let items = description.schema_of::<T>();
        description.add_response(200, JSON, Array::new(items).into());
    }
}

impl<T: Resource> Reply for Created<T> {
    type Value = T;

    fn respond(value: T, _: &Uri) -> ApiResult {
        let location = value.location().map(|path| [(header::LOCATION, path)]);
        Ok((StatusCode::CREATED, location, Json(value)).into_response())
    }

    fn parse(body: &[u8]) -> Result<T> {
        parse_json(body)
    }

    fn describe(description: &mut Description) {
        let schema = description.schema_of::<T>();
        description.add_response(201, JSON, schema);
    }
}

impl Reply for Accepted {
    type Value = ();

    fn respond((): (), _: &Uri) -> ApiResult {
        Ok(StatusCode::ACCEPTED.into_response())
    }

    fn parse(_: &[u8]) -> Result<()> {
        Ok(())
    }

    fn describe(description: &mut Description) {
        description.add_response(202, &[], String::schema());
    }
}

impl Page {
    /// Responds with the requested page, and calls `show` only on the items in that page. The
    /// original ANCOR's client expects a plain array, so the paging goes in headers.
    pub fn respond<T, U: Serialize>(all: Vec<T>, uri: &Uri, show: impl FnMut(T) -> U) -> ApiResult {
        let Query(Page { limit, offset }) = Query::from_uri(uri)?;
        let (total, start) = (all.len(), offset.unwrap_or(0));
        let limit = limit.map_or(usize::MAX, usize::from);
        let next = Some(start.saturating_add(limit)).filter(|&next| next < total).map(|next| {
            let pairs = uri.query().unwrap_or_default().split('&');
            let kept = pairs.filter(|pair| !pair.starts_with("offset="));
            let kept: String = kept.flat_map(|pair| [pair, "&"]).collect();
            [(header::LINK, format!("<{}?{kept}offset={next}>; rel=\"next\"", uri.path()))]
        });
        let items: Vec<_> = all.into_iter().skip(start).take(limit).map(show).collect();
        Ok(([("x-total-count", total.to_string())], next, Json(items)).into_response())
    }
}

pub fn parse_json<T: DeserializeOwned>(answer: &[u8]) -> Result<T> {
    serde_json::from_slice(answer).map_err(|error| ApiError::UnreadableResponse(error).into())
}
