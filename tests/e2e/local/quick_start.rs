use std::fs;
use std::time::Duration;

use serde_json::{Value, json};

use crate::support::load::{Post, during, get};
use crate::support::scenarios::Tiers;
use crate::support::{ANCOR, CHECKOUT, Home, Instance, assert_has, is_alive, succeeded};

const FAST: Post = Post { path: "/", pause: Duration::ZERO, expected: "under load" };
const SLOW: Post = Post { path: "/?wait=0.4", ..FAST };
pub const CLIENTS: &[Post] = &[FAST, FAST, FAST, FAST, SLOW, SLOW, SLOW, SLOW, SLOW, SLOW];

pub fn deployed() -> Home {
    let home = Home::new();
    home.ok("init .");
    home.ok("up quickstart.yaml --yes");
    home
}

fn tiers(home: &Home) -> Tiers<'_> {
    Tiers { home, balancer: "balancer", app: "app", clients: CLIENTS }
}

#[test]
fn the_readmes_command_prints_a_url_that_answers() {
    let readme = fs::read_to_string(format!("{CHECKOUT}/README.md")).unwrap();
    let line = readme.lines().find_map(|line| line.strip_prefix("cargo run -- ")).unwrap();
    let home = Home::new();
    let printed = succeeded(home.command(line).current_dir(CHECKOUT).output().unwrap());
    assert_has(&printed, &["as this user", "enforces no firewall"]);
    let address = printed.split("http://").nth(1).unwrap().split('/').next().unwrap();
    assert_has(&get(address, "/").unwrap(), &["Guestbook", "0 notes, served by app-"]);
}

#[test]
fn the_system_grows_and_shrinks_under_load_and_is_removed_without_a_trace() {
    let home = deployed();
    tiers(&home).growing_and_shrinking_under_load_fails_no_request();
    tiers(&home).a_second_commit_does_nothing("quickstart.yaml");

    let instances = home.list("instance").into_iter().map(Instance);
    let pids: Vec<_> = instances.map(|it| succeeded(home.exec(&it, "echo $ANCOR_PID"))).collect();
    assert!(pids.iter().all(|pid| is_alive(pid)));
    let is_claimed = || {
        let links =
            fs::read_dir("/tmp").unwrap().flatten().filter_map(|it| fs::read_link(it.path()).ok());
        links.into_iter().any(|target| target.starts_with(home.path("home")))
    };
    assert!(is_claimed());
    home.ok("environment remove production --yes");
    assert!(!pids.iter().any(|pid| is_alive(pid)) && !is_claimed());
    assert!(home.has_only_its_store());
    assert_eq!(home.json("environment list"), json!([]));
}

#[test]
fn the_same_load_fails_when_the_order_is_broken() {
    tiers(&deployed()).shrinking_in_a_broken_order_fails_requests();
}

#[test]
fn a_removal_whose_importer_fails_to_reconfigure_leaves_the_member_running() {
    let (spoil, mend) = ("mv balancer.py away.py", "mv away.py balancer.py");
    tiers(&deployed()).a_removal_whose_importer_fails_leaves_the_member_running(spoil, mend);
}

#[test]
fn new_data_restarts_the_apps_and_new_files_replace_them_under_load() {
    let home = deployed();
    let (endpoint, before) = (home.endpoint(), home.instances("app"));
    let edit = |path, from, to| {
        home.write(path, &home.read(path).replace(from, to));
        assert_eq!(
            during(&endpoint, CLIENTS, || drop(home.ok("up quickstart.yaml --yes"))),
            [""; 0]
        );
    };
    edit("quickstart.yaml", "title: Guestbook", "title: <Visitors>");
    assert_has(&get(&endpoint, "/").unwrap(), &["&lt;Visitors&gt;"]);
    assert_eq!(home.instances("app"), before);

    edit("quickstart/app/app.py", "served by", "brought by");
    assert_has(&get(&endpoint, "/").unwrap(), &["brought by"]);
    assert!(home.instances("app").iter().all(|it| !before.contains(it)));

    home.write("quickstart/store/new", "");
    assert_has(&home.fails("up quickstart.yaml --yes"), &["`stateful`", "--allow-data-loss"]);
}

/// A script that runs a command on a pseudo-terminal, answers its prompt, and prints its output.
const ON_A_TERMINAL: &str = "
import os, pty, sys
pid, terminal = pty.fork()
if pid == 0:
    os.execve(sys.argv[2], sys.argv[2:], {**os.environ, 'TERM': 'xterm'})
os.write(terminal, sys.argv[1].encode() + b'\\n')
try:
    while chunk := os.read(terminal, 4096):
        sys.stdout.buffer.write(chunk)
except OSError:
    pass
sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))";

#[test]
fn the_commands_of_the_papers_section_4_1_work_in_its_order() {
    let home = Home::new();
    home.ok("init .");
    let column =
        |what, key: &str| home.list(what).iter().map(|it| it[key].clone()).collect::<Vec<Value>>();

    home.ok("environment plan quickstart.yaml");
    assert_has(&home.ok("role list"), &["balancer", "Application", "store"]);
    assert_eq!(column("goal", "slug"), ["guestbook"]);
    let planned = (column("instance", "name"), column("instance", "ip_address"));
    assert_has(&home.ok("instance list"), &[planned.0[0].as_str().unwrap()]);
    assert_eq!(column("instance", "stage"), ["undefined"; 5]);
    let balancer = home.instances("balancer").remove(0);
    assert_eq!(home.json(&format!("hiera {} dep_roles.0", balancer.name())), "app");
    assert!(home.has_only_its_store(), "planning creates nothing");

    home.ok("environment commit");
    assert_eq!((column("instance", "name"), column("instance", "ip_address")), planned);
    assert_eq!(column("instance", "stage"), ["deploy"; 5]);
    assert!(column("task", "state").iter().all(|state| state == "completed"));
    assert_has(&home.ok("task list"), &["configure", balancer.name()]);

    home.ok("instance add app");
    assert_eq!(home.instances("app").len(), 4);
    assert_has(&home.ok("environment list"), &["production", "deployed"]);
    assert_eq!(column("environment", "locked"), [false]);

    assert_has(&home.fails("environment remove production"), &["Add --yes"]);
    let remove = |answer| {
        let arguments = ["-c", ON_A_TERMINAL, answer, ANCOR, "environment", "remove", "production"];
        home.program("python3").args(arguments).output().unwrap()
    };
    assert_eq!(remove("n").status.code(), Some(1));
    assert_eq!(home.instances("app").len(), 4);
    let screen = succeeded(remove("y"));
    assert_has(&screen, &["[y/N]", " steps, ", "\x1b[", "Removed the environment production."]);
    assert!(!screen.contains("started "), "a terminal gets live progress, not plain lines");
}
