//! Jobs: commands that run once on an instance of a role, by hand, on a schedule or in a release.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::name::RoleName;
use crate::policy::Schedule;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    /// A job with an `image` of its own has a role of its own, under the job's name.
    pub role: RoleName,
    /// `None` runs the command of the job's own image.
    pub run: Option<String>,
    /// The roles whose new instances wait for the job.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub before: BTreeSet<RoleName>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub schedule: Option<Schedule>,
    pub timeout: Duration,
}

impl Job {
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(3600);

    /// Returns the shell command for a run. Arguments follow the command, unless the command itself
    /// uses them. Returns `None` if they cannot follow, because the shell would run or drop them.
    pub fn command(&self, has_arguments: bool) -> Option<String> {
        let line = self.run.as_deref().unwrap_or_default();
        if !has_arguments || self.run.is_none() {
            return Some(line.into());
        }
        let (mut quote, mut end, mut has_document) = (None, 0, false);
        let mut characters = line.char_indices();
        while let Some((at, character)) = characters.next() {
            let (before, rest) = (&line[..at], &line[at + character.len_utf8()..]);
            let mut next = line.len() - rest.len();
            match (quote, character) {
                (Some(open), _) if open == character => quote = None,
                (Some('\''), _) => {}
                (_, '\\') => next += characters.next().map_or(0, |it| it.1.len_utf8()),
                (_, '$')
                    if rest
                        .trim_start_matches('{')
                        .starts_with(|it| "@*123456789".contains(it)) =>
                {
                    return Some(line.into());
                }
                (None, '\'' | '"') => quote = Some(character),
                (None, '<') => has_document |= rest.starts_with('<'),
                (None, '#') if before.chars().last().is_none_or(char::is_whitespace) => {
                    characters.find(|it| it.1 == '\n');
                    continue;
                }
                (None, _) if character.is_whitespace() => continue,
                _ => {}
            }
            end = next;
        }
        let code = &line[..end];
        let last = code.rsplit([';', '&', '|', '\n']).next().unwrap_or_default().trim();
        let is_closed = ["", "done", "fi", "esac", "}"].contains(&last) && !code.ends_with(r"\;");
        (!is_closed && !has_document && quote.is_none()).then(|| format!(r#"{code} "$@""#))
    }
}
