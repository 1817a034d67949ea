//! Tests where backups come from, when they are taken, and who can read them.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::process::{Child, Stdio};

use serde_json::json;

use super::*;
use crate::support::server::Server;
use crate::support::{assert_has, eventually, failed, provided};

#[test]
#[ignore = "needs restic"]
fn a_backup_comes_from_a_replica_that_has_caught_up_and_is_encrypted_and_pruned() {
    let home = with_repository();
    home.up(SPEC);
    assert_has(&home.ok("status"), &["no backup of db"]);
    for role in ["db", "replica"] {
        set_rows(&home, role, "a-row-in-plain-text");
    }
    take_events(&home);
    create(&home, "db");
    assert_eq!(take_events(&home), "backup replica");
    let mut search = home.program("grep");
    assert_eq!(
        search.args(["-rE", "plain-text|production", "repository"]).status().unwrap().code(),
        Some(1)
    );
    for role in ["db", "replica", "web"] {
        let seen = succeeded(home.exec(&home.instances(role)[0], "env; cat $ANCOR_DATA ../log"));
        assert!(!seen.contains("RESTIC") && !seen.contains("repository"), "{seen}");
    }

    let second = create(&home, "db");
    in_volume(&home, "production", "replica", "rm rows");
    let third = create(&home, "db");
    assert_eq!(take_events(&home), "backup replica, backup db");
    assert_eq!(ids(&home), [second, third.clone()]);
    assert_has(&home.ok("status"), &["last good backup of db", &third]);
    assert_has(&home.fails("backup create replica"), &["`db`"]);
    assert_has(&home.fails("backup create web"), &["`web`", "volume"]);
}

#[test]
#[ignore = "needs restic"]
fn a_failed_migration_is_undone_with_the_backup_from_before_its_first_attempt() {
    let home = with_repository();
    home.up(&SPEC.replace("keep: 2", "keep: 1").replace(", failover: replica", ""));
    set_rows(&home, "db", "before\\n");
    home.write("fail", "");
    home.fails("up spec.yaml --yes --set v=2");
    home.fails("environment commit");
    remove(&home, "fail");
    assert_eq!(rows(&home, "db"), "before\nmigrated\nmigrated\n");
    let first = id(home.list("backup").iter().find(|it| it["role"] == "db").unwrap());
    let restore = format!("backup restore {first} --allow-downtime --yes");
    assert_has(&home.fails(&restore), &["ancor environment rollback"]);
    home.ok("environment rollback");
    home.ok(&restore);
    assert_eq!(rows(&home, "db"), "before\n");

    home.ok("down --yes");
    home.ok("up spec.yaml --yes");
    let kept = id(home.list("backup").iter().rfind(|it| it["role"] == "db").unwrap());
    assert!(kept != first && rows(&home, "db") == "before\nmigrated\n");
    home.ok(&restore.replace(&first, &kept));

    home.write("backup.sh", "echo the dump has failed; exit 1");
    assert_has(&home.fails("up spec.yaml --yes --set v=3"), &["the dump has failed"]);
    assert_eq!(rows(&home, "db"), "before\n");
}

#[test]
#[ignore = "needs restic"]
fn data_is_backed_up_before_it_is_lost_or_purged() {
    let home = with_repository();
    let hooks = "run: exec sleep 900, backup: cp rows $ANCOR_BACKUP_DIR, restore: cp $ANCOR_BACKUP_DIR/rows .";
    home.up(&format!(
        "roles: {{ db: {{ implementations: {{ it: {{ stateful: true, {hooks} }} }} }} }}"
    ));
    succeeded(home.exec(&home.instances("db")[0], "echo kept >rows"));
    home.ok("instance replace_all db --allow-data-loss --allow-downtime");
    let saved = home.list("backup").remove(0);
    assert_eq!(saved["reason"], "change");
    home.ok(&format!("backup restore {} --allow-downtime --yes --force", id(&saved)));
    assert_eq!(succeeded(home.exec(&home.instances("db")[0], "cat rows")), "kept\n");

    home.ok("down --yes");
    home.up(ALONE);
    set_rows(&home, "db", "purged");
    home.ok("down --yes");
    let volume = home.list("volume")[0]["name"].as_str().unwrap().to_owned();
    fs::rename(home.path("repository/keys"), home.path("keys")).unwrap();
    assert_has(&home.fails(&format!("volume purge {volume} --yes")), &["--no-backup"]);
    let _ = fs::remove_dir(home.path("repository/keys"));
    fs::rename(home.path("keys"), home.path("repository/keys")).unwrap();
    let said = home.ok(&format!("volume purge {volume} --yes"));
    let saved = home.list("backup").pop().unwrap();
    assert!(saved["reason"] == "purge" && said.contains(&id(&saved)), "{said}");
    home.up(ALONE);
    home.ok(&format!("backup restore {} --allow-downtime --yes", id(&saved)));
    assert_eq!(rows(&home, "db"), "purged");
}

#[test]
#[ignore = "needs restic"]
fn two_servers_run_a_schedule_once_and_report_its_age_and_its_failure() {
    let home = with_repository();
    let jobs = "\njobs: { tick: { role: db, run: 'echo tick >>$HOME/events; exit 3', cron: '* * * * *' } }";
    home.up(&(ALONE.replace("keep: 1", "cron: '* * * * *'") + jobs));
    set_rows(&home, "db", "one");
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    let webhook = format!("\nnotify: {{ webhook: '{url}', events: [failed] }}");
    home.write("home/ancor.yaml", &(home.read("home/ancor.yaml") + &webhook));
    let servers = [(); 2].map(|()| Server::start(&home, "--no-auth"));
    let metrics = || String::from_iter(servers.iter().map(|it| it.api.call("GET /metrics").text));
    eventually(|| {
        metrics().contains("ancor_backup_age_seconds{") && metrics().contains("name=\"tick\"} 1")
    });
    assert_eq!(home.list("backup")[0]["reason"], "schedule");
    listener.set_nonblocking(true).unwrap();
    eventually(|| {
        let Ok((connection, _)) = listener.accept() else { return false };
        let body = BufReader::new(connection).split(b'}').next();
        body.is_some_and(|it| String::from_utf8_lossy(&it.unwrap()).contains("the job tick"))
    });
    home.write("backup.sh", "echo '<i>no room'; exit 1");
    home.fails("backup create");
    eventually(|| {
        metrics().contains(r#"ancor_backup_failed{environment="production",role="db"} 1"#)
    });
    let page = servers[0].api.call("GET /environments/production").text;
    assert_has(&page, &[r#"id="backup-db""#, "&lt;i&gt;no room", r#"id="job-tick""#]);
    drop(servers);

    // A slow machine may have reached the next minute, but no minute has two runs.
    let runs = home.json("job list tick");
    let minutes =
        runs.as_array().unwrap().iter().map(|it| &it["started_at"].as_str().unwrap()[..16]);
    let minutes = std::collections::BTreeSet::from_iter(minutes);
    assert_eq!(minutes.len(), runs.as_array().unwrap().len());
    assert!(home.read("events").lines().count() <= minutes.len());
}

struct Bucket(Child);

impl Drop for Bucket {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

#[test]
#[ignore = "needs restic and moto"]
fn a_bucket_works_through_a_server_and_a_token_sees_only_its_environment() {
    let home = Home::new();
    let serve = "from moto.server import ThreadedMotoServer as S; import sys
s = S('127.0.0.1', 0, verbose=False); s.start(); print(s.get_host_and_port()[1], flush=True); sys.stdin.read()";
    let mut python = home.program(&provided::python_tool("moto", "python3"));
    python.args(["-c", serve]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut bucket = Bucket(python.spawn().unwrap());
    let port = BufReader::new(bucket.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let settings = json!({ "backups": {
        "repository": format!("s3:http://127.0.0.1:{port}/bucket"),
        "password_file": "password",
        "env": { "AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "pl4nted" },
    } });
    home.write("home/ancor.yaml", &settings.to_string());
    home.write("home/password", "pl4nted too\r\n");
    home.up(ALONE);
    home.ok("-e staging up spec.yaml --yes");
    set_rows(&home, "db", "one");

    let server = Server::start(&home, "--no-supervisor");
    let remote = |line: &str| succeeded(server.api.command(&home, line).output().unwrap());
    remote("backup create");
    let saved = ids(&home).remove(0);
    set_rows(&home, "db", "two");
    let restore = format!("backup restore {saved} --allow-downtime --yes");
    let staging = server.api.granted(&["read", "plan", "operate"], Some("staging"));
    assert!(!staging.get("/v1/backups").to_string().contains(&saved));
    for line in [
        format!("-e staging {restore}"),
        format!("backup verify {saved}"),
        format!("backup delete {saved} --yes"),
    ] {
        failed(staging.command(&home, &line).output().unwrap());
    }
    assert_eq!(in_volume(&home, "staging", "db", "ls"), "");
    let printed = remote(&restore)
        + &remote("backup list")
        + &remote(&format!("backup delete {saved} --yes"));
    assert!(rows(&home, "db") == "one" && !ids(&home).contains(&saved));
    assert!(
        !(printed + &server.log() + &home.ok("state export") + &home.ok("doctor"))
            .contains("pl4nted")
    );
}
