//! The part of the OpenAPI document that describes one operation.

use utoipa::openapi::path::{Operation, OperationBuilder};
use utoipa::openapi::request_body::RequestBodyBuilder;
use utoipa::openapi::{Content, Ref, RefOr, Required, ResponseBuilder, Schema};
use utoipa::{IntoParams, ToSchema};

pub struct Description {
    pub(super) operation: Operation,
    /// The schemas that the operation refers to by name.
    pub(super) schemas: Vec<(String, RefOr<Schema>)>,
}

impl Description {
    pub(super) fn new(id: &str, about: &str) -> Self {
        let (summary, details) = about.split_once("\n\n").unzip();
        let operation = OperationBuilder::new().operation_id(Some(id));
        let operation = operation.summary(summary.or(Some(about))).description(details);
        Self { operation: operation.build(), schemas: Vec::new() }
    }

    pub fn add_parameters<T: IntoParams>(&mut self) {
        let parameters = T::into_params(|| None).into_iter().map(Into::into);
        self.operation.parameters.get_or_insert_default().extend(parameters);
    }

    pub fn set_body(&mut self, media_type: &str, schema: RefOr<Schema>) {
        let body = RequestBodyBuilder::new().content(media_type, Content::new(Some(schema)));
        self.operation.request_body = Some(body.required(Some(Required::True)).build().into());
    }

    pub fn add_response(&mut self, status: u16, media_types: &[&str], schema: RefOr<Schema>) {
        let mut response = ResponseBuilder::new();
        for &media_type in media_types {
            response = response.content(media_type, Content::new(Some(schema.clone())));
        }
        self.operation.responses.responses.insert(status.to_string(), response.build().into());
    }

    /// Adds a type's schema to the document and returns a reference to it. The schemas of untyped
    /// JSON have no name, so they are returned inline.
    pub fn schema_of<T: ToSchema>(&mut self) -> RefOr<Schema> {
        if matches!(&*T::name(), "Value" | "Object") {
            return T::schema();
        }
        self.schemas.push((T::name().into(), T::schema()));
        T::schemas(&mut self.schemas);
        Ref::from_schema_name(T::name()).into()
    }
}
