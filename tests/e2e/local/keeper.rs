//! Tests that a service comes back after a crash or a reboot, unless ancor has taken it down.

use std::fs;

use crate::support::services::{Guestbook, crash, demote, deploy_master, pid, status};
use crate::support::{Home, assert_has, eventually, is_alive, succeeded};

/// Kills every process that works in a folder of the home, as a reboot would.
fn reboot(home: &Home) {
    let is_its = |it: &fs::DirEntry| {
        fs::read_link(it.path().join("cwd")).is_ok_and(|it| it.starts_with(home.path("home")))
    };
    let find = || {
        let all = fs::read_dir("/proc").unwrap().flatten().filter(is_its);
        Vec::from_iter(all.map(|it| it.file_name().into_string().unwrap()))
    };
    // Stopping them first keeps a keeper from restarting its service meanwhile.
    eventually(|| {
        let pids = find();
        home.program("sh")
            .args(["-c", "kill -STOP $@; kill -9 $@", "sh"])
            .args(&pids)
            .output()
            .unwrap();
        pids.is_empty()
    });
}

#[test]
fn a_service_has_its_settings_and_comes_back_after_a_crash_and_a_reboot() {
    let home = Home::new();
    let it = Guestbook::deploy(&home);
    assert_has(&it.notes, &["ignores `user`", "cannot enforce the `cpu` limit", "once a second"]);
    it.the_service_has_its_user_variables_and_limits(
        succeeded(home.exec(&it.app, "id -un")).trim(),
    );
    it.a_killed_service_comes_back();
    it.a_service_over_its_memory_limit_is_restarted();
    it.a_command_gets_a_terminal();

    reboot(&home);
    let said = home.command("role list").output().unwrap().stderr;
    assert_has(&String::from_utf8_lossy(&said), &["started 3 local instances"]);
    it.was_configured_again_and_is_healthy();
}

#[test]
fn a_daemon_comes_back_once_its_configure_passes() {
    let home = Home::new();
    home.up("roles: { a: { implementations: { it: { ready: kill -0 $(cat daemon),
           configure: 'rm $HOME/fail || { sleep 900 & echo $! >daemon; exit; }; false' } } } }");
    let instance = home.instances("a").remove(0);
    let daemon = || succeeded(home.exec(&instance, "cat daemon"));
    let old = daemon();
    reboot(&home);
    home.write("fail", "");
    eventually(|| daemon() != old && is_alive(&daemon()));
    assert_has(
        &home.ok(&format!("instance logs {}", instance.name())),
        &["`configure` has failed"],
    );
}

#[test]
fn a_demoted_master_stays_down_after_a_reboot() {
    let home = Home::new();
    let master = deploy_master(&home, "true");
    reboot(&home);
    eventually(|| !pid(&home, &master).is_empty());
    demote(&home, &master);
    home.command("status").output().unwrap();
    reboot(&home);
    assert_eq!(status(&home, &master)["verdict"], "exited");
    // The instance itself refuses too, whatever the model says.
    assert_eq!(succeeded(home.exec(&master, "touch ../drained; sh ${ANCOR_DATA%/*}/agent revive 0 0 serving; ls .. | grep -c serving || true")), "0\n");
}

#[test]
fn a_drained_service_is_not_restarted() {
    let home = Home::new();
    home.up("roles: { a: { implementations: { it: { run: exec sleep 900, drain: 'false' } } } }");
    let instance = home.instances("a").remove(0);
    crash(&home, &instance);
    home.fails("down --yes");
    let keeper = succeeded(home.exec(&instance, "cut -d' ' -f1 ../keeper; kill -9 $ANCOR_PID"));
    eventually(|| !is_alive(&keeper));
    assert_eq!(status(&home, &instance)["verdict"], "exited");
}

#[test]
fn a_service_is_kept_again_if_its_drain_was_given_up() {
    let home = Home::new();
    home.up("roles: { a: { implementations: { it: { run: exec sleep 900 } } } }");
    let instance = home.instances("a").remove(0);
    // The instance has been drained, and the model has it in service.
    succeeded(home.exec(
        &instance,
        "ANCOR_REASON=change sh ${ANCOR_DATA%/*}/agent drain 1 60 && test ! -e ../serving",
    ));
    home.ok("status");
    crash(&home, &instance);
}

#[test]
fn a_service_waits_for_its_volume() {
    let home = Home::new();
    home.up("roles: { a: { volumes: { data: { path: /data, size: 1MiB } },
           implementations: { it: { run: mkdir -p $ANCOR_VOLUME_DATA; exec sleep 900 } } } }");
    let instance = home.instances("a").remove(0);
    succeeded(home.exec(&instance, "mv $ANCOR_VOLUME_DATA $HOME/away; kill -9 $ANCOR_PID"));
    eventually(|| {
        home.ok(&format!("instance logs {}", instance.name())).contains("no volume is mounted")
    });
    succeeded(
        home.exec(&instance, "test -z \"$ANCOR_PID\" && mv -T $HOME/away $ANCOR_VOLUME_DATA"),
    );
    eventually(|| !pid(&home, &instance).is_empty());
}

#[test]
fn a_crash_loop_is_a_failed_instance_until_it_is_repaired() {
    let home = Home::new();
    home.up("roles: { a: { implementations: { it: { run: 'test ! -e $HOME/broken || exit 7; exec sleep 900' } } } }");
    let instance = home.instances("a").remove(0);
    home.write("broken", "");
    succeeded(home.exec(&instance, "kill -9 $ANCOR_PID"));
    eventually(|| status(&home, &instance)["verdict"] == "exited");
    let row = status(&home, &instance);
    assert_has(row["detail"].as_str().unwrap(), &["crash loop", "exited with status 7"]);
    assert!(row["restarts"].as_u64() >= Some(5), "{row}");

    fs::remove_file(home.path("broken")).unwrap();
    home.ok(&format!("instance restart {}", instance.name()));
    assert_eq!(status(&home, &instance)["health"], "healthy");
}

#[test]
fn a_canary_that_restarts_during_its_watch_halts_the_rollout() {
    let home = Home::new();
    // The second check of a new instance kills the service, and passes once the keeper has
    // restarted it. So no check ever finds the service down.
    let spec = r#"
roles:
  a:
    min: 2
    version: 1
    rollout: { watch: 1s }
    implementations:
      it:
        run: echo $$ >>pids; exec sleep 900
        ready: |
          test -s pids || exit
          test -e $HOME/flaky && ! mkdir first && mkdir second || exit 0
          kill -9 $ANCOR_PID
          until [ $(wc -l <pids) = 2 ]; do sleep 0.05; done"#;
    home.up(spec);
    let old = home.instances("a");
    old.iter().for_each(|it| drop(succeeded(home.exec(it, "mkdir first second"))));
    home.write("flaky", "");
    home.write("spec.yaml", &spec.replace("version: 1", "version: 2"));
    let error = home.fails("up spec.yaml --yes --retries 0");
    assert_has(&error, &["`run` command has exited", "into its watch", "was ended by SIGKILL"]);
    assert!(old.iter().all(|it| !pid(&home, it).is_empty()));
}
