//! The errors in what an operator publishes or a requester asks for.

use crate::Error;

#[derive(Debug, thiserror::Error)]
pub enum InputError {
    #[error(
        "`{name}` cannot be a template's name. Use at most {max} ASCII letters, digits, `_` and \
         `-`, starting with a letter or digit"
    )]
    InvalidName { name: String, max: usize },
    #[error("keep {field} to {max} printable characters")]
    InvalidText { field: &'static str, max: usize },
    #[error("give the template a description, with --description, for requesters to choose by")]
    NoDescription,
    #[error("a limit of 0 allows no requests. Raise it, or withdraw the template")]
    ZeroLimit,
    #[error("`{text}` is not a lifetime. Write one like `90m`, `8h` or `7d`, or `never`")]
    InvalidLifetime { text: String },
    #[error("this template allows a `lifetime` of at most {max}. Ask for less")]
    LifetimeTooLong { max: String },
    #[error("`{name}` is not a parameter that you may set; {suggestion}")]
    UnknownParameter { name: String, suggestion: String },
    #[error(
        "`{name}` has no `max`, so it cannot be set. {} an operator to publish the template with \
         one",
        if *.has_default { "Leave it out, or ask" } else { "Ask" }
    )]
    UnboundedParameter { name: String, has_default: bool },
}

impl From<InputError> for Error {
    fn from(error: InputError) -> Self {
        match error {
            InputError::UnboundedParameter { .. } => Self::Refused(error.into()),
            _ => Self::Malformed(error.into()),
        }
    }
}
