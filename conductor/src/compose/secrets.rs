//! Finds the passwords in an application, and replaces them with secret parameters.

use std::collections::{BTreeMap, BTreeSet};

use super::passwords::{self, is_secret};
use super::project::{Project, entries};
use super::yaml::Node;
use super::{identifier, pattern, unique_name};

pattern!(NAME_VARIABLE, r"(?i)(USER|NAME|DB|DATABASE|HOST|TYPE)$");

/// A shorter password may occur in other text by chance.
const MIN_DISTINCT_LENGTH: usize = 6;

#[derive(Default)]
pub(super) struct Secrets {
    /// Each parameter's value, if that is known.
    parameters: BTreeMap<String, Option<String>>,
    taken: BTreeSet<String>,
    /// The passwords that are nothing else in the application, longest first.
    distinct: Vec<String>,
    /// The names of all services' variables.
    variables: BTreeSet<String>,
}

/// The `data` of a role, which its templates refer to.
pub(super) type Data = BTreeMap<String, Node>;

impl Secrets {
    pub fn find(project: &Project) -> Self {
        let (mut secrets, mut names) = (Self::default(), Vec::new());
        // A database's own variable makes the best name for a password that several services have.
        let mut services = Vec::from_iter(&project.services);
        services.sort_by_key(|it| it.server().is_none());
        for service in &services {
            names.extend([&service.name, &service.image]);
            secrets.variables.extend(service.environment.keys().cloned());
            for (name, value) in &service.environment {
                if is_secret(name, value) {
                    secrets.add(name, Some(value));
                } else if NAME_VARIABLE.is_match(name) {
                    names.push(value);
                }
            }
        }
        for service in &services {
            let lists =
                [&service.entrypoint, &service.command, &service.check].into_iter().flatten();
            for text in service.environment.values().cloned().chain(lists.map(|it| it.join("\0"))) {
                for range in passwords::marked(&text, &secrets.variables) {
                    secrets.add(&format!("{}_password", service.role), Some(&text[range]));
                }
            }
        }
        let declared = entries(&project.declared["secrets"])
            .filter_map(|it| project.declared_text("secrets", it.0));
        let values = secrets
            .parameters
            .values()
            .flatten()
            .cloned()
            .chain(declared.map(|it| it.trim().into()));
        let is_distinct = |it: &String| {
            it.len() >= MIN_DISTINCT_LENGTH && !names.iter().any(|name| name.contains(it))
        };
        secrets.distinct = values.filter(is_distinct).collect();
        secrets.distinct.sort_by_key(|it| std::cmp::Reverse(it.len()));
        secrets
    }

    /// Returns the parameter that has this value, after adding one if there is none.
    pub fn add(&mut self, name: &str, value: Option<&str>) -> String {
        let name = identifier(name);
        let is_same = |it: &(&String, &Option<String>)| {
            it.1.as_deref() == value && (value.is_some() || *it.0 == name)
        };
        if let Some((name, _)) = self.parameters.iter().find(is_same) {
            return name.clone();
        }
        let name = unique_name(&name, 54, &mut self.taken);
        self.parameters.insert(name.clone(), value.map(Into::into));
        name
    }

    pub fn occurs_in(&self, text: &str) -> bool {
        self.distinct.iter().any(|it| text.contains(it))
    }

    pub fn variable(&mut self, name: &str, value: &str, data: &mut Data) -> Node {
        if is_secret(name, value) || self.distinct.iter().any(|it| it == value) {
            return reference(&self.add(name, Some(value)));
        }
        Node::text(self.template(value, data))
    }

    /// An option and its password may be separate arguments, so all are searched together.
    pub fn arguments(&mut self, list: &[String], data: &mut Data) -> Node {
        let template = self.template(&list.join("\0"), data);
        Node::texts(template.split('\0').take(list.len()))
    }

    /// Returns a template that renders as `text`, and that has no password in it.
    pub fn template(&mut self, text: &str, data: &mut Data) -> String {
        let found = self
            .distinct
            .iter()
            .flat_map(|it| text.match_indices(it).map(|(at, it)| at..at + it.len()));
        let mut ranges: Vec<_> =
            passwords::marked(text, &self.variables).into_iter().chain(found).collect();
        ranges.sort_by_key(|it| (it.start, std::cmp::Reverse(it.end)));
        let (mut template, mut done) = (String::new(), 0);
        for range in ranges {
            if range.start >= done {
                template += &literal(&text[done..range.start], true, data);
                let name = self.add("password", Some(&text[range.clone()]));
                template += &format!("{{{{{name}}}}}");
                data.insert(name.clone(), reference(&name));
                done = range.end;
            }
        }
        template + &literal(&text[done..], done > 0, data)
    }

    pub fn declarations(&self) -> Node {
        let declaration =
            || Node::inline([("type", Node::text("string")), ("secret", Node::raw(true))]);
        Node::map(self.parameters.keys().map(|name| (name, declaration())))
    }

    pub fn values(&self) -> Option<Node> {
        let known = self
            .parameters
            .iter()
            .filter_map(|(name, it)| Some((name, Node::quoted(it.as_ref()?))));
        Some(Node::map(known)).filter(|it| !it.is_absent())
    }
}

pub(super) fn reference(parameter: &str) -> Node {
    Node::inline([("param", Node::text(parameter))])
}

/// Text that Handlebars could take for an expression is put into `data`, which is never rendered.
fn literal(text: &str, is_beside_expression: bool, data: &mut Data) -> String {
    let pieces = text.split('\0').map(|piece| {
        let touches =
            is_beside_expression && (piece.ends_with(['{', '\\']) || piece.starts_with('}'));
        if !piece.contains("{{") && !touches {
            return piece.to_owned();
        }
        let key = format!("text_{}", data.len() + 1);
        data.insert(key.clone(), Node::quoted(piece));
        format!("{{{{{key}}}}}")
    });
    Vec::from_iter(pieces).join("\0")
}
