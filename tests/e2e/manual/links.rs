//! Checks that every link in the manual resolves, and that the index links to every page.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

use super::{Page, assert_each, assert_none};
use crate::support::CHECKOUT;

#[test]
fn every_link_resolves() {
    assert_none(Page::all().iter().flat_map(broken_links));
}

#[test]
fn the_index_has_every_page() {
    assert_none(unlisted(&Page::read("docs/README.md"), &Page::all()));
}

#[test]
fn a_broken_link_is_found() {
    let page = Page::planted(
        "## `It.yaml`, too\n[a](#ityaml-too) [b](../concepts.md#roles) [c](https://example.org/#x)
![d](../dashboard.png) [e](tutorial.md) [f](../../README.md)
[g](../concepts.md#rolls) [h](nowhere.md) [i](#here) [j](glossary.md)",
    );
    assert_each(&broken_links(&page), &["#rolls", "nowhere.md", "#here", "glossary.md"]);
}

#[test]
fn a_page_missing_from_the_index_is_found() {
    let index = Page::parse("docs/README.md", "[a](guides/a.md#top) [b](../CHANGELOG.md)");
    let paths = ["docs/README.md", "docs/guides/a.md", "docs/reference/a.md", "CHANGELOG.md"];
    let pages = paths.map(|path| Page::parse(path, ""));
    assert_each(&unlisted(&index, &pages), &["docs/reference/a.md"]);
}

fn links(page: &Page) -> impl Iterator<Item = &str> {
    let targets = page.prose.split("](").skip(1).filter_map(|it| Some(it.split_once(')')?.0));
    targets.filter(|it| !it.contains("://"))
}

/// The file that a link names, relative to the checkout. A link is relative to its own page.
fn target(page: &Page, file: &str) -> PathBuf {
    let mut path = PathBuf::new();
    for component in page.path.with_file_name(file).components() {
        match component {
            Component::ParentDir if path.file_name().is_some() => {
                path.pop();
            }
            other => path.push(other),
        }
    }
    path
}

fn unlisted(index: &Page, pages: &[Page]) -> Vec<String> {
    let files = links(index).map(|link| link.split_once('#').map_or(link, |(file, _)| file));
    let listed: BTreeSet<_> = files.map(|file| target(index, file)).collect();
    let absent = pages.iter().filter(|it| it.path != index.path && !listed.contains(&it.path));
    absent.map(|it| format!("the index has no link to {}", it.path.display())).collect()
}

fn broken_links(page: &Page) -> Vec<String> {
    let resolves = |link: &str| {
        let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
        if file.is_empty() {
            return has_anchor(page, anchor);
        }
        let path = target(page, file);
        Path::new(CHECKOUT).join(&path).exists()
            && (anchor.is_empty() || has_anchor(&Page::read(path), anchor))
    };
    let broken = links(page).filter(|link| !resolves(link));
    broken.map(|link| format!("{}: {link}", page.path.display())).collect()
}

/// Whether a heading has this anchor, by GitHub's rule for deriving anchors from headings.
fn has_anchor(page: &Page, anchor: &str) -> bool {
    let headings = page.prose.lines().filter(|it| it.starts_with('#'));
    headings.map(|it| it.trim_start_matches('#').trim().to_lowercase()).any(|heading| {
        let kept = heading.chars().filter(|it| it.is_alphanumeric() || " -_".contains(*it));
        kept.collect::<String>().replace(' ', "-") == anchor
    })
}
