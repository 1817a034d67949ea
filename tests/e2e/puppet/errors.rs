//! Tests that broken Puppet code is refused at its file and line, and that valid code is not.

use serde_json::Value;

use super::preview::checkouts;
use super::{edit, versions};
use crate::support::{Home, assert_has};

/// Returns the exit status of `check`, and its errors and warnings as "SEVERITY FILE:LINE MESSAGE".
fn check(home: &Home, spec: &str) -> (i32, String) {
    let output = home.command(&format!("--json check {spec}")).output().unwrap();
    let found: Value =
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    let found =
        found["diagnostics"].as_array().unwrap().iter().filter(|it| it["severity"] != "advice");
    let line = |it: &Value| {
        format!(
            "{} {}:{} {} {}\n",
            it["severity"], it["file"], it["line"], it["message"], it["help"]
        )
    };
    (output.status.code().unwrap(), found.map(line).collect::<String>().replace('"', ""))
}

#[test]
#[ignore = "needs Puppet"]
fn each_kind_of_mistake_is_reported_at_its_place_under_both_versions() {
    const DB: &str = "new/own/role/manifests/db.pp";
    for puppet in versions() {
        let home = checkouts(&puppet);
        home.write("new/own/role/templates/bad.epp", "fine\n<%= 1 + %>");
        for (code, place, message) in [
            (
                "file { '/a': mode => '1' owner => 'b' }",
                "manifests/db.pp:2",
                "Syntax error at 'owner'",
            ),
            (
                "include role::lb, role::bsae",
                "manifests/db.pp:2",
                "Could not find class ::role::bsae",
            ),
            ("include role::bd", "manifests/db.pp:2", "did you mean `role::db`?"),
            ("fiel { '/a': }", "manifests/db.pp:2", "Unknown resource type: 'fiel'"),
            ("file { '/a': colour => 1 }", "manifests/db.pp:2", "no parameter named 'colour'"),
            (
                "file { '/a': mode => 644 }",
                "manifests/db.pp:2",
                "mode specification must be a string",
            ),
            (
                "file { '/a': source => 'puppet:///modules/role/no' }",
                "manifests/db.pp:2",
                "no module has",
            ),
            (
                "file { '/a': } -> file { '/b': } -> File['/a']",
                "manifests/db.pp:2",
                "dependency cycle",
            ),
            ("notice(epp('role/bad.epp'))", "templates/bad.epp:2", "Syntax error"),
        ] {
            home.write(DB, &format!("class role::db {{\n  {code}\n}}"));
            let (status, said) = check(&home, "new/spec.yaml");
            assert_has(&said, &[&format!("error new/own/role/{place} "), message]);
            assert_eq!((status, said.lines().count()), (1, 1), "{said}");
        }
        assert_has(&home.fails("diff old/spec.yaml new/spec.yaml"), &["bad.epp:2"]);
        std::fs::remove_file(home.path(DB)).unwrap();
        assert_has(
            &home.fails("diff old/spec.yaml new/spec.yaml"),
            &["Could not find class role::db"],
        );
    }
}

#[test]
#[ignore = "needs Puppet"]
fn an_error_that_may_come_from_what_is_unknown_here_is_only_a_warning() {
    let home = checkouts("puppet");
    assert_eq!(check(&home, "new/spec.yaml"), (0, String::new()));
    edit(&home, "new/own/role/manifests/db.pp", "hour => 3", "hour => $facts['backup']['hour']");
    let (status, said) = check(&home, "new/spec.yaml");
    assert_has(&said, &["warning new/own/role/manifests/db.pp:1", "the fact `backup`"]);
    assert_eq!(status, 0);

    // Without an environment, a site's `module_path` may have the module.
    home.write("spec.yaml", "goals: { g: { roles: [a] } }\nroles: { a: }");
    home.write(
        "modules/role/manifests/a/default.pp",
        "class role::a::default { include elsewhere }",
    );
    let (status, said) = check(&home, "spec.yaml");
    assert_has(
        &said,
        &["warning modules/role/manifests/a/default.pp:1", "`elsewhere` is not here"],
    );
    assert_eq!(status, 0);
}

#[test]
#[ignore = "needs Puppet"]
fn a_mistake_in_hiera_data_is_located_but_not_quoted() {
    let home = checkouts("puppet");
    home.write("new/hiera.yaml", "version: 5");
    home.write("new/data/common.yaml", "a: 1\npassword: 'hunter-2' and more\n");
    let error = home.fails("diff old/spec.yaml new/spec.yaml");
    assert_has(&error, &["new/data/common.yaml:"]);
    assert!(!error.contains("hunter"), "{error}");
}

#[test]
fn an_environment_that_instances_could_not_apply_is_refused_with_the_fix() {
    let home = checkouts("off");
    for (file, text, parts) in [
        (
            "Puppetfile",
            "mod 'acme-server'\nmod \"acme/ntp\", '1.0'",
            ["Puppetfile:2", "not installed: ntp", "r10k puppetfile install"],
        ),
        ("hiera.yaml", ":backends: [yaml]", ["hiera.yaml:1", "`version: 5`", "Hiera 5"]),
        (
            "hiera.yaml",
            "version: 5\ndefaults: { datadir: /srv/data }",
            ["hiera.yaml:2", "/srv/data/common.yaml is outside", "`datadir`"],
        ),
    ] {
        home.write(&format!("new/{file}"), text);
        let (status, said) = check(&home, "new/spec.yaml");
        assert_has(&said, &parts);
        assert_eq!(status, 1);
        std::fs::remove_file(home.path(&format!("new/{file}"))).unwrap();
    }

    home.write(
        "spec.yaml",
        "puppet: { code: new }\nroles: { db: { implementations: { it: 'role::db' } } }",
    );
    home.write("new/Puppetfile", "mod 'ntp'");
    assert_has(&check(&home, "spec.yaml").1, &["error new/Puppetfile:1"]);
    edit(&home, "spec.yaml", "code: new", "code: new/own");
    assert_has(&check(&home, "spec.yaml").1, &["error spec.yaml:1", "has no environment.conf"]);
}
