//! The mistakes that a command in the debugger's console can have.

use ancor_compiler::plan::StepId;
use ancor_conductor::Error;

use crate::text::joined;

#[derive(Debug, thiserror::Error)]
pub enum ConsoleError {
    #[error("`{0}` is not a whole number")]
    NotANumber(String),
    #[error("write `{}`", format!("{name} {arguments}").trim_end())]
    Usage { name: &'static str, arguments: &'static str },
    #[error("that means the steps {}; name one", joined(.0))]
    AmbiguousStep(Vec<StepId>),
    #[error("step {step} is waiting for {}", joined(.awaited))]
    StepIsWaiting { step: String, awaited: Vec<String> },
    #[error("no enabled step is `{0}`; `steps` lists them")]
    NoEnabledStep(String),
    #[error("no one step has all of `{0}`. Give each its own command")]
    NoMatchingStep(String),
    #[error("there is no breakpoint {0}; `break` lists them")]
    NoBreakpoint(usize),
    #[error("{0} is external, so ancor does not touch it")]
    External(String),
    #[error("{0} has no machine yet")]
    NoMachine(String),
    #[error(
        "{0} is stateful and has no volume, so its data would be lost. To end only its service, \
         use `exec`"
    )]
    WouldLoseData(String),
    #[error("{place}: {cause}")]
    InScript { place: String, cause: Box<Error> },
    #[error(transparent)]
    UnreadableInput(Box<Error>),
}

impl From<ConsoleError> for Error {
    fn from(error: ConsoleError) -> Self {
        use ConsoleError::*;
        match error {
            NotANumber(_) | Usage { .. } => Self::Malformed(error.into()),
            _ => Self::Refused(error.into()),
        }
    }
}
