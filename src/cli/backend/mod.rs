//! Runs a command's operations in this process or on a server. The output is the same for both.

mod change;
mod client;
mod hosts;
mod streams;

use ancor_conductor::Result;

use crate::api::{Caller, Operation, ValueOf};
pub use client::Client;

pub enum Backend {
    Local(Caller),
    Remote(Client),
}

impl Backend {
    pub async fn call<O: Operation>(&self, input: O::Input) -> Result<ValueOf<O>> {
        match self {
            // Without the boxes, the stack frame of a command would hold every operation that it may call.
            Self::Local(caller) => Box::pin(O::run(caller, input)).await,
            Self::Remote(client) => Box::pin(client.call::<O>(input)).await,
        }
    }
}
