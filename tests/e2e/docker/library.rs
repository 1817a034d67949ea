//! Tests the role library in systems that are smaller than the examples.

use std::time::Duration;

use super::{assert_no_complaint, assert_strict, docker, home_on_shared_image, own};
use crate::support::load::{Post, during, get};
use crate::support::{assert_has, failed, succeeded};

const FAST: Post = Post { path: "/orders", pause: Duration::ZERO, expected: "written_to" };
pub const SLOW_ORDER: Post = Post { pause: Duration::from_millis(1500), ..FAST };
pub const ORDERS: &[Post] = &[FAST, FAST, FAST, SLOW_ORDER];

#[test]
#[ignore = "needs Docker"]
fn rows_survive_replacing_a_lone_database_and_removing_its_environment() {
    let home = home_on_shared_image("");
    let spec = "
roles:
  db:
    exports: { querying: { type: single_port, protocol: tcp } }
    volumes: { data: { path: /var/lib/mysql, size: 1GiB } }
    implementations: { it: 'role::wordpress::db::default' }";
    home.up(spec);
    let name = home.instances("db")[0].name().to_owned();
    let password = home.json(&format!("hiera {name} exports.querying.secrets.password --reveal"));
    let rows_with_one_more = || {
        let sql = "CREATE TABLE IF NOT EXISTS t (n INT); INSERT INTO t VALUES (1); SELECT COUNT(*) FROM t";
        let line = format!(
            "mariadb -NB -h $ANCOR_IP -P $ANCOR_PORT_QUERYING -u wordpress -p{password} wordpress -e '{sql}'"
        );
        succeeded(home.exec(&home.instances("db")[0], &line))
    };
    assert_eq!(rows_with_one_more(), "1\n");
    let guess = "mariadb -h $ANCOR_IP -P $ANCOR_PORT_QUERYING -u wordpress -pwordpress -e 'DO 0'";
    assert_has(&failed(home.exec(&home.instances("db")[0], guess)), &["Access denied"]);
    home.ok(&format!("instance replace {name} --allow-downtime"));
    assert_eq!(rows_with_one_more(), "2\n");
    home.ok("down --yes");
    assert_eq!(docker(&format!("ps -aq {}", own(&home))), "");
    home.up(spec);
    assert_eq!(rows_with_one_more(), "3\n");

    // Control: without the volume, the data is lost.
    home.ok("down --yes");
    let volumes = format!("volume ls -q {}", own(&home));
    assert_eq!(docker(&volumes).lines().count(), 1);
    super::backups::add_repository(&home);
    let purged = home.json(&format!("volume purge {name}-data --yes"));
    assert_eq!(docker(&volumes), "");
    home.up(spec);
    assert_eq!(
        succeeded(home.exec(&home.instances("db")[0], "mariadb wordpress -e 'SHOW TABLES'")),
        ""
    );
    let backup = purged["backup"].as_str().unwrap();
    home.ok(&format!("backup restore {backup} --allow-downtime --yes"));
    let count = "mariadb -NB wordpress -e 'SELECT COUNT(*) FROM t'";
    assert_eq!(succeeded(home.exec(&home.instances("db")[0], count)), "3\n");
}

mod extended {
    use super::super::image::with_puppet_8;
    use super::*;

    #[test]
    #[ignore = "needs Docker"]
    fn every_example_runs_under_puppet_8() {
        let image = with_puppet_8();
        for example in ["ecommerce", "blog", "etcd", "postgresql", "prometheus"] {
            let mut home = super::super::home_with(&format!("image: '{image}'"));
            home.set("ANCOR_PUPPET", &crate::puppet::versions()[1]);
            home.ok(&format!("init {example} ."));
            home.ok(&format!("up {example}.yaml --yes"));
            let first =
                home.list("instance").into_iter().map(crate::support::Instance).next().unwrap();
            assert!(succeeded(home.exec(&first, "puppet --version")).starts_with("8."));
            assert_no_complaint(&home);
        }
    }

    #[test]
    #[ignore = "needs Docker"]
    fn the_shop_runs_under_the_papers_class_names_with_no_declared_secret_behind_nginx() {
        let home = home_on_shared_image("");
        home.up("
x-port: &port { type: single_port, protocol: tcp }
x-services: &services { db_master: querying, db_slave: querying, work_queue: redis }
roles:
  front:
    is_public: true
    exports: { http: *port }
    imports: { webapp: http }
    implementations: { it: 'role::wordpress::weblb::nginx' }
  weblb: { exports: { http: *port }, imports: { webapp: http } }
  webapp: { exports: { http: *port }, imports: *services }
  worker: { imports: *services }
  work_queue: { exports: { redis: *port } }
  db_master: { exports: { querying: *port } }
  db_slave: { exports: { querying: *port }, imports: { db_master: querying } }");
        assert_no_complaint(&home);
        assert_strict(&home);
        assert!(!home.ok("check spec.yaml --format github").contains("only the firewall guards"));
        let on = |role: &str, line: &str| home.exec(&home.instances(role)[0], line);
        assert_has(
            &succeeded(on("work_queue", "redis-cli -p $ANCOR_PORT_REDIS ping")),
            &["NOAUTH"],
        );
        for (role, user) in
            [("db_master", "shop"), ("db_master", "replica"), ("db_slave", "replica")]
        {
            let guess =
                format!("mariadb -h $ANCOR_IP -P $ANCOR_PORT_QUERYING -u {user} -pshop -e 'DO 0'");
            assert_has(&failed(on(role, &guess)), &["Access denied"]);
        }
        assert_has(&get(&home.endpoint(), "/").unwrap(), &[home.instances("db_slave")[0].name()]);
        let old = home.instances("webapp").remove(0);
        let failures = during(&home.endpoint(), ORDERS, || {
            home.ok(&format!("instance replace {}", old.name()));
        });
        assert_eq!(failures, [""; 0]);
    }
}
