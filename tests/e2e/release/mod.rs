//! Guards for what has been released: the interfaces that users' programs rely on, and the names and
//! digests that their stored state relies on.
//!
//! A snapshot here changes only on purpose. `docs/development/testing.md` says what such a change needs.

mod digests;
mod interfaces;
mod json;
mod serialized_names;
