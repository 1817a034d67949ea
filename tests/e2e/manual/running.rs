//! Checks that the `sh` blocks of every guide run, and print the output that the guide shows.

use std::fs::File;
use std::net::Ipv4Addr;
use std::path::Path;

use super::{Block, Page, assert_each, assert_none};
use crate::support::server::Server;
use crate::support::{ANCOR, Home};

const GUIDES: &str = "docs/guides";
/// The suite `backups` runs this guide, because it needs restic.
pub const WITH_RESTIC: &str = "recover-from-disaster.md";

/// Defines one test for each guide, so that the guides run in parallel, and lists them in `TESTED`.
macro_rules! guide_tests {
    ($($test:ident: $runner:ident($file:literal),)*) => {
        const TESTED: &[&str] = &[$($file,)* WITH_RESTIC];
        $(
            #[test]
            fn $test() {
                assert_none($runner(&Page::read(Path::new(GUIDES).join($file))));
            }
        )*
    };
}

guide_tests! {
    back_up_and_upgrade: run_without_server("back-up-and-upgrade.md"),
    change_a_system: run_without_server("change-a-system.md"),
    connect_puppet: run_without_server("connect-puppet.md"),
    debug_a_change: run_without_server("debug-a-change.md"),
    deploy_the_shop: run_without_server("deploy-the-shop.md"),
    deploy_to_a_cloud: run_without_server("deploy-to-a-cloud.md"),
    deploy_to_hosts: run_without_server("deploy-to-hosts.md"),
    import_compose: run_without_server("import-compose.md"),
    install: run_without_server("install.md"),
    keep_data: run_without_server("keep-data.md"),
    migrate_from_original: run_without_server("migrate-from-original.md"),
    offer_templates: run_with_server("offer-templates.md"),
    operate_a_service: run_without_server("operate-a-service.md"),
    recover_from_failure: run_without_server("recover-from-failure.md"),
    review_in_ci: run_with_server("review-in-ci.md"),
    run_the_server: run_with_server("run-the-server.md"),
    supervise: run_without_server("supervise.md"),
    tutorial: run_without_server("tutorial.md"),
    use_secrets: run_without_server("use-secrets.md"),
    write_a_role: run_without_server("write-a-role.md"),
    write_a_spec: run_without_server("write-a-spec.md"),
}

#[test]
fn every_guide_with_runnable_blocks_has_a_test() {
    assert_none(untested(&Page::under(GUIDES)));
}

#[test]
fn a_guide_without_a_test_is_found() {
    let pages = [
        Page::planted("```sh\ntrue\n```"),
        Page::planted("<!-- not run: it needs a cloud -->\n```sh\ntrue\n```"),
        Page::parse("docs/guides/tutorial.md", "```sh\ntrue\n```"),
    ];
    assert_each(&untested(&pages), &["planted.md"]);
}

#[test]
fn a_wrong_status_or_output_is_found() {
    let complaints = |lines: &str, shown: &str| {
        let text = format!("```sh\nx=7\n```\n```sh\n{lines}\n```\n\n```text\n{shown}\n```");
        run(&Page::planted(&text), &Home::new(), None)
    };
    let lines = "echo $x app-0123abcd 127.0.0.1:12345\nancor status -x   # exits with 2";
    assert_none(complaints(lines, "7  app-ffff0000  127.1.2.3:20000\nerror: ... '-x' ..."));
    assert_each(&complaints(lines, "8 ..."), &["no line like `8 ...`"]);
    assert_each(&complaints(lines, "7 app-0123abcd"), &["no line like"]);
    assert_each(&complaints(lines, "error: ...\n7 ..."), &["no line like `7 ...`"]);
    assert_each(&complaints("ancor check absent.yaml\ntrue", ""), &["planted.md:4 failed"]);
    assert_each(&complaints("ancor version   # exits with 3", ""), &["planted.md:4 failed"]);
}

fn untested(guides: &[Page]) -> Vec<String> {
    let has_test = |page: &Page| TESTED.iter().any(|it| page.path == Path::new(GUIDES).join(it));
    let runnable = guides.iter().filter(|page| page.blocks.iter().any(Block::is_runnable));
    runnable
        .filter(|page| !has_test(page))
        .map(|page| format!("{} has blocks to run. Add it to `guide_tests!`", page.path.display()))
        .collect()
}

pub fn assert_runs(guide: &str) {
    assert_none(run_without_server(&Page::read(Path::new(GUIDES).join(guide))));
}

fn run_without_server(page: &Page) -> Vec<String> {
    run(page, &Home::new(), None)
}

/// Starts a server first. The guide's commands reach it through `ANCOR_SERVER` and `ANCOR_TOKEN`.
fn run_with_server(page: &Page) -> Vec<String> {
    let home = Home::new();
    let server = Server::start(&home, "");
    run(page, &home, Some(&server))
}

/// Runs a page's `sh` blocks in one shell, and compares the output of each with the page's.
fn run(page: &Page, home: &Home, server: Option<&Server>) -> Vec<String> {
    const NEXT: &str = "-- the next block --";
    let blocks = page.blocks.iter().enumerate();
    let blocks: Vec<_> = blocks.filter(|(_, it)| it.is_runnable()).collect();
    assert!(!blocks.is_empty(), "{} has nothing to run", page.path.display());

    let mut script = String::new();
    for (_, block) in &blocks {
        script += &format!("echo '{NEXT}'\n");
        for line in block.text.lines() {
            script += &match line.split_once("# exits with ") {
                Some((line, status)) => format!("{line} && exit 1 || test $? = {status}\n"),
                None => format!("{line}\n"),
            };
        }
    }

    let path = format!(
        "{}:{}",
        Path::new(ANCOR).parent().unwrap().display(),
        std::env::var("PATH").unwrap()
    );
    // The output goes to a file, because an instance might inherit a pipe and keep it open.
    let log = File::create(home.path("page.log")).unwrap();
    let mut shell = home.program("sh");
    shell.args(["-ec", &script]).env("PATH", path).stdout(log.try_clone().unwrap()).stderr(log);
    // The guides must work without Docker, so keep `doctor` from finding this machine's engine.
    shell.env("DOCKER_HOST", format!("unix://{}", home.path("no-docker").display()));
    if let Some(Server { api, .. }) = server {
        shell.env("ANCOR_SERVER", &api.url).env("ANCOR_TOKEN", api.token.as_ref().unwrap());
    }
    let status = shell.status().unwrap();

    let log = home.read("page.log");
    let outputs: Vec<_> = log.split(NEXT).skip(1).collect();
    if !status.success() {
        let last = outputs.len().checked_sub(1).expect(&log);
        return vec![format!("{} failed:{}", page.place(blocks[last].1), outputs[last])];
    }
    assert_eq!(outputs.len(), blocks.len(), "{log}");
    let compare = |((index, _), output): (&(usize, _), &str)| {
        let shown = page.blocks.get(index + 1);
        let shown = shown.filter(|it| it.language == "text" && it.is_adjacent)?;
        let mut printed = output.lines().map(steady);
        let mut lines = shown.text.lines().filter(|it| !it.is_empty());
        let absent = lines.find(|line| !printed.any(|it| fits(&steady(line), &it)))?;
        Some(format!("{}: no line like `{absent}` at its place in:{output}", page.place(shown)))
    };
    blocks.iter().zip(outputs).filter_map(compare).collect()
}

/// Masks the parts of a line that vary between runs: padding, name suffixes, digests, addresses and
/// ports.
fn steady(line: &str) -> String {
    let line = line.split_whitespace().collect::<Vec<_>>().join(" ");
    let is_inside = |it: char| it.is_ascii_alphanumeric() || it == '.';
    let mut result = line.clone();
    for word in line.split(|it| !is_inside(it)).map(|it| it.trim_matches('.')) {
        let varies = word.parse::<Ipv4Addr>().is_ok()
            || (word.len() == 8 && word.chars().all(|it| it.is_ascii_hexdigit()))
            || word.parse::<u16>().is_ok_and(|port| port >= 10_000);
        if varies {
            result = result.replacen(word, "#", 1);
        }
    }
    result
}

/// Whether a line matches a pattern, in which `...` stands for any text.
fn fits(pattern: &str, line: &str) -> bool {
    let Some((head, tail)) = pattern.split_once("...") else { return pattern == line };
    let Some(rest) = line.strip_prefix(head) else { return false };
    (0..=rest.len()).filter_map(|at| rest.get(at..)).any(|rest| fits(tail, rest))
}
