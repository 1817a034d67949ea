//! The stored templates, and the requests for environments from those templates.

mod error;
mod request;
mod template;

use std::collections::BTreeMap;

use ancor_compiler::secret;
use ancor_store::Record;

use super::record::decode;
use crate::{Error, Result};
use error::InputError;
pub use request::{Actor, NewRequest, RequestAction, RequestRow, RequestState};
pub(crate) use request::{EnvironmentAction, PendingAction, RequestRecord};
pub use template::{Published, Template, TemplateOptions};
pub(crate) use template::{
    TemplateRecord, check_lifetime, check_name, is_unbounded, open_parameters,
};

pub(crate) const SPACE: &str = "@templates";
pub(crate) const TEMPLATE: &str = "template";
pub(crate) const REQUEST: &str = "request";

#[derive(Default)]
pub(crate) struct Catalogue {
    /// Withdrawn templates stay, to keep their version and options and to hide an example.
    pub templates: BTreeMap<String, TemplateRecord>,
    pub requests: BTreeMap<String, RequestRecord>,
}

impl Catalogue {
    pub fn from_records(records: &[Record]) -> Result<Self> {
        let mut this = Self::default();
        for record in records {
            match record.kind.as_str() {
                TEMPLATE => _ = this.templates.insert(record.key.clone(), decode(record)?),
                REQUEST => _ = this.requests.insert(record.key.clone(), decode(record)?),
                _ => {}
            }
        }
        Ok(this)
    }

    pub fn offered(&self) -> impl Iterator<Item = &TemplateRecord> {
        self.templates.values().filter(|it| !it.is_withdrawn)
    }

    pub fn template(&self, name: &str) -> Result<&TemplateRecord> {
        let known = self.offered().map(|it| it.template.name.as_str());
        let found = self.templates.get(name).filter(|it| !it.is_withdrawn);
        found.ok_or_else(|| Error::unknown("template", name, known))
    }

    /// Another user's request gives the same error as a request that does not exist.
    pub fn request(&self, id: &str, actor: &Actor) -> Result<&RequestRecord> {
        let found = self.requests.get(id).filter(|it| actor.may_see(it));
        found.ok_or_else(|| Error::not_found("request", id, "`ancor template requests` lists them"))
    }

    pub fn sealed_texts(&self) -> impl Iterator<Item = &str> {
        let asked = self.requests.values().flat_map(RequestRecord::all_values);
        let values = self.templates.values().map(|it| &it.fixed).chain(asked);
        values.flat_map(|it| it.values()).flat_map(secret::references)
    }
}

/// Validates text that one user types and another user reads.
pub(crate) fn check_text(field: &'static str, text: &str, max: usize) -> Result<String> {
    let is_forbidden = |it: char| it.is_control() && !(it == '\n' && max > 100);
    if text.chars().count() > max || text.trim().contains(is_forbidden) {
        return Err(InputError::InvalidText { field, max }.into());
    }
    Ok(text.trim().into())
}
