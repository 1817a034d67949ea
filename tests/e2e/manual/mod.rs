//! Checks the manual against the binary. The manual is every page under `docs/`, the README, the
//! changelog and `CONTRIBUTING.md`. `docs/development/testing.md` describes the conventions.
//!
//! Each check returns its complaints, so that a second test can plant a mistake and show that the
//! check finds it.

mod commands;
mod links;
mod policy;
pub mod running;
mod yaml;

pub use policy::iam_policy;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use crate::support::{CHECKOUT, assert_has};

struct Page {
    /// The path, relative to the root of the checkout.
    path: PathBuf,
    /// The text outside the code blocks.
    prose: String,
    blocks: Vec<Block>,
}

struct Block {
    /// The line number of the opening fence.
    line: usize,
    language: String,
    text: String,
    /// Whether `<!-- not run: REASON -->` comes before the block.
    is_exempt: bool,
    /// Whether only blank lines separate this block from the previous block.
    is_adjacent: bool,
}

impl Block {
    /// Whether the tests run this block when it is in a guide.
    fn is_runnable(&self) -> bool {
        self.language == "sh" && !self.is_exempt
    }
}

impl Page {
    fn all() -> Vec<Self> {
        let mut pages = Self::under("docs");
        pages.extend(["README.md", "CHANGELOG.md", "CONTRIBUTING.md"].map(Self::read));
        pages
    }

    /// The pages in a folder of the checkout and in its subfolders, sorted by path.
    fn under(folder: impl AsRef<Path>) -> Vec<Self> {
        let checkout = Path::new(CHECKOUT);
        let entries = fs::read_dir(checkout.join(&folder)).unwrap();
        let paths: BTreeSet<_> =
            entries.map(|it| folder.as_ref().join(it.unwrap().file_name())).collect();
        let mut pages = Vec::new();
        for path in paths {
            if checkout.join(&path).is_dir() {
                pages.extend(Self::under(path));
            } else if path.extension().is_some_and(|it| it == "md") {
                pages.push(Self::read(path));
            }
        }
        pages
    }

    fn read(path: impl AsRef<Path>) -> Self {
        let path = path.as_ref();
        let text = fs::read_to_string(Path::new(CHECKOUT).join(path))
            .unwrap_or_else(|error| panic!("cannot read {}: {error}", path.display()));
        Self::parse(path, &text)
    }

    fn planted(text: &str) -> Self {
        Self::parse("docs/guides/planted.md", text)
    }

    fn parse(path: impl AsRef<Path>, text: &str) -> Self {
        let (mut prose, mut blocks, mut before) = (String::new(), Vec::new(), "");
        let mut lines = text.lines().zip(1..);
        while let Some((text, line)) = lines.next() {
            if let Some(language) = text.trim_start().strip_prefix("```") {
                let inside = lines.by_ref().take_while(|(text, _)| text.trim() != "```");
                blocks.push(Block {
                    line,
                    language: language.into(),
                    text: inside.flat_map(|(text, _)| [text, "\n"]).collect(),
                    is_exempt: before.starts_with("<!-- not run: "),
                    is_adjacent: before.trim_start().starts_with("```"),
                });
            } else {
                prose.extend([text, "\n"]);
            }
            if !text.is_empty() {
                before = text;
            }
        }
        Self { path: path.as_ref().into(), prose, blocks }
    }

    fn place(&self, block: &Block) -> String {
        format!("{}:{}", self.path.display(), block.line)
    }

    /// The pieces of the prose that are between backticks.
    fn spans(&self) -> impl Iterator<Item = &str> {
        self.prose.split('`').skip(1).step_by(2)
    }
}

#[track_caller]
fn assert_none(complaints: impl IntoIterator<Item = String>) {
    let complaints: Vec<_> = complaints.into_iter().collect();
    assert!(complaints.is_empty(), "\n{}", complaints.join("\n\n"));
}

#[track_caller]
fn assert_each(complaints: &[String], parts: &[&str]) {
    assert_eq!(complaints.len(), parts.len(), "{complaints:#?}");
    for (complaint, part) in complaints.iter().zip(parts) {
        assert_has(complaint, &[part]);
    }
}
