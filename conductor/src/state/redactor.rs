//! Hides secrets in the output of instances.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use aho_corasick::{AhoCorasick, AhoCorasickKind};
use ancor_compiler::secret::PLACEHOLDER;
use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};

use super::StateError;
use crate::{Error, Result};

/// A shorter line of a secret, such as a brace, reveals nothing and would match unrelated text.
const MIN_LINE_BYTES: usize = 4;
/// `base64` wraps its lines, so a word is also hidden if it has this much of a secret's base64.
const PIECE: usize = 12;

#[derive(Clone)]
pub enum Redactor {
    Texts {
        /// No form spans lines.
        forms: AhoCorasick,
        pieces: Arc<HashSet<Vec<u8>>>,
    },
    /// Hides all text. It is used when the secrets cannot be decrypted.
    Everything,
}

impl Redactor {
    /// Matches each secret as plain text, in base64, and as quoted for JSON, a shell, SQL or a URL.
    pub fn of(secrets: &[String]) -> Self {
        let (mut forms, mut pieces) = (BTreeSet::new(), HashSet::new());
        let secrets = secrets.iter().filter(|it| !it.trim().is_empty());
        for secret in secrets.flat_map(|it| [it, it.trim()]) {
            let lines = secret.lines().map(str::trim);
            let lines = lines.filter(|it| it.len() >= MIN_LINE_BYTES || *it == secret);
            forms.extend(lines.flat_map(quoted_forms).chain(base64_forms(secret)));
            for form in base64_forms(secret) {
                pieces.extend(form.as_bytes().windows(PIECE).map(Vec::from));
            }
        }
        // A DFA is slow to build for a large secret. If the build fails, all text is hidden.
        let forms =
            AhoCorasick::builder().kind(Some(AhoCorasickKind::NoncontiguousNFA)).build(forms);
        forms.map_or(Self::Everything, |forms| Self::Texts { forms, pieces: pieces.into() })
    }

    pub fn text(&self, text: &str) -> String {
        match self {
            Self::Texts { forms, pieces } => redact(text, forms, pieces),
            Self::Everything if text.is_empty() => String::new(),
            Self::Everything => "(not shown without the key for secrets)\n".into(),
        }
    }

    pub fn finds(&self, text: &str) -> bool {
        self.text(text) != text
    }

    pub fn error(&self, error: Error) -> Error {
        match error {
            Error::Hook { what, output } => Error::Hook { what, output: self.text(&output) },
            Error::Template(cause) => {
                StateError::RedactedTemplate { message: self.text(&cause.to_string()) }.into()
            }
            error => error,
        }
    }
}

/// Finds all matches before it replaces any, so that no part of an overlapping secret remains.
fn redact(text: &str, forms: &AhoCorasick, pieces: &HashSet<Vec<u8>>) -> String {
    let mut ranges: Vec<_> = forms.find_overlapping_iter(text).map(|it| it.range()).collect();
    let mut start = 0;
    for word in text.as_bytes().split(|it| !it.is_ascii_alphanumeric() && !b"+/".contains(it)) {
        if word.windows(PIECE).any(|it| pieces.contains(it)) {
            ranges.push(start..start + word.len());
        }
        start += word.len() + 1;
    }
    ranges.sort_by_key(|it| it.start);
    let (mut redacted, mut done) = (String::new(), 0);
    for range in ranges {
        if range.start >= done {
            redacted.extend([&text[done..range.start], PLACEHOLDER]);
        }
        done = done.max(range.end);
    }
    redacted + &text[done..]
}

#[async_trait]
pub trait KnownSecrets: Send + Sync {
    /// Returns a redactor for every secret that an instance may have printed so far.
    async fn redactor(&self) -> Result<Redactor>;
}

#[async_trait]
impl KnownSecrets for Redactor {
    async fn redactor(&self) -> Result<Redactor> {
        Ok(self.clone())
    }
}

/// Copies a log and hides its secrets. A line without a secret is copied byte for byte.
pub(crate) async fn copy(
    secrets: &dyn KnownSecrets,
    from: impl AsyncRead + Unpin,
    to: &mut (dyn AsyncWrite + Send + Unpin),
) -> Result<()> {
    let failed = |error| Error::io("write to", "the output")(error);
    let (mut from, mut text) = (BufReader::with_capacity(1 << 16, from), Vec::new());
    while from.read_until(b'\n', &mut text).await.map_err(failed)? > 0 {
        while from.buffer().contains(&b'\n') {
            from.read_until(b'\n', &mut text).await.map_err(failed)?;
        }
        // A secret is stored before any instance receives it. Fetching the secrets after reading
        // the lines therefore covers any secret that a running change has just added.
        let redactor = secrets.redactor().await?;
        let mut shown = Vec::with_capacity(text.len());
        for line in text.split_inclusive(|it| *it == b'\n') {
            let lossy = String::from_utf8_lossy(line);
            let redacted = redactor.text(&lossy);
            shown.extend(if redacted == lossy { line } else { redacted.as_bytes() });
        }
        to.write_all(&shown).await.map_err(failed)?;
        to.flush().await.map_err(failed)?;
        text.clear();
    }
    Ok(())
}

/// The forms of a line of a secret in which programs commonly print it.
fn quoted_forms(line: &str) -> Vec<String> {
    let json = serde_json::Value::from(line).to_string();
    let json = &json[1..json.len() - 1];
    let ascii_json = json.encode_utf16().map(|it| match it {
        ..=0x7f => char::from(it as u8).into(),
        _ => format!("\\u{it:04x}"),
    });
    let in_url = |kept: &str, space: &str| -> String {
        let is_kept = |it: u8| it.is_ascii_alphanumeric() || kept.as_bytes().contains(&it);
        let encode = |it: u8| match it {
            b' ' => space.into(),
            _ if is_kept(it) => char::from(it).into(),
            _ => format!("%{it:02X}"),
        };
        line.bytes().map(encode).collect()
    };
    let escaped = |special: &str| -> String {
        let escape = |c| special.contains(c).then_some('\\').into_iter().chain([c]);
        line.chars().flat_map(escape).collect()
    };
    vec![
        line.into(),
        json.into(),
        ascii_json.collect(),
        line.replace('\'', r"'\''"),
        line.replace('\'', "''"),
        line.replace('\'', r#"'"'"'"#),
        escaped(r"\'"),
        // Bash uses these two forms between double quotes and for `printf %q`.
        escaped(r#"\"$`"#),
        escaped(r#" !"$&'()*,;<>?[\]^`{|}"#),
        in_url("-._~", "%20"),
        in_url("-._~/", "%20"),
        in_url("-._~", "+"),
        in_url("-._~!*'()", "%20"),
    ]
}

/// The base64 forms of a secret, alone or inside a longer text such as `user:password`. There the
/// encoding depends on the secret's offset in a group of three bytes, and at each end on the
/// adjacent bytes.
fn base64_forms(secret: &str) -> impl Iterator<Item = String> {
    let inner = (0..3).filter_map(|skipped| {
        let rest = secret.as_bytes().get(skipped..)?;
        let whole_groups = &rest[..rest.len() / 3 * 3];
        (whole_groups.len() >= MIN_LINE_BYTES).then(|| BASE64_STANDARD_NO_PAD.encode(whole_groups))
    });
    inner.chain([BASE64_STANDARD_NO_PAD.encode(secret)])
}

#[cfg(test)]
mod tests {
    use base64::prelude::BASE64_STANDARD;

    use super::*;

    #[test]
    fn a_secret_is_found_in_a_url_in_sql_and_at_any_place_in_base64() {
        let secret = "p@ss w'ord/é-4821";
        let redactor = Redactor::of(&[secret.into()]);
        let logins =
            ["a:", "ab:", "abc:"].map(|user| BASE64_STANDARD.encode(format!("{user}{secret}\n")));
        let quoted = [
            "p%40ss%20w%27ord%2F%C3%A9-4821",
            "p%40ss+w%27ord%2F%C3%A9-4821",
            "p@ss w''ord/é-4821",
            r"p@ss w'ord/\u00e9-4821",
        ];
        for form in logins.iter().map(String::as_str).chain(quoted) {
            assert!(redactor.finds(form), "{form}");
        }
        assert!(!redactor.finds("p@ss"));
    }

    #[test]
    fn overlapping_secrets_are_hidden_completely() {
        let redactor = Redactor::of(&["abcd-12", "12-wxyzé", "cd-1", "xoxo"].map(String::from));
        assert_eq!(redactor.text("é abcd-12-wxyzé, xoxoxo!"), "é [secret], [secret]!");
        assert_eq!(redactor.text("abcd-12abcd-12"), "[secret][secret]");
    }

    #[test]
    fn a_secret_is_found_as_shells_quote_it_and_in_base64_that_is_wrapped() {
        let long = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ-_.,:;+*#";
        let redactor = Redactor::of(&["it's&Co$t!".into(), long.into()]);
        for form in [r#"it'"'"'s&Co$t!"#, r"it's&Co\$t!", r"it\'s\&Co\$t\!"] {
            assert_eq!(redactor.text(form), PLACEHOLDER);
        }
        let encoded = BASE64_STANDARD_NO_PAD.encode(long);
        let (first, second) = encoded.split_at(76);
        assert_eq!([first, second].map(|it| redactor.text(it)), [PLACEHOLDER; 2]);
    }
}
