//! Finds a Puppet class and the files that it depends on in a module path, without running Puppet.

use std::collections::BTreeSet;

use crate::bundle::Bundle;

/// These modules hold many unrelated classes, so a class depends only on the files in them that it
/// uses. If it uses any other module, it depends on all of that module's files.
const SHARED_MODULES: [&str; 2] = ["role", "profile"];

/// A class that is not in the module path.
#[derive(Debug, PartialEq)]
pub struct Missing {
    pub class: String,
    /// The manifest that declares the class, or `None` for the class that the caller asked for.
    pub declared_in: Option<String>,
}

pub fn is_class_name(name: &str) -> bool {
    name.split("::").all(|part| {
        part.starts_with(|c: char| c.is_ascii_lowercase())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    })
}

/// The path of the file beside a manifest that holds the class's default settings.
pub fn defaults_path(manifest: &str) -> String {
    format!("{}.ancor.yaml", manifest.trim_end_matches(".pp"))
}

/// Finds the manifest that defines `class`. Like Puppet, this also tries its parents' manifests.
pub fn manifest_of(modules: &Bundle, class: &str) -> Option<String> {
    let mut name = class;
    loop {
        let path = autoload_path(name);
        let defines = |pair: &[Token]| pair[0].is_word("class") && pair[1].is_word(class);
        if tokens(modules, &path).windows(2).any(defines) {
            return Some(path);
        }
        name = name.rsplit_once("::")?.0;
    }
}

/// Lists every class that has its own manifest.
pub fn class_names(modules: &Bundle) -> Vec<String> {
    let name = |path: &str| {
        let (module, file) = path.strip_suffix(".pp")?.split_once("/manifests/")?;
        Some(match file {
            "init" => module.into(),
            file => format!("{module}::{}", file.replace('/', "::")),
        })
    };
    modules.iter().filter_map(|(path, _)| name(path)).collect()
}

/// Finds the files that determine what `class` does, by following the names in manifests. Names
/// that are computed at run time are not followed.
///
/// Fails if `class` is missing, or if a class that it declares unconditionally is missing.
pub fn dependencies(modules: &Bundle, class: &str) -> Result<Bundle, Missing> {
    check_declared(modules, class)?;
    let mut found = BTreeSet::new();
    let mut queue: Vec<String> = manifest_of(modules, class).into_iter().collect();
    while let Some(path) = queue.pop() {
        if modules.get(&path).is_none() || !found.insert(path.clone()) {
            continue;
        }
        let module = path.split('/').next().unwrap_or_default();
        let inside = |folder: &str| modules.below(folder).map(|(path, _)| path.to_owned());
        if SHARED_MODULES.contains(&module) {
            queue.extend(inside(&format!("{module}/data")));
        } else if !found.contains(module) {
            found.insert(module.into());
            queue.extend(inside(module));
        }
        if path.ends_with(".pp") {
            queue.extend(tokens(modules, &path).iter().flat_map(Token::possible_files));
        }
    }
    let file = |path: String| Some((modules.get(&path)?.clone(), path));
    Ok(found.into_iter().filter_map(file).map(|(file, path)| (path, file)).collect())
}

fn check_declared(modules: &Bundle, class: &str) -> Result<(), Missing> {
    let mut seen = BTreeSet::new();
    let mut queue = vec![(class.to_owned(), None)];
    while let Some((class, declared_in)) = queue.pop() {
        let Some(path) = manifest_of(modules, &class) else {
            return Err(Missing { class, declared_in });
        };
        if seen.insert(class.clone()) {
            let declared = always_declared(&tokens(modules, &path), &class);
            queue.extend(declared.into_iter().map(|class| (class, Some(path.clone()))));
        }
    }
    Ok(())
}

/// The classes that the body of `class` declares outside any block.
fn always_declared(tokens: &[Token], class: &str) -> Vec<String> {
    let mut declared = Vec::new();
    let (mut depth, mut inside) = (0, false);
    for at in 0..tokens.len() {
        let name = match &tokens[at..] {
            [Token::Punctuation('{'), ..] => {
                depth += 1;
                continue;
            }
            [Token::Punctuation('}'), ..] => {
                depth -= 1;
                continue;
            }
            [Token::Word(word), name, ..]
                if depth == 0 && (word == "class" || word == "define") =>
            {
                inside = name.is_word(class);
                continue;
            }
            [word, Token::Punctuation('{'), Token::Text(name), ..] if word.is_word("class") => name,
            [Token::Word(word), Token::Word(name) | Token::Text(name), ..]
                if ["include", "contain", "require"].contains(&word.as_str()) =>
            {
                name
            }
            _ => continue,
        };
        let name = name.trim_start_matches("::");
        if inside && depth == 1 && is_class_name(name) {
            declared.push(name.to_owned());
        }
    }
    declared
}

fn autoload_path(name: &str) -> String {
    let (module, rest) = name.split_once("::").unwrap_or((name, "init"));
    format!("{module}/manifests/{}.pp", rest.replace("::", "/"))
}

enum Token {
    Word(String),
    Text(String),
    Punctuation(char),
}

impl Token {
    fn is_word(&self, expected: &str) -> bool {
        matches!(self, Token::Word(word) if word.trim_start_matches("::") == expected)
    }

    /// The files that this token could refer to as a class, function, type, template or file.
    fn possible_files(&self) -> Vec<String> {
        let (Token::Word(text) | Token::Text(text)) = self else { return Vec::new() };
        let text = text.strip_prefix("puppet:///modules/").unwrap_or(text);
        if let Some((module, file)) = text.split_once('/') {
            return vec![format!("{module}/templates/{file}"), format!("{module}/files/{file}")];
        }
        let name = text.trim_start_matches("::").to_ascii_lowercase();
        let manifest = autoload_path(&name);
        let beside = |folder| manifest.replacen("/manifests/", folder, 1);
        vec![beside("/functions/"), beside("/types/"), manifest]
    }
}

/// Tokenizes a manifest just well enough to tell names from comments, strings and heredocs.
fn tokens(modules: &Bundle, path: &str) -> Vec<Token> {
    let Some(file) = modules.get(path) else { return Vec::new() };
    let text = String::from_utf8_lossy(&file.bytes);
    let after = |text: &str, end: &str| text.find(end).map_or(text.len(), |at| at + end.len());
    let mut tokens = Vec::new();
    let mut rest = text.trim_start();
    while let Some(first) = rest.chars().next() {
        let length = if first == '#' {
            after(rest, "\n")
        } else if rest.starts_with("/*") {
            after(rest, "*/")
        } else if rest.starts_with("@(") {
            let header = after(rest, ")");
            let tag = rest[2..header].split([':', '/', ')']).next().unwrap_or_default();
            let tag = tag.trim().trim_matches('"');
            let lines = rest.split_inclusive('\n').enumerate();
            let ends = |line: &str| line.trim().trim_start_matches(['|', '-', ' ']) == tag;
            lines.take_while(|&(nth, line)| nth == 0 || !ends(line)).map(|(_, it)| it.len()).sum()
        } else if first == '\'' || first == '"' {
            let mut escaped = false;
            let close = rest[1..].find(|c| {
                let closes = c == first && !escaped;
                escaped = c == '\\' && !escaped;
                closes
            });
            tokens.extend(close.map(|close| Token::Text(rest[1..=close].into())));
            close.map_or(rest.len(), |close| close + 2)
        } else if first.is_ascii_alphabetic() || first == '$' || rest.starts_with("::") {
            let is_inside = |c: char| c.is_ascii_alphanumeric() || "_:$".contains(c);
            let length = rest.find(|c| !is_inside(c)).unwrap_or(rest.len());
            tokens.push(Token::Word(rest[..length].trim_end_matches(':').into()));
            length
        } else {
            tokens.push(Token::Punctuation(first));
            first.len_utf8()
        };
        rest = rest[length..].trim_start();
    }
    tokens
}
