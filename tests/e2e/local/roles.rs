//! Tests the commands that act on every instance of a role, restarts, and who made a change. Each
//! runs directly and through a server.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use serde_json::json;

use super::quick_start::{CLIENTS, deployed};
use crate::support::load::during;
use crate::support::server::Server;
use crate::support::services::pid;
use crate::support::{Home, assert_has, failed, succeeded};

#[test]
fn a_restart_and_a_change_of_env_fail_no_request() {
    let home = deployed();
    let apps = home.instances("app");
    let pids = || Vec::from_iter(apps.iter().map(|it| pid(&home, it)));
    let restarted_by = |line: &str| {
        let before = pids();
        assert_eq!(during(&home.endpoint(), CLIENTS, || drop(home.ok(line))), [""; 0]);
        Vec::from_iter(pids().iter().zip(before).map(|(new, old)| !new.is_empty() && *new != old))
    };
    assert_eq!(restarted_by("role restart app"), [true; 3]);
    assert_eq!(restarted_by(&format!("instance restart {}", apps[1].name())), [false, true, false]);
    let keys = "python3 app.py\n        reload: 'true'\n        env: { THEME: dark }";
    home.write("quickstart.yaml", &home.read("quickstart.yaml").replace("python3 app.py", keys));
    home.ok("up quickstart.yaml --yes");

    let apps = home.instances("app");
    let before = Vec::from_iter(apps.iter().map(|it| pid(&home, it)));
    home.write("quickstart.yaml", &home.read("quickstart.yaml").replace("dark", "light"));
    assert_eq!(
        during(&home.endpoint(), CLIENTS, || drop(home.ok("up quickstart.yaml --yes"))),
        [""; 0]
    );
    assert!(
        home.instances("app") == apps && apps.iter().all(|it| !before.contains(&pid(&home, it)))
    );
    assert_has(&home.fails("role restart store"), &["`store`", "--allow-downtime"]);
}

const SPEC: &str = "
roles:
  web:
    min: 2
    rollout: { watch: 0s }
    implementations:
      it:
        env_file: web.env
        run: echo $GREETING $ANCOR_INDEX; echo $$ >>pids; exec sleep 900
        ready: grep -qx $ANCOR_PID pids
        drain: test $ANCOR_INDEX = 1 -o ! -e $HOME/stuck";

#[test]
fn a_halted_restart_resumes_with_the_instances_that_it_has_not_reached() {
    let home = Home::new();
    home.write("web.env", "");
    home.up(&SPEC.replace("min: 2", "min: 3"));
    home.write("stuck", "");
    home.fails("role restart web --retries 0");
    std::fs::remove_file(home.path("stuck")).unwrap();
    home.ok("commit");
    let starts = home.ok("role exec web -- grep -c . pids");
    assert!(
        starts.lines().count() == 3 && starts.lines().all(|it| it.ends_with(": 2")),
        "{starts}"
    );
    assert_has(&home.fails("role restart wbe"), &["did you mean `web`"]);
}

#[test]
fn the_commands_work_directly() {
    let mut home = Home::new();
    home.set("USER", "operator-1");
    use_every_command(&home, "operator-1", |line| home.command(line));
}

#[test]
fn the_commands_work_through_a_server() {
    let home = Home::new();
    let token = home.ok("token create deploy-job --scope operate");
    let server = Server::start(&home, "--no-supervisor");
    let api = server.api.with(Some(token.trim()));
    use_every_command(&home, "deploy-job", |line| api.command(&home, line));
}

fn use_every_command(home: &Home, actor: &str, command: impl Fn(&str) -> Command) {
    let ok = |line: &str| succeeded(command(line).output().unwrap());
    home.write("spec.yaml", SPEC);
    home.write("web.env", "GREETING=hello");
    ok("up spec.yaml --yes");
    let [first, second] = [0, 1].map(|it| home.instances("web")[it].name().to_owned());

    // Each command waits for the other, so they must run at once.
    let line = "touch $HOME/$ANCOR_INDEX; until [ -e $HOME/1 -a -e $HOME/2 ]; do sleep 0.05; done
        echo out; printf unfinished; echo err >&2; exit $((ANCOR_INDEX * 2))";
    let output = command("role exec web -- sh -c").arg(line).output().unwrap();
    assert_eq!(output.status.code(), Some(4));
    let [stdout, stderr] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    for name in [&first, &second] {
        assert_has(&stdout, &[&format!("{name}: out\n"), &format!("{name}: unfinished\n")]);
        assert_has(&stderr, &[&format!("{name}: err\n"), &format!("{name}: exit status")]);
    }
    assert_has(&failed(command("role exec wbe -- true").output().unwrap()), &["`web`"]);

    let mut follower = command("role logs web -f").stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(follower.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.any(|it| it.starts_with(&format!("{second}: ")) && it.ends_with("Z hello 2")));
    ok("instance add web");
    assert!(lines.any(|it| it.ends_with("Z hello 3")));
    follower.kill().and_then(|()| follower.wait()).unwrap();
    assert_eq!(ok("role logs web -n 1").lines().filter(|it| it.contains("Z hello ")).count(), 3);

    ok(&format!("instance restart {first}"));
    ok("role restart web");
    ok(&format!("instance remove {first}"));
    assert_eq!(ok(&format!("instance logs {first}")).matches("hello 1").count(), 3);
    let history = home.json("environment history");
    let entries = history.as_array().unwrap().iter().map(|it| json!([it["purpose"], it["actor"]]));
    let expected = ["spec", "scale", "restart", "restart", "scale"].map(|it| json!([it, actor]));
    assert_eq!(Vec::from_iter(entries), expected);
    assert_has(&ok("environment history"), &["ACTOR", actor]);

    let exec = command(&format!("instance exec -it {second} -- bash --norc"));
    let mut in_terminal = home.program("python3");
    in_terminal.args(["-c", TERMINAL]).arg(exec.get_program()).args(exec.get_args());
    in_terminal.envs(exec.get_envs().filter_map(|(name, value)| Some((name, value?))));
    succeeded(in_terminal.output().unwrap());
}

/// Runs its arguments in a terminal, as a user would: it types, resizes the window, and presses Ctrl-C.
const TERMINAL: &str = r#"
import os, pty, select, sys, termios, fcntl, struct
pid, terminal = pty.fork()
if pid == 0:
    os.execv(sys.argv[1], sys.argv[1:])
def expect(keys, text, repeats=False):
    seen = b""
    os.write(terminal, keys)
    while text not in seen:
        if select.select([terminal], [], [], 0.5)[0]:
            seen += os.read(terminal, 4096)
        elif repeats:
            os.write(terminal, keys)
expect(b"", b"bash-")
fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 31, 97, 0, 0))
expect(b"stty size\r", b"31 97", repeats=True)
expect(b"sh -c 'echo wait$((1 + 1)); exec sleep 900'\r", b"wait2")
expect(b"\x03", b"bash-")
expect(b"exit 5\r", b"exit")
assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 5
assert termios.tcgetattr(terminal)[3] & termios.ECHO, "the terminal was left in raw mode"
"#;
