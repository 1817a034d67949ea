//! Bringing an instance to its data, through any transport.
//!
//! A [`Configurer`] is what differs between kinds of implementation. The hooks around it are the
//! same for all, and [`Lifecycle`] runs them.

mod agent;
mod lifecycle;
mod puppet;
mod script;
mod sockets;

use std::time::Duration;

use ancor_compiler::blueprint::Build;
use ancor_compiler::bundle::Bundle;
use ancor_compiler::requirement::Method;
use serde_json::Value;

pub use lifecycle::Lifecycle;

use crate::Result;

/// Paths are relative to the instance's root, in which `work` is the working folder.
///
/// # Guarantees
///
/// - The command may run twice, and exits 0 only if the instance has reached its data.
/// - Text in the data reaches the implementation unchanged.
pub trait Configurer: Send + Sync {
    /// What a new instance gets once, given the implementation's files.
    fn installed_files(&self, files: &Bundle) -> Bundle;

    /// What it gets with every generation of its data.
    fn data_files(&self, files: &Bundle, name: &str, data: &Value) -> Result<Bundle>;

    /// The `sh -c` line that applies the data, if there is anything to run.
    fn command(&self, build: &Build) -> Option<String>;

    /// Limits how many commands run at once, where they are costly.
    fn slots(&self) -> Option<&'static tokio::sync::Semaphore> {
        None
    }
}

pub fn for_build(build: &Build) -> &'static dyn Configurer {
    match build.method {
        Method::Puppet { .. } => &puppet::Puppet,
        Method::Script { .. } => &script::Scripts,
    }
}

/// A length of time for a message.
fn seconds(duration: Duration) -> String {
    format!("{}s", duration.as_secs_f32())
}
