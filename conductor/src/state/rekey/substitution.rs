//! Replaces the sealed texts in records, and the digests that cover them.
//!
//! It works on the text of the records and not on their types, so it finds a sealed text or a
//! digest in any field and in any record's key, and changes no other byte.

use std::collections::{BTreeMap, HashMap};

use ancor_compiler::blueprint::{Blueprint, RoleConfig};
use ancor_compiler::name::Digest;
use serde_json::value::RawValue;

use crate::Result;
use crate::config::{Key, SEALED};
use crate::state::credentials::key_of_sealed;
use crate::state::{history, lossless};

const DIGEST_LENGTH: usize = 32;

/// Each map leads from an old text to its replacement.
#[derive(Default)]
pub(super) struct Substitution {
    pub sealed: HashMap<String, String>,
    pub digests: HashMap<String, String>,
}

impl Substitution {
    /// Seals again each text in `records` that one of the `old` keys opens for `owner`. Anything
    /// else that looks like a sealed text has the new key already, or is a user's plain data.
    pub fn new(owner: &str, records: &[&str], old: &[Key], new: &Key) -> Result<Self> {
        let (mut this, mut objects) = (Self::default(), Vec::new());
        for (_, sealed) in records.iter().flat_map(|it| sealed_texts(it)) {
            if !this.sealed.contains_key(sealed)
                && let Some(key) = old.iter().find(|it| it.open(owner, sealed).is_ok())
            {
                this.sealed.insert(sealed.into(), new.seal_again(owner, sealed, key)?);
            }
        }
        // The marks among an environment's secrets have these digests in their keys.
        this.digests =
            this.sealed.iter().map(|(old, new)| (key_of_sealed(old), key_of_sealed(new))).collect();

        records.iter().for_each(|it| this.find_objects(it, &mut objects));
        objects.sort_unstable();
        objects.dedup();
        let objects: Vec<_> = objects.into_iter().map(|it| (it, digests(it))).collect();
        // An object may contain the digest of another, so repeat until no digest changes.
        loop {
            let before = this.digests.clone();
            for (object, old) in &objects {
                let pairs = old.iter().zip(digests(&this.apply(object)));
                let pairs: HashMap<_, _> =
                    pairs.map(|(old, new)| (old.to_string(), new.to_string())).collect();
                this.digests.extend(pairs);
            }
            if this.digests == before {
                return Ok(this);
            }
        }
    }

    /// Finds each JSON object or array, at any depth, that has a text to replace.
    fn find_objects<'a>(&self, json: &'a str, found: &mut Vec<&'a str>) {
        if !sealed_texts(json).any(|(_, it)| self.sealed.contains_key(it)) {
            return;
        }
        let parts: serde_json::Result<Vec<&RawValue>> = match json.starts_with('{') {
            true => serde_json::from_str(json)
                .map(|fields: BTreeMap<String, _>| fields.into_values().collect()),
            false => serde_json::from_str(json),
        };
        let Ok(parts) = parts else { return };
        found.push(json);
        parts.into_iter().for_each(|it| self.find_objects(it.get(), found));
    }

    pub fn apply(&self, text: &str) -> String {
        let text = replace(text, sealed_texts(text), &self.sealed);
        replace(&text, digest_texts(&text), &self.digests)
    }
}

/// Each digest by which other records may know a JSON value. The first is `Digest::of` the value.
/// The ids of the known types come later and take precedence, since a type may sort its secrets.
fn digests(json: &str) -> Vec<Digest> {
    let bytes = json.as_bytes();
    let config = lossless::from_slice::<RoleConfig>(bytes).ok().map(|it| it.id());
    let blueprint = lossless::from_slice::<Blueprint>(bytes).ok();
    let blueprint = blueprint.into_iter().flat_map(|it| [it.id(), it.spec_id()]);
    let spec = lossless::from_slice::<history::Spec>(bytes).ok();
    let spec = spec.map(|it| history::digest_of(&it.blueprint, it.spec_source.as_ref()));
    [Digest::of_parts([bytes])].into_iter().chain(config).chain(blueprint).chain(spec).collect()
}

fn replace<'a>(
    text: &str,
    found: impl Iterator<Item = (usize, &'a str)>,
    replacements: &HashMap<String, String>,
) -> String {
    let (mut result, mut copied) = (String::with_capacity(text.len()), 0);
    for (at, old) in found {
        if let Some(new) = replacements.get(old).filter(|_| at >= copied) {
            result.extend([&text[copied..at], new]);
            copied = at + old.len();
        }
    }
    result + &text[copied..]
}

/// Finds everything of the form `sealed:BASE64` or `sealed:SALT:BASE64`, with its position.
fn sealed_texts(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let length = |rest: &str, other: &str| {
        let is_part = |it: char| it.is_ascii_alphanumeric() || other.contains(it);
        rest.find(|it| !is_part(it)).unwrap_or(rest.len())
    };
    text.match_indices(SEALED).flat_map(move |(at, _)| {
        let start = at + SEALED.len();
        let salt_end = start + length(&text[start..], "+/=-_.");
        let salted = text[salt_end..].starts_with(':').then_some(salt_end + 1);
        let starts = salted.into_iter().chain([start]);
        starts.map(move |start| (at, &text[at..start + length(&text[start..], "+/=")]))
    })
}

fn digest_texts(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let mut next = 0;
    text.as_bytes().split(|it| !it.is_ascii_hexdigit()).filter_map(move |run| {
        let at = next;
        next += run.len() + 1;
        (run.len() == DIGEST_LENGTH).then(|| (at, &text[at..at + DIGEST_LENGTH]))
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn texts_and_nested_digests_are_replaced_wherever_they_are_and_plain_data_is_kept() {
        let [old, new] = ["a", "b"].map(|it| Key::new(it.repeat(32).as_bytes(), it).unwrap());
        let foreign = old.seal("other", "one", "").unwrap();
        let record = |key: &Key| {
            let [plain, salted] = ["", "0123abcd"].map(|it| key.seal("own", "one", it).unwrap());
            let inner = json!({ "secret": plain });
            let outer = json!({ "inner": Digest::of(&inner), "list": [salted] });
            let ids = json!([Digest::of(&outer), format!("@mark:{}", Digest::of_parts([&plain]))]);
            let text = format!("é {plain}: failed, sealed:, sealed:é, sealed:a:b {foreign}");
            json!({ "a": outer, "b": inner, "ids": ids, "text": text }).to_string()
        };
        let before = record(&old);
        let substitution = Substitution::new("own", &[&before], &[old], &new).unwrap();
        assert_eq!(substitution.apply(&before), record(&new));
    }
}
