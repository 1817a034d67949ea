//! Tests that PostgreSQL and etcd change their passwords and their authority under load, and whom
//! they refuse.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Output;
use std::thread;
use std::time::Duration;

use super::home_on_shared_image;
use super::services::{assert_no_write_lost, sql};
use crate::support::load::{Connection, Post, during};
use crate::support::{Home, Instance, assert_has, eventually, succeeded};

/// Deploys an example after replacing some of its text. Each replacement must apply.
fn example_with(name: &str, replacements: &[(&str, &str)]) -> Home {
    let home = home_on_shared_image("");
    home.ok(&format!("init {name} ."));
    let mut spec = home.read(&format!("{name}.yaml"));
    for (old, new) in replacements {
        assert_has(&spec, &[old]);
        spec = spec.replace(old, new);
    }
    home.write("spec.yaml", &spec);
    home.ok("up spec.yaml --yes --retries 0");
    home
}

/// A role that has a valid certificate and imports nothing.
const OUTSIDER: [(&str, &str); 2] = [
    ("    roles: [", "    roles: [outsider, "),
    (
        "\nroles:\n",
        "\nroles:
  outsider:
    exports: { own: { type: single_port, protocol: tcp, tls: true } }
    implementations: { it: { run: exec sleep infinity, ready: 'true', reload: 'true' } }
    rollout: { watch: 0s }\n",
    ),
];

/// Copies an instance's certificate and its key to `/tmp/NAME.pem` on one that the firewall admits.
fn copy_identity(home: &Home, from: &Instance, to: &Instance, name: &str) {
    let pem = succeeded(home.exec(from, "cat $ANCOR_TLS_CERT $ANCOR_TLS_KEY"));
    succeeded(home.exec(to, &format!("umask 077; echo '{pem}' >/tmp/{name}.pem")));
}

/// Returns what a client that has failed says. These clients have several exit codes for that.
#[track_caller]
fn refusal(output: Output) -> String {
    assert!(!output.status.success(), "{output:?}");
    String::from_utf8_lossy(&output.stderr).into()
}

fn password(home: &Home, exporter: &Instance, channel: &str) -> String {
    let line = format!("hiera {} exports.{channel}.secrets.password --reveal", exporter.name());
    home.json(&line).as_str().unwrap().into()
}

fn databases(home: &Home) -> Vec<Instance> {
    [home.instances("db"), home.instances("db_replica")].concat()
}

fn psql(home: &Home, from: &Instance, to: &Instance, password: &str, options: &str) -> Output {
    let url = format!("postgresql://app@{}/app?{options}", to.address("sql"));
    home.exec(from, &format!("PGPASSWORD={password} psql -Xw \"{url}\" -c SELECT"))
}

/// Runs a command while the app, which connects for each request, stores notes, and while each of
/// `clients` keeps logging in. Asserts that nothing fails and that no database restarts.
fn assert_unnoticed(home: &Home, clients: &[Instance], command: &str) {
    let starts = || -> Vec<_> {
        databases(home)
            .iter()
            .map(|it| sql(home, it, "SELECT pg_postmaster_start_time()"))
            .collect()
    };
    let before = starts();
    let script = format!("python3 - <<'END'\n{}END", include_str!("logins.py"));
    let post = Post { path: "/", pause: Duration::ZERO, expected: "id" };
    thread::scope(|scope| {
        let probes: Vec<_> =
            clients.iter().map(|it| scope.spawn(|| succeeded(home.exec(it, &script)))).collect();
        let failures = catch_unwind(AssertUnwindSafe(|| {
            for (client, probe) in clients.iter().zip(&probes) {
                let has_begun = || home.exec(client, "test -e /tmp/begun").status.success();
                eventually(|| probe.is_finished() || has_begun());
            }
            during(&home.endpoint(), &[post, post], || drop(home.ok(command)))
        }));
        clients.iter().for_each(|it| drop(succeeded(home.exec(it, "touch /tmp/over"))));
        assert_eq!(failures.unwrap(), [""; 0]);
        for probe in probes {
            let said = probe.join().unwrap();
            assert!(!said.contains("failed"), "{said}");
            print!("{said}");
        }
    });
    assert_eq!(starts(), before);
}

/// Ends the replicas' connections, so that they must log in again to get one more note.
fn assert_replicates(home: &Home) {
    let servers = databases(home);
    let end = "SELECT pg_terminate_backend(pid, 600000) FROM pg_stat_replication";
    assert_eq!(sql(home, &servers[0], end), "t\n".repeat(servers.len() - 1));
    let mut connection = Connection::open(&home.endpoint()).unwrap();
    connection.request("POST", "/", "note", Duration::ZERO).unwrap();
    let last = |on| sql(home, on, "SELECT max(id) FROM notes");
    let written = last(&servers[0]);
    eventually(|| servers[1..].iter().all(|it| last(it) == written));
}

/// Rotates the password of the deployed PostgreSQL example.
pub fn rotate_postgresql_password(home: &Home) {
    let servers = databases(home);
    let old = password(home, &servers[0], "sql");
    let log_in = |server, password| psql(home, server, server, password, "");
    servers.iter().for_each(|it| drop(succeeded(log_in(it, &old))));

    assert_unnoticed(home, &servers[1..], "secret rotate db.sql.password");
    let new = password(home, &servers[0], "sql");
    for server in &servers {
        succeeded(log_in(server, &new));
        assert_has(&refusal(log_in(server, &old)), &["password authentication failed"]);
    }
    assert_replicates(home);
}

fn etcd_with_tls(mode: &str) -> Home {
    let [client, peer] = [2379, 2380].map(|it| format!("number: {it}, tls: {mode}"));
    let unwatched = ("    imports:\n", "    rollout: { watch: 0s }\n    imports:\n");
    let tls = [("number: 2379", &*client), ("number: 2380", &*peer)];
    example_with("etcd", &[tls[0], tls[1], unwatched, OUTSIDER[0], OUTSIDER[1]])
}

/// Puts a key with the identity in `/tmp/NAME.pem`.
fn put_as(home: &Home, writer: &Instance, name: &str, options: &str) -> Output {
    let identity = format!("--cacert $ANCOR_TLS_CA --cert /tmp/{name}.pem --key /tmp/{name}.pem");
    let patience = "--dial-timeout 10m --command-timeout 10m";
    let endpoints = "--endpoints $(cat endpoints)";
    home.exec(writer, &format!("etcdctl {endpoints} {identity} {patience} {options} put key value"))
}

#[test]
#[ignore = "needs Docker"]
fn etcd_changes_its_authority_under_writes_and_refuses_the_old_one_and_other_roles() {
    let home = etcd_with_tls("mutual");
    let (members, writer) = (home.instances("etcd"), home.instances("writer").remove(0));
    // Returns how many of the members answer at a channel.
    let answering = |channel: &str, scheme: &str, name: &str, from: &Instance| {
        let addresses: Vec<_> = members.iter().map(|it| it.address(channel)).collect();
        let curl = format!(
            "curl -s --http1.1 --noproxy '*' --cacert $ANCOR_TLS_CA --cert /tmp/{name}.pem"
        );
        let line =
            format!("for it in {}; do {curl} {scheme}://$it/version; done; :", addresses.join(" "));
        succeeded(home.exec(from, &line)).matches("etcdserver").count()
    };
    copy_identity(&home, &writer, &writer, "old");
    assert_eq!(answering("client", "https", "old", &writer), 3);
    succeeded(put_as(&home, &writer, "old", ""));
    let before = assert_no_write_lost(&home, &writer).len();

    home.ok("secret rotate --ca");
    assert!(assert_no_write_lost(&home, &writer).len() > before + 1);

    copy_identity(&home, &writer, &writer, "new");
    assert_eq!(answering("client", "https", "new", &writer), 3);
    assert_eq!(answering("client", "https", "old", &writer), 0);
    assert_eq!(answering("client", "http", "new", &writer), 0);

    // Another role is refused even if it has found the password.
    copy_identity(&home, &home.instances("outsider")[0], &writer, "outsider");
    assert_has(&refusal(put_as(&home, &writer, "outsider", "")), &["permission denied"]);
    let as_root = put_as(&home, &writer, "outsider", "--user root:$(cat password)");
    assert_has(&refusal(as_root), &["authentication failed"]);

    // Only a member can talk to its peers.
    for (name, holder, count) in [("member", &members[0], 3), ("writer", &writer, 0)] {
        copy_identity(&home, holder, &members[0], name);
        assert_eq!(answering("peer", "https", name, &members[0]), count);
    }
}

mod extended {
    use super::super::{assert_no_complaint, assert_strict};
    use super::*;

    #[test]
    #[ignore = "needs Docker"]
    fn etcd_with_tls_changes_its_password_and_fails_no_write() {
        let home = etcd_with_tls("true");
        let (member, writer) =
            (home.instances("etcd").remove(0), home.instances("writer").remove(0));
        // The writer's own timeout would make a slow machine fail writes.
        let writes = "cp -r . /tmp/old; touch /tmp/begun; until [ -e /tmp/over ]; do
            ./ask --dial-timeout 10m --command-timeout 10m put key value || exit; sleep 0.2; done";
        let as_root = |password: &str| {
            let login = format!("--cacert $ANCOR_TLS_CA --user root:{password}");
            home.exec(&writer, &format!("etcdctl --endpoints $(cat endpoints) {login} get key"))
        };
        let old = password(&home, &member, "client");
        succeeded(as_root(&old));
        succeeded(home.exec(&writer, "./ask user add operator:secret"));
        thread::scope(|scope| {
            let writing = scope.spawn(|| succeeded(home.exec(&writer, writes)));
            eventually(|| home.exec(&writer, "test -e /tmp/begun").status.success());
            let rotated = home.command("secret rotate etcd.client.password").output().unwrap();
            succeeded(home.exec(&writer, "touch /tmp/over"));
            succeeded(rotated);
            println!("{} writes, none failed", writing.join().unwrap().lines().count());
        });
        assert_no_write_lost(&home, &writer);
        succeeded(as_root(&password(&home, &member, "client")));
        assert_has(&refusal(as_root(&old)), &["authentication failed"]);
        let as_before = home.exec(&writer, "cd /tmp/old && ./ask get key");
        assert_has(&refusal(as_before), &["authentication failed"]);
        assert_has(&succeeded(home.exec(&writer, "./ask user list")), &["operator"]);
    }

    #[test]
    #[ignore = "needs Docker"]
    fn etcd_with_mutual_tls_scales_and_admits_a_role_only_while_it_imports() {
        let home = etcd_with_tls("mutual");
        let writer = home.instances("writer").remove(0);
        assert_strict(&home);
        for count in [4, 3] {
            home.ok(&format!("role scale etcd {count}"));
            let members = succeeded(home.exec(&writer, "./ask member list"));
            assert_eq!(members.lines().filter(|it| it.ends_with("false")).count(), count);
            assert_eq!(members.lines().count(), count);
        }

        let spec = home.read("spec.yaml");
        home.up(&spec.replace("  outsider:\n", "  outsider:\n    imports: { etcd: client }\n"));
        copy_identity(&home, &home.instances("outsider")[0], &writer, "outsider");
        succeeded(put_as(&home, &writer, "outsider", ""));
        home.up(&spec);
        assert_has(&refusal(put_as(&home, &writer, "outsider", "")), &["permission denied"]);
        assert_no_write_lost(&home, &writer);

        // Members whose certificates had a new name would be refused by the others.
        let renamed = spec.replace("\n  etcd:\n", "\n  kv:\n    renamed_from: etcd\n");
        let renamed = renamed.replace("      etcd: ", "      kv: ").replace("(etcd)", "(kv)");
        home.write("renamed.yaml", &renamed.replace("etcd, writer]", "kv, writer]"));
        for template in ["endpoints", "password", "tls"].map(|it| format!("etcd/writer/{it}.hbs")) {
            home.write(&template, &home.read(&template).replace("imports.etcd", "imports.kv"));
        }
        let output = home.command("up renamed.yaml --yes --retries 0").output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert_has(&text, &["must keep the name etcd"]);
        home.ok("environment rollback");
        succeeded(home.exec(&home.instances("writer")[0], "./ask put key value"));
    }

    fn postgresql_with_tls(mode: &str) -> Home {
        let channel = format!("number: 5432, tls: {mode}");
        let imports = "db: sql\n    implementations:\n      default:\n";
        let both = format!("db_replica: sql\n      {imports}");
        let edits = [("number: 5432", &*channel), (imports, &both), OUTSIDER[0], OUTSIDER[1]];
        let home = example_with("postgresql", &edits);
        assert_no_complaint(&home);
        assert_strict(&home);
        home
    }

    #[test]
    #[ignore = "needs Docker"]
    fn postgresql_with_tls_refuses_plaintext_and_changes_its_password() {
        let home = postgresql_with_tls("true");
        rotate_postgresql_password(&home);
        for server in databases(&home) {
            let password = password(&home, &server, "sql");
            let said = refusal(psql(&home, &server, &server, &password, "sslmode=disable"));
            assert_has(&said, &["no encryption"]);
        }
    }

    #[test]
    #[ignore = "needs Docker"]
    fn postgresql_with_mutual_tls_changes_its_authority_under_load_and_fails_over() {
        let home = postgresql_with_tls("mutual");
        let app = home.instances("webapp").remove(0);
        let password = password(&home, &home.instances("db")[0], "sql");
        let log_in = |server: &Instance, name: &str| {
            let verified = "sslmode=verify-full&sslrootcert=$ANCOR_TLS_CA";
            let options = format!("{verified}&sslcert=/tmp/{name}.pem&sslkey=/tmp/{name}.pem");
            psql(&home, &app, server, &password, &options)
        };
        copy_identity(&home, &app, &app, "old");
        databases(&home).iter().for_each(|it| drop(succeeded(log_in(it, "old"))));

        assert_unnoticed(&home, std::slice::from_ref(&app), "secret rotate --ca");
        copy_identity(&home, &app, &app, "new");
        copy_identity(&home, &home.instances("outsider")[0], &app, "outsider");
        let assert_only_the_app_is_admitted = || {
            for server in &databases(&home) {
                succeeded(log_in(server, "new"));
                assert_has(&refusal(log_in(server, "old")), &["SSL"]);
                let as_outsider = refusal(log_in(server, "outsider"));
                assert_has(&as_outsider, &["certificate authentication failed"]);
                assert_has(
                    &refusal(log_in(server, "none")),
                    &["requires a valid client certificate"],
                );
                let in_the_clear = refusal(psql(&home, &app, server, &password, "sslmode=disable"));
                assert_has(&in_the_clear, &["no encryption"]);
            }
            assert_replicates(&home);
        };
        assert_only_the_app_is_admitted();

        home.ok("instance replace_all db --allow-downtime --retries 0");
        assert_only_the_app_is_admitted();
    }
}
