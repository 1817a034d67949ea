//! Discovers the binary's commands by walking its help output.

use std::collections::BTreeMap;

use super::Home;

/// Returns the help that each command prints for `option`, which is `-h` or `--help`. The key is
/// the command's words, and is empty for `ancor` itself.
pub fn of_every_command(option: &str) -> BTreeMap<Vec<String>, String> {
    let (home, mut texts, mut left) = (Home::new(), BTreeMap::new(), vec![Vec::new()]);
    while let Some(words) = left.pop() {
        let help = home.ok(&format!("{} {option}", words.join(" ")));
        left.extend(subcommands(&help).map(|name| [words.clone(), vec![name.to_owned()]].concat()));
        texts.insert(words, help);
    }
    texts
}

pub fn subcommands(help: &str) -> impl Iterator<Item = &str> {
    let listed = help.lines().skip_while(|it| *it != "Commands:").skip(1);
    let listed = listed.take_while(|it| !it.is_empty()).filter(|it| !it.starts_with("   "));
    listed.filter_map(|it| it.split_whitespace().next()).filter(|it| *it != "help")
}
