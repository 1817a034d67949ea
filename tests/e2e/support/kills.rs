//! Kills `ancor` with SIGKILL at sampled points of a deployment, a scaling, an upgrade and a
//! removal.

use std::io::{BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use serde_json::json;
use socket2::SockRef;

use super::{Home, Instance, succeeded};

const SPEC: &str = "
x-it: &it { configure: sleep 0.05, run: echo $$ >>pids; exec sleep 600, reload: 'true', ready: grep -qx $ANCOR_PID pids }
roles:
  front:
    is_public: true
    exports: { x: { type: single_port, protocol: udp } }
    imports: { back: x }
    implementations: { it: *it }
  back:
    min: 2
    version: 1
    exports: { x: { type: single_port, protocol: udp } }
    implementations: { it: *it }";

/// Kills each command once it has printed `stride` lines of progress, and likewise each commit that
/// resumes the change. `census` returns the names of the instances that exist at the site.
pub fn every_change_ends_in_its_target(
    home: &Home,
    stride: usize,
    census: impl Fn() -> Vec<String>,
) {
    home.write("1.yaml", SPEC);
    home.write("2.yaml", &SPEC.replace("version: 1", "version: 2"));
    let changes = [
        ("up 1.yaml --yes", 2, "1"),
        ("role scale back 3", 3, "1"),
        ("up 2.yaml --yes", 3, "2"),
        ("down --yes", 0, ""),
    ];
    for (line, count, version) in changes {
        let (mut line, mut kills) = (line, 0);
        // An interrupted step is repeated, so allow each commit one more line to ensure progress.
        while is_killed(home, line, stride + kills) {
            (line, kills) = ("environment commit", kills + 1);
            if home.list("environment").is_empty() {
                break;
            }
        }
        assert!(kills > 0, "{line} was never killed");
        println!("killed {kills} times");

        let instances: Vec<_> = home.list("instance").into_iter().map(Instance).collect();
        let (mut found, mut names) =
            (census(), Vec::from_iter(instances.iter().map(Instance::name)));
        found.sort();
        names.sort();
        assert_eq!(found, names);
        let backs: Vec<_> = instances.iter().filter(|it| it.0["role"] == "back").collect();
        assert_eq!(
            backs.iter().map(|it| &it.0["version"]).collect::<Vec<_>>(),
            vec![version; count]
        );
        for instance in &instances {
            let alive = "for pid in $(cat pids); do grep -qs ') [^Z] ' /proc/$pid/stat && echo alive; done; cat $ANCOR_DATA";
            let seen = succeeded(home.exec(instance, alive));
            assert_eq!(
                (seen.matches("alive").count(), &instance.0["stage"]),
                (1, &json!("deploy"))
            );
            assert!(
                instance.0["role"] == "back" || backs.iter().all(|it| seen.contains(it.name()))
            );
        }
    }
}

/// Kills a command once it has printed `after` lines of progress. Returns false if the command
/// succeeded before that.
pub fn is_killed(home: &Home, line: &str, after: usize) -> bool {
    is_killed_when(home, line, |printed| printed.len() == after)
}

/// Kills a command once the lines of progress that it has printed satisfy `is_due`.
///
/// The progress goes through a socket that buffers only a few writes. With a pipe, the command
/// could run to its end while this thread waits to be scheduled.
pub fn is_killed_when(home: &Home, line: &str, is_due: impl Fn(&[String]) -> bool) -> bool {
    let (reader, writer) = UnixStream::pair().unwrap();
    SockRef::from(&writer).set_send_buffer_size(0).unwrap();
    let mut child =
        home.command(line).stdout(Stdio::null()).stderr(OwnedFd::from(writer)).spawn().unwrap();

    let (mut preamble, mut progress) = (Vec::new(), Vec::new());
    let mut lines = BufReader::with_capacity(1, reader).lines().map(Result::unwrap);
    for printed in lines.by_ref() {
        if progress.is_empty() && !printed.starts_with("started") {
            preamble.push(printed);
            continue;
        }
        progress.push(printed);
        if is_due(&progress) {
            child.kill().unwrap();
            break;
        }
    }
    let code = child.wait().unwrap().code();
    assert!(code.is_none_or(|code| code == 0), "{line}: {preamble:#?} {progress:#?}");
    code.is_none()
}
