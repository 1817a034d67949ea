//! The errors of queries.

use crate::Error;

#[derive(Debug, thiserror::Error)]
pub(super) enum QueryError {
    #[error("cannot look for drift while `{name}` is being changed. Try again after the change")]
    Changing { name: String },
    #[error(
        "`{name}` is in both `{one}` and `{other}`. Name an environment, or remove it from one"
    )]
    AmbiguousNode { name: String, one: String, other: String },
    #[error("{instance} has no data until it is first configured. Run `ancor environment commit`")]
    NoData { instance: String },
    #[error(
        "`{prefix}` cannot start a Hiera key. Use ASCII letters, digits, `_`, `-` and `:`, as in \
         `ancor::`"
    )]
    InvalidPrefix { prefix: String },
    #[error(
        "nothing is deployed or planned. Run `ancor environment plan SPEC`, or name a spec to draw"
    )]
    NothingToDraw,
    #[error("no change is planned. Run `ancor environment plan SPEC`, or name a spec to draw")]
    NoPlanToDraw,
}

impl From<QueryError> for Error {
    fn from(error: QueryError) -> Self {
        match error {
            QueryError::InvalidPrefix { .. } => Error::Malformed(error.into()),
            _ => Error::Refused(error.into()),
        }
    }
}
