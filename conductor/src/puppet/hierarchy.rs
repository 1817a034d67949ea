//! Finds the data files that an environment's `hiera.yaml` can reach, and those that one instance
//! may have.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use regex_lite::{Regex, escape};
use serde::Deserialize;
use serde_json::Value;

/// An interpolation, or a wildcard of a glob.
static VARIABLE_PART: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"%\{([^}]*)\}|\{[^}]*\}|\[[^\]]*\]|\*\*/?|[*?]").expect("valid"));

static SYMBOL_KEY: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?m)^([ -]*):(\w+:)").expect("valid"));

#[derive(Default, Deserialize)]
pub(crate) struct Hierarchy {
    pub version: Option<u32>,
    defaults: Option<Level>,
    hierarchy: Option<Vec<Level>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Level {
    datadir: Option<String>,
    lookup_key: Option<String>,
    path: Option<String>,
    paths: Vec<String>,
    glob: Option<String>,
    globs: Vec<String>,
    /// The last of its three items is the path.
    mapped_paths: Vec<String>,
    options: BTreeMap<String, Value>,
}

/// What is known about an instance before Puppet runs there.
pub(crate) struct Identity<'a> {
    /// The `ancor` key of the instance's data.
    pub own: &'a Value,
    pub class: &'a str,
    pub hostname: &'a str,
    /// The files that the role's catalog read when it was previewed.
    pub known_files: &'a BTreeSet<String>,
}

/// Matches paths relative to the environment.
pub(crate) struct Paths(Vec<Regex>);

impl Hierarchy {
    pub fn parse(bytes: &[u8]) -> Result<Self, serde_saphyr::Error> {
        // Puppet also accepts keys in the style of Ruby's symbols, such as `:version:`.
        serde_saphyr::from_str(&SYMBOL_KEY.replace_all(&String::from_utf8_lossy(bytes), "$1$2"))
    }

    /// The path of each level, with its interpolations and wildcards.
    pub fn templates(&self) -> Vec<String> {
        let usual = [Level { path: Some("common.yaml".into()), ..Level::default() }];
        let default_folder = self.defaults.as_ref().and_then(|it| it.datadir.as_deref());
        let mut templates = Vec::new();
        for level in self.hierarchy.as_deref().unwrap_or(&usual) {
            let folder = level.datadir.as_deref().or(default_folder).unwrap_or("data");
            let single = level.path.iter().chain(&level.glob).chain(level.mapped_paths.get(2));
            for path in single.chain(&level.paths).chain(&level.globs) {
                let root = if folder.starts_with('/') { "/" } else { "" };
                let parts = folder.split('/').chain(path.split('/'));
                let parts: Vec<_> = parts.filter(|it| !matches!(*it, "" | ".")).collect();
                templates.push(format!("{root}{}", parts.join("/")));
            }
        }
        templates
    }

    /// The files and folders that hold keys for eyaml, as the options name them.
    pub fn key_paths(&self) -> impl Iterator<Item = &str> {
        let options = self.levels().flat_map(|it| &it.options);
        let keys = options.filter(|it| it.0.contains("private_key") || it.0.ends_with("gnupghome"));
        keys.filter_map(|it| it.1.as_str())
    }

    /// Whether the hierarchy says where ancor's data belongs in it.
    pub fn has_level_for_ancor(&self) -> bool {
        self.levels().any(|it| it.lookup_key.as_deref() == Some("ancor::hiera"))
    }

    fn levels(&self) -> impl Iterator<Item = &Level> {
        self.defaults.iter().chain(self.hierarchy.iter().flatten())
    }

    /// Every file that any node could read.
    pub fn reachable(&self) -> Paths {
        Paths(self.templates().iter().filter_map(|it| regex_of(it, |_| None)).collect())
    }

    /// Returns a test for the files that are not meant for another role or another node.
    pub fn meant_for<'a>(&self, identity: &'a Identity) -> impl Fn(&str) -> bool + use<'a> {
        let level = |template: &String| {
            let variables = VARIABLE_PART.captures_iter(template).filter_map(|it| it.get(1));
            let known: Vec<_> =
                variables.filter_map(|it| identity.pattern_for(it.as_str())).collect();
            Some(Selection {
                any: regex_of(template, |_| None)?,
                own: regex_of(template, |it| identity.pattern_for(it).map(|it| it.0))?,
                depth: fixed_folder(template).len(),
                is_restricted: !known.is_empty(),
                is_guessed: known.iter().any(|it| it.1),
            })
        };
        let levels: Vec<_> = self.templates().iter().filter_map(level).collect();
        move |path| {
            let reaching = || levels.iter().filter(|it| it.any.is_match(path));
            // A level such as `%{os}.yaml` must not give away the files of `roles/%{role}.yaml`.
            let depth = reaching().filter(|it| it.is_restricted).map(|it| it.depth).max();
            reaching().filter(|it| Some(it.depth) >= depth).any(|it| {
                it.own.is_match(path) || it.is_guessed && identity.known_files.contains(path)
            })
        }
    }
}

/// The files that one path of a level selects.
struct Selection {
    any: Regex,
    /// The files for one instance.
    own: Regex,
    /// The length of the path's fixed folder.
    depth: usize,
    /// Whether the path depends on the role or the node, and whether `own` is only a guess.
    is_restricted: bool,
    is_guessed: bool,
}

fn regex_of(template: &str, pattern_for: impl Fn(&str) -> Option<String>) -> Option<Regex> {
    let (mut pattern, mut end) = (String::from("^"), 0);
    for found in VARIABLE_PART.captures_iter(template) {
        let whole = found.get(0)?;
        let known = found.get(1).and_then(|it| pattern_for(it.as_str()));
        pattern += &escape(&template[end..whole.start()]);
        pattern += &format!("(?:{})", known.as_deref().unwrap_or(".*"));
        end = whole.end();
    }
    Regex::new(&format!("{pattern}{}$", escape(&template[end..]))).ok()
}

/// The folder that contains every file that `template` can name.
pub(crate) fn fixed_folder(template: &str) -> &str {
    let end = VARIABLE_PART.find(template).map_or(template.len(), |it| it.start());
    template[..end].rsplit_once('/').map_or("", |it| it.0)
}

impl Identity<'_> {
    /// Returns a pattern for the values that a variable can have, or `None` if it can have any. The
    /// flag is true if the pattern is a guess.
    fn pattern_for(&self, variable: &str) -> Option<(String, bool)> {
        let variable = variable.trim().trim_start_matches("::").replace(['\'', '"'], "");
        let own = |key: &str| match &self.own[key] {
            Value::String(text) => escape(text),
            Value::Null => String::new(),
            other => other.to_string(),
        };
        let host = escape(self.hostname.split('.').next().unwrap_or_default());
        let pattern = match variable.strip_prefix("facts.").unwrap_or(&variable) {
            "trusted.certname" | "trusted.hostname" | "clientcert" => own("instance"),
            "networking.hostname" | "hostname" => host,
            "networking.fqdn" | "fqdn" => format!(r"{host}(?:\.[^/]*)?"),
            "trusted.extensions.pp_role" => own("role"),
            name if name.starts_with("ancor.") => own(&name["ancor.".len()..]),
            // The environment defines this fact or variable, so its value can only be guessed.
            name if name.contains("role") => {
                let class = self.class.strip_prefix("role::").unwrap_or(self.class);
                let class = escape(class).replace("::", "(?:::|[/_])");
                return Some((format!("{}|(?:role::)?{class}", own("role")), true));
            }
            _ => return None,
        };
        Some((pattern, false))
    }
}

impl Paths {
    pub fn contains(&self, path: &str) -> bool {
        self.0.iter().any(|it| it.is_match(path))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_instance_gets_no_file_of_another_role_or_node() {
        let text = r#"{ version: 5, defaults: { datadir: ./hieradata/ }, hierarchy: [
            { paths: ["nodes/%{trusted.certname}.yaml", "hosts/%{::fqdn}.yaml", "roles/%{facts.role}.yaml"] },
            { glob: "teams/*.{yaml,yml}" }, { path: "%{facts.os.family}.yaml" },
            { datadir: more, path: "%{facts.ancor.role}-%{facts.ancor.index}.yaml" }] }"#;
        let hierarchy = Hierarchy::parse(text.as_bytes()).unwrap();
        let own = json!({ "instance": "web-1a", "role": "web", "index": 2 });
        let known_files =
            &["hieradata/roles/frontend.yaml".into(), "more/web-1.yaml".into()].into();
        let identity =
            Identity { own: &own, class: "role::shop::web", hostname: "h7", known_files };
        let (reachable, meant) = (hierarchy.reachable(), hierarchy.meant_for(&identity));
        for (path, is_meant) in [
            ("hieradata/nodes/web-1a.yaml", true),
            ("hieradata/nodes/db-2b.yaml", false),
            ("hieradata/hosts/h7.example.org.yaml", true),
            ("hieradata/hosts/h70.example.org.yaml", false),
            ("hieradata/roles/web.yaml", true),
            ("hieradata/roles/shop/web.yaml", true),
            ("hieradata/roles/frontend.yaml", true),
            ("hieradata/roles/db.yaml", false),
            ("hieradata/teams/ops.yml", true),
            ("hieradata/RedHat.yaml", true),
            ("more/web-2.yaml", true),
            ("more/web-1.yaml", false),
        ] {
            assert_eq!((reachable.contains(path), meant(path)), (true, is_meant), "{path}");
        }
        assert!(!reachable.contains("hieradata/private_key.pem"));
    }
}
