//! Checks that the manual mentions every command and option, and only those that exist.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use super::{Page, assert_each, assert_none};
use crate::support::{ANCOR, Home, help};

/// The long options of each command, keyed by the command's words. Global options have the empty
/// key.
static COMMANDS: LazyLock<BTreeMap<Vec<String>, BTreeSet<String>>> = LazyLock::new(|| {
    let options_of = |help: &str| {
        let lines = help.lines().filter(|it| it.trim_start().starts_with('-'));
        lines.filter_map(|it| options(it).next()).map(Into::into).collect()
    };
    help::of_every_command("-h")
        .into_iter()
        .map(|(words, help)| (words, options_of(&help)))
        .collect()
});

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|it: char| !it.is_alphanumeric() && !"-_".contains(it)).filter(|it| !it.is_empty())
}

fn options(text: &str) -> impl Iterator<Item = &str> {
    words(text).filter(|it| it.starts_with("--") && !it.ends_with('-'))
}

#[test]
fn every_command_in_a_block_is_accepted() {
    assert_none(Page::all().iter().flat_map(refused_commands));
}

#[test]
fn every_option_in_the_text_exists() {
    assert_none(Page::all().iter().flat_map(unknown_options));
}

#[test]
fn every_command_and_option_is_named() {
    assert_none(unnamed(&Page::all()));
}

#[test]
fn a_wrong_or_missing_command_is_found() {
    let page = Page::planted(
        "`environment plan SPEC [--out FILE]`, `ancor down --yess`, `tests/run --all`
```sh
ancor template request a --label 'b c' 2>log | grep --x   # ancor --nothing
A=1 ancor up spec.yaml \\
  --sight east
a=$(ancor instance lst) && ancor role scale app
hyperfine 'ancor down --now'
cargo run --release -- stats
```
```ini
ExecStart=/usr/bin/ancor serve --tls-cert a
```",
    );
    assert_each(
        &refused_commands(&page),
        &["--sight", "lst", "<N>", "--now", "stats", "--tls-key"],
    );
    assert_each(&unknown_options(&page), &["--yess"]);
    let unnamed = unnamed(&[page]);
    let has = |name: &str| unnamed.iter().any(|it| it.contains(&format!("`{name}`")));
    assert!(has("volume purge") && has("--listen") && !has("environment plan") && !has("--out"));
}

fn refused_commands(page: &Page) -> Vec<String> {
    let mut complaints = Vec::new();
    for block in page.blocks.iter().filter(|it| ["sh", "ini"].contains(&it.language.as_str())) {
        for arguments in invocations(&block.text) {
            // The command is parsed, and stops before it can reach a store, a site or a server. A
            // command that needs none of them does run, and may write only to the scratch folder.
            let home = Home::new();
            home.write("home/ancor.yaml", "not: configuration");
            let confined = arguments.iter().map(|it| format!("={it}").replace("=/", "=./"));
            let mut command = home.program(ANCOR);
            command.args(confined.map(|it| it[1..].replace("../", "")));
            let output = command.env("ANCOR_TOKEN_FILE", "absent").output().unwrap();
            if !matches!(output.status.code(), Some(0 | 1)) {
                let said = String::from_utf8_lossy(&output.stderr);
                complaints.push(format!("{}: {arguments:?}\n{said}", page.place(block)));
            }
        }
    }
    complaints
}

/// Returns the arguments of each `ancor` command in a script, including commands that are quoted as
/// an argument of another program.
fn invocations(script: &str) -> Vec<Vec<String>> {
    let mut found = Vec::new();
    for command in simple_commands(script) {
        let quoted = command.iter().filter(|it| it.starts_with("ancor "));
        found.extend(quoted.flat_map(|it| invocations(it)));

        let is_ancor = |it: &str| it == "ancor" || it.ends_with("/ancor");
        let is_prefix = |it: &str| {
            let is_setting = it.contains('=') && !it.starts_with("ExecStart=");
            is_setting || ["exec", "sudo", "time", "do", "then"].contains(&it)
        };
        let mut words = command.into_iter().skip_while(|it| is_prefix(it));
        match words.next().as_deref() {
            Some(program) if is_ancor(program) => found.push(words.collect()),
            Some("cargo") if words.next().as_deref() == Some("run") => {
                found.push(words.skip_while(|it| it != "--").skip(1).collect())
            }
            _ => {}
        }
    }
    found
}

/// Splits a script into commands and words, with as much shell syntax as the manual needs.
/// Redirections and `"$@"` are dropped, and nothing is expanded.
fn simple_commands(script: &str) -> Vec<Vec<String>> {
    let script = script.replace("\\\n", " ").replace("\"$@\"", "") + "\n";
    let (mut commands, mut command, mut word) = (Vec::new(), Vec::new(), String::new());
    let (mut characters, mut is_redirected) = (script.chars().peekable(), false);
    while let Some(character) = characters.next() {
        match character {
            '\'' | '"' => word.extend(characters.by_ref().take_while(|it| *it != character)),
            '#' if word.is_empty() => while characters.next_if(|it| *it != '\n').is_some() {},
            '<' | '>' => (word, is_redirected) = (String::new(), true),
            ' ' | '\n' | ';' | '|' | '&' | '(' | ')' => {
                if !word.is_empty() && !std::mem::take(&mut is_redirected) {
                    command.push(word.clone());
                }
                word.clear();
                if character != ' ' {
                    commands.push(std::mem::take(&mut command));
                    is_redirected = false;
                }
            }
            _ => word.push(character),
        }
    }
    commands
}

/// Finds unknown options in code spans that begin with a command, such as the rows of the
/// reference.
fn unknown_options(page: &Page) -> Vec<String> {
    let mut complaints = Vec::new();
    for span in page.spans() {
        let named: Vec<_> = span.split_whitespace().skip_while(|it| *it == "ancor").collect();
        let begins = |words: &[String]| named.get(..words.len()).is_some_and(|it| it == words);
        let found = COMMANDS.iter().rfind(|(words, _)| !words.is_empty() && begins(words));
        let Some((_, known)) = found else { continue };
        for option in options(span).filter(|it| !known.contains(*it)) {
            complaints.push(format!("{}: `{span}` has no {option}", page.path.display()));
        }
    }
    complaints
}

fn unnamed(pages: &[Page]) -> Vec<String> {
    let blocks = pages.iter().flat_map(|it| &it.blocks).filter(|it| it.language == "sh");
    let code = pages.iter().flat_map(Page::spans).chain(blocks.map(|it| it.text.as_str()));
    let code: Vec<_> = code.flat_map(|it| words(it).chain([";"])).collect();
    let code = format!(" {} ", code.join(" "));
    let mut names: BTreeSet<_> = COMMANDS.values().flatten().cloned().collect();
    names.extend(COMMANDS.keys().filter(|it| !it.is_empty()).map(|it| it.join(" ")));
    let names = names.iter().filter(|name| !code.contains(&format!(" {name} ")));
    names.map(|name| format!("no page names `{name}`")).collect()
}
