//! Tests the library's classes and control scripts against the real services, in states that a
//! deployment reaches only by accident. The servers are plain containers that share one loopback
//! interface, so nothing is deployed.

use std::process::{Command, Output};

use serde_json::{Value, json};

use super::{docker, image};
use crate::support::provided::is_extended;
use crate::support::{CHECKOUT, assert_has, eventually, failed, succeeded};

const HIERA: &str =
    "{ version: 5, hierarchy: [{ name: it, path: /data.json, data_hash: json_data }] }";

const OWN_PASSWORD: &str = r#"it's "a" \ $x"#;

struct Server {
    container: String,
    /// The server's number, starting at 1, which determines its address and port.
    number: u16,
}

impl Server {
    fn first() -> Self {
        Self::start("none", 1)
    }

    fn another(&self, number: u16) -> Self {
        Self::start(&format!("container:{}", self.container), number)
    }

    fn start(network: &str, number: u16) -> Self {
        let mut run = Command::new("docker");
        run.args([
            "run",
            "-d",
            "--rm",
            "--cap-add=SYS_PTRACE",
            "--entrypoint=sh",
            "--network",
            network,
        ]);
        // The shell reaps exited daemons. Its `sleep` ends the container if a killed test leaves it
        // behind.
        run.args([&image(), "-c", "sleep 3600 & wait"]);
        let server = Self { container: succeeded(run.output().unwrap()).trim().into(), number };
        let mut copy = Command::new("docker");
        copy.arg("cp").arg(format!("{CHECKOUT}/role-implementations/puppet"));
        succeeded(copy.arg(format!("{}:/modules", server.container)).output().unwrap());
        server
    }

    fn address(&self) -> String {
        format!("127.0.0.{}", self.number)
    }

    fn channel(&self) -> Value {
        json!({ "port": 5000 + self.number, "secrets": { "password": format!("secret{}", self.number) } })
    }

    fn member(&self, channel: &str) -> Value {
        json!({ format!("server-{}", self.number): { "ip_address": self.address(), channel: self.channel() } })
    }

    /// Runs a shell line with the environment variables of a hook, and with `input` as `$0`.
    fn run_with(&self, line: &str, input: &str) -> Output {
        let (number, address) = (self.number, self.address());
        let variables = format!(
            "export LC_ALL=C.UTF-8 ANCOR_INSTANCE=server-{number} ANCOR_IP={address} ANCOR_DATA=/tmp/data ANCOR_REASON=bootstrap \
             ANCOR_PORT_QUERYING=500{number} ANCOR_PORT_SQL=500{number} ANCOR_PORT_CLIENT=500{number} ANCOR_PORT_PEER=600{number}"
        );
        let mut exec = Command::new("docker");
        exec.args(["exec", &self.container, "sh", "-c", &format!("{variables}; {line}"), input]);
        exec.output().unwrap()
    }

    fn run(&self, line: &str) -> Output {
        self.run_with(line, "sh")
    }

    #[track_caller]
    fn ok(&self, line: &str) -> String {
        succeeded(self.run(line))
    }

    fn apply(&self, class: &str, mut data: Value) -> Output {
        let instance = format!("server-{}", self.number);
        data["ancor"] =
            json!({ "instance": instance, "role": "own", "ip_address": self.address() });
        let line = format!(
            r#"printf %s "$0" >/data.json; echo '{HIERA}' >/hiera.yaml
            puppet apply --detailed-exitcodes --hiera_config /hiera.yaml --modulepath /modules -e 'include {class}' >&2
            case $? in 0 | 2) ;; *) exit 1 ;; esac"#
        );
        self.run_with(&line, &data.to_string())
    }

    /// Starts a control script's `run` as a new instance would, and waits until it is ready.
    fn serve(&self, control: &str) {
        self.ok(&format!(
            "rm -f /tmp/seeded /tmp/ended; ({control} run; touch /tmp/ended) >/tmp/log 2>&1 &"
        ));
        eventually(|| {
            assert_eq!(self.ok("[ ! -e /tmp/ended ] || cat /tmp/log"), "");
            self.run(&format!("{control} ready")).status.success()
        });
    }

    #[track_caller]
    fn mariadb(&self, statements: &str) -> String {
        succeeded(self.run_with(r#"mariadb -NB shop -e "$0""#, statements))
    }

    #[track_caller]
    fn postgresql(&self, statement: &str) -> String {
        succeeded(self.run_with(
            r#"cd /; setpriv --reuid postgres psql -XqAt -p $ANCOR_PORT_SQL app -c "$0""#,
            statement,
        ))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        docker(&format!("rm -f {}", self.container));
    }
}

fn follow(replica: &Server, master: &Server) -> Output {
    let imports = json!({ "db_master": master.member("querying") });
    let data = json!({ "exports": { "querying": replica.channel() }, "imports": imports, "profile::mariadb::password": OWN_PASSWORD });
    replica.apply("role::ecommerce::db_slave::default", data)
}

#[test]
#[ignore = "needs Docker"]
fn a_mariadb_replica_loses_nothing_when_it_is_seeded_or_promoted() {
    let master = Server::first();
    let open = json!({ "exports": { "querying": { "port": 5001 } } });
    let refusal = failed(master.apply("role::ecommerce::db_master::default", open));
    assert_has(&refusal, &["this role has no password", "profile::mariadb::password"]);
    // The server's own password overrides the channel's password, which its replica also receives.
    let data = json!({ "exports": { "querying": master.channel() }, "profile::mariadb::password": OWN_PASSWORD });
    succeeded(master.apply("role::ecommerce::db_master::default", data));
    master.mariadb("CREATE TABLE t (n INT PRIMARY KEY); CREATE PROCEDURE answer() SELECT 42");
    let replica = master.another(2);
    succeeded(follow(&replica, &master));
    a_seed_has_the_routines_and_keeps_each_copy_of_what_it_replaces(&master, &replica);
    a_promotion_needs_all_that_was_received(&master, &replica);
}

fn a_promotion_needs_all_that_was_received(master: &Server, replica: &Server) {
    // This row has the same key as the master's second write, so the replica cannot apply that
    // write.
    replica.mariadb("STOP SLAVE SQL_THREAD; SET sql_log_bin = 0; INSERT INTO t VALUES (2)");
    master.mariadb("INSERT INTO t VALUES (1); INSERT INTO t VALUES (2); INSERT INTO t VALUES (3)");
    let received = format!("Gtid_IO_Pos: {}", master.mariadb("SELECT @@gtid_binlog_pos"));
    eventually(|| replica.ok(r"mariadb -e 'SHOW SLAVE STATUS\G'").contains(&received));
    let position = master.ok("mariadb-control position");
    master.ok("mariadb-control terminate");

    // MariaDB deletes its relay log when it starts from a state with both threads stopped.
    for state in ["DO 0", "STOP SLAVE"] {
        replica.mariadb(state);
        assert_has(&failed(replica.run("mariadb-control promote >&2")), &["Duplicate entry"]);
        assert_eq!(replica.mariadb("SELECT @@read_only"), "1\n");
        assert_eq!(replica.ok("mariadb-control position"), position);
    }
    replica.mariadb("SET sql_log_bin = 0; DELETE FROM t WHERE n = 2");
    for _ in 0..2 {
        replica.ok("mariadb-control promote");
        assert_eq!(replica.mariadb("SELECT n FROM t; SELECT @@read_only"), "1\n2\n3\n0\n");
        assert_eq!(replica.ok("mariadb-control position"), position);
    }
}

fn a_seed_has_the_routines_and_keeps_each_copy_of_what_it_replaces(
    master: &Server,
    replica: &Server,
) {
    assert_eq!(replica.mariadb("CALL answer()"), "42\n");
    let copies = "cat /var/lib/mysql/before-seed-*";
    assert!(!replica.run(copies).status.success(), "an empty database needs no copy");

    // Seed the replica twice from the same position of the master. Both backups must be kept.
    for name in ["earlier", "later"] {
        replica.mariadb(&format!(
            "SET sql_log_bin = 0; CREATE PROCEDURE {name}_routine() DO 0;
            CREATE EVENT {name}_event ON SCHEDULE EVERY 1 DAY DO DO 0; STOP SLAVE; RESET SLAVE ALL"
        ));
        replica.ok("mariadb-control follow");
    }
    assert_has(&replica.ok(copies), &["earlier_routine", "earlier_event", "later_routine"]);

    // Recreate the state in which the role library of version 0.1.0 left a replica and a master.
    replica.mariadb("SET sql_log_bin = 0; DROP PROCEDURE answer");
    replica.ok("rm /var/lib/mysql/has-routines");
    master.mariadb("SET sql_log_bin = 0; REVOKE SELECT ON mysql.proc FROM replica");
    let refusal = failed(replica.run("mariadb-control follow >&2"));
    master.ok(refusal.lines().last().unwrap());
    replica.ok("mariadb-control follow");
    assert_eq!(replica.mariadb("CALL answer()"), "42\n");
}

#[test]
#[ignore = "needs Docker"]
fn a_postgresql_replica_resumes_from_its_disk_or_else_keeps_each_copy() {
    let master = Server::first();
    succeeded(
        master.apply("role::postgresql::master", json!({ "exports": { "sql": master.channel() } })),
    );
    master.serve("postgresql-control");
    master.postgresql("CREATE TABLE t (note text)");
    let replica = master.another(2);
    let data = json!({ "exports": { "sql": replica.channel() }, "imports": { "db": master.member("sql") } });
    succeeded(replica.apply("role::postgresql::replica", data));
    replica.serve("postgresql-control");
    let stop = |server: &Server| {
        server.ok("postgresql-control terminate");
        eventually(|| server.run("test -e /tmp/ended").status.success());
    };
    let replace = || {
        stop(&replica);
        master.postgresql("INSERT INTO t VALUES ('meanwhile')");
        replica.serve("postgresql-control");
        let notes = master.postgresql("TABLE t");
        eventually(|| replica.postgresql("TABLE t") == notes);
    };
    let is_kept = |note: &str| {
        replica
            .run(&format!("grep -rq {note} /var/lib/postgresql/before-seed*/base"))
            .status
            .success()
    };

    for note in ["only-in-the-first", "only-in-the-second"] {
        replica.ok("postgresql-control promote");
        replica.postgresql(&format!("INSERT INTO t VALUES ('{note}')"));
        replace();
    }
    assert!(is_kept("only-in-the-first") && is_kept("only-in-the-second"));

    // This replacement must make no new copy, or repeated replacements would fill the volume.
    replace();
    assert_eq!(replica.ok("ls -d /var/lib/postgresql/before-seed* | wc -l"), "2\n");
    if !is_extended() {
        return;
    }

    // A master that is restored from a backup writes different WAL records at the same positions of
    // the same timeline.
    stop(&master);
    master.ok("cp -a /var/lib/postgresql/data /backup");
    master.serve("postgresql-control");
    master.postgresql("INSERT INTO t VALUES ('after-the-backup')");
    eventually(|| replica.postgresql("TABLE t").contains("after-the-backup"));
    stop(&replica);
    stop(&master);
    master.ok("rm -r /var/lib/postgresql/data && mv /backup /var/lib/postgresql/data");
    master.serve("postgresql-control");
    master.postgresql("CREATE TABLE more AS SELECT generate_series(1, 10000)");
    replica.serve("postgresql-control");
    assert!(is_kept("after-the-backup"));
}

#[test]
#[ignore = "needs Docker"]
fn etcd_has_a_login_compacts_its_history_and_keeps_each_retired_copy() {
    let member = Server::first();
    let channels = json!({ "ip_address": member.address(), "client": { "port": 5001 }, "peer": { "port": 6001 } });
    let mut data = json!({
        "exports": { "client": member.channel() },
        "imports": { "own": { "server-1": channels } },
        "profile::etcd::history": "1s",
    });
    succeeded(member.apply("role::etcd::default", data.clone()));
    let ask = |login: &str, line: &str| {
        member.run_with(
            &format!(r#"ETCDCTL_USER=$0 etcdctl --endpoints 127.0.0.1:5001 {line}"#),
            login,
        )
    };
    let etcdctl = |line: &str| ask("root:secret1", line);
    member.serve("etcd-control");
    for value in ["only-in-the-first", "only-in-the-second"] {
        succeeded(etcdctl(&format!("put key {value}")));
        member.ok("pkill -x etcd; touch /var/lib/etcd/has-retired");
        eventually(|| member.run("test -e /tmp/ended").status.success());
        member.serve("etcd-control");
    }
    member.ok("cd /var/lib/etcd && grep -rq only-in-the-first retired* && grep -rq only-in-the-second retired*");

    for value in ["old", "new"] {
        succeeded(etcdctl(&format!("put key {value}")));
    }
    eventually(|| {
        String::from_utf8_lossy(&etcdctl("get key --rev 2").stderr).contains("compacted")
    });
    assert_eq!(succeeded(etcdctl("get key")), "key\nnew\n");

    // A cluster that was set up without authentication keeps accepting anonymous clients until the
    // operator runs `require-login`.
    assert_has(&failed(ask("", "get key")), &["user name is empty"]);
    succeeded(etcdctl("auth disable"));
    succeeded(etcdctl("user delete root"));
    member.ok("etcd-control ready");
    succeeded(ask("", "get key"));
    member.ok("etcd-control require-login");
    assert_has(&failed(ask("", "get key")), &["user name is empty"]);

    let password = OWN_PASSWORD.replace(' ', "");
    data["profile::etcd::password"] = password.as_str().into();
    succeeded(member.apply("role::etcd::default", data));
    member.ok("etcd-control reload");
    succeeded(ask(&format!("root:{password}"), "get key"));
    assert_has(&String::from_utf8_lossy(&etcdctl("get key").stderr), &["authentication failed"]);
}
