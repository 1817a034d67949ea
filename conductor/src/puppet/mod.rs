//! Lays Puppet code out as an environment, and has Puppet compile it. No code here reads a manifest.
//!
//! An instance and a preview get the same layout from [`layout`], with the same module of ancor's
//! own, so they compile the same catalog. `module/` has that module, and `preview/` has the Puppet
//! application that [`compile`] runs.

pub(crate) mod compile;
pub(crate) mod diff;
pub(crate) mod environment;
pub(crate) mod facts;
pub(crate) mod hierarchy;
pub(crate) mod layout;

pub use compile::Puppet;
