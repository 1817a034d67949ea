//! Tests how the `local` provider handles processes, addresses and privileges.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;

use ancor_conductor::config::Config;

use crate::support::{
    ANCOR, Home, assert_has, block_on, conformance, eventually, is_alive, succeeded,
};

#[test]
fn it_conforms() {
    block_on(conformance::provider(Config::default().site("local").unwrap()));
}

#[test]
fn destroying_an_instance_ends_every_process_that_it_started_and_no_other() {
    let home = Home::new();
    // Each daemon detaches from its session and parent, changes its directory, clears its
    // environment and ignores SIGTERM.
    home.write(
        "files/daemon",
        r#"file=$HOME/$1-$ANCOR_INDEX; cd /
        env -i setsid -f /bin/sh -c 'trap "" TERM; echo $$ >"$0"; exec /bin/sleep 600' "$file""#,
    );
    home.up("roles: { a: { implementations: { it:
               { files: files, configure: sh daemon hook, run: sh daemon service; exec sleep 600, ready: 'true' } } } }");
    home.ok("instance add a");
    let pids = |index| ["hook", "service"].map(|from| home.read(&format!("{from}-{index}")));
    eventually(|| [pids(1), pids(2)].concat().iter().all(|pid| pid.ends_with('\n')));

    // Start an unrelated process that has the instance's working directory and variable. It must
    // survive.
    let leaver = home.instances("a").remove(0);
    let mut bystander = home.program("sleep");
    bystander.arg("600").current_dir(succeeded(home.exec(&leaver, "pwd")).trim());
    let mut bystander = bystander.env("ANCOR_INSTANCE", leaver.name()).spawn().unwrap();

    home.ok(&format!("instance remove {}", leaver.name()));
    let is_spared = bystander.try_wait().unwrap().is_none();
    bystander.kill().and_then(|()| bystander.wait()).unwrap();
    assert!(is_spared);
    assert_eq!(pids(1).map(|pid| is_alive(&pid)), [false; 2]);
    assert_eq!(pids(2).map(|pid| is_alive(&pid)), [true; 2]);
}

#[test]
fn two_homes_never_share_a_range() {
    let homes = [Home::new(), Home::new()];
    // The range fits one network, and lies in addresses that ancor uses only when configured to.
    let config = format!(
        "sites: {{ local: {{ provider: local, cidr: 127.0.{}.0/24 }} }}",
        2 + std::process::id() % 14
    );
    for home in &homes {
        home.write("home/ancor.yaml", &config);
        home.write("spec.yaml", "roles: { a: { implementations: { it: { configure: 'true' } } } }");
        home.ok("environment plan spec.yaml");
    }
    homes[0].ok("environment commit");
    assert_has(&homes[1].fails("environment commit"), &["has just taken"]);
    assert_has(&homes[1].fails("environment commit"), &["no free range"]);
    homes[0].ok("down --yes");
    homes[1].ok("environment commit");
}

#[test]
fn the_local_site_needs_no_root() {
    const NOBODY: u32 = 65534;
    let home = Home::new();
    let is_root = fs::metadata(home.path("")).unwrap().uid() == 0;
    let ancor = home.path("ancor");
    // Copy the binary with `cp`. If this process wrote the copy, another test's fork could hold it
    // open for writing, and it could not be executed.
    succeeded(home.program("cp").arg(ANCOR).arg(&ancor).output().unwrap());
    let run = |line: &str| {
        let mut command = home.program(ancor.to_str().unwrap());
        if is_root {
            chown(home.path(""), Some(NOBODY), Some(NOBODY)).unwrap();
            command.uid(NOBODY).gid(NOBODY).env("PATH", "/usr/bin:/bin");
        }
        succeeded(command.args(line.split(' ')).output().unwrap())
    };
    home.write(
        "spec.yaml",
        "roles: { a: { implementations: { it:
           { configure: mkdir -p x/y && chmod 500 x, run: echo $$ >$HOME/pid; exec sleep 600,
             ready: test -s $HOME/pid } } } }",
    );
    run("up spec.yaml --yes");
    assert!(is_alive(&home.read("pid")));
    run("down --yes");
    assert!(!is_alive(&home.read("pid")) && home.has_only_its_store());
}
