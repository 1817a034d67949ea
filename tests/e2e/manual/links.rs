//! Its links lead somewhere.

use std::path::Path;

use super::{Page, assert_each, assert_none};
use crate::support::CHECKOUT;

#[test]
fn every_link_resolves() {
    assert_none(Page::all().iter().flat_map(broken_links));
}

#[test]
fn the_index_has_every_page() {
    let index = Page::read("docs/README.md");
    let names = Page::all().into_iter().map(|it| it.path.file_name().unwrap().to_owned());
    let absent = names.map(|it| it.into_string().unwrap()).filter(|it| it != "README.md");
    assert_none(
        absent.filter(|name| !links(&index).any(|link| link.trim_start_matches("../") == name)),
    );
}

#[test]
fn a_broken_link_is_found() {
    let page = Page::planted(
        "## `It.yaml`, too\n[a](#ityaml-too) [b](arml.md#roles) [c](https://example.org/#x) ![d](dashboard.png)
[e](arml.md#rolls) [f](nowhere.md) [g](#here)",
    );
    assert_each(&broken_links(&page), &["#rolls", "nowhere.md", "#here"]);
}

fn links(page: &Page) -> impl Iterator<Item = &str> {
    let targets = page.prose.split("](").skip(1).filter_map(|it| Some(it.split_once(')')?.0));
    targets.filter(|it| !it.contains("://"))
}

fn broken_links(page: &Page) -> Vec<String> {
    let resolves = |link: &str| {
        let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
        if file.is_empty() {
            return has_anchor(page, anchor);
        }
        let path = page.path.with_file_name(file);
        Path::new(CHECKOUT).join(&path).exists()
            && (anchor.is_empty() || has_anchor(&Page::read(path), anchor))
    };
    let broken = links(page).filter(|link| !resolves(link));
    broken.map(|link| format!("{}: {link}", page.path.display())).collect()
}

/// By GitHub's rule for a heading's anchor.
fn has_anchor(page: &Page, anchor: &str) -> bool {
    let headings = page.prose.lines().filter(|it| it.starts_with('#'));
    headings.map(|it| it.trim_start_matches('#').trim().to_lowercase()).any(|heading| {
        let kept = heading.chars().filter(|it| it.is_alphanumeric() || " -_".contains(*it));
        kept.collect::<String>().replace(' ', "-") == anchor
    })
}
