//! The blog, through its whole life. It takes a minute to deploy, so the parts share one.

use std::time::Duration;

use super::{assert_no_complaint, docker, home_on_shared_image, own};
use crate::support::load::{Post, get};
use crate::support::provided::is_extended;
use crate::support::scenarios::Tiers;
use crate::support::{Home, Instance, assert_has, succeeded};

const TEXT: &str = "Written straight into MariaDB";
const FAST: Post = Post { path: "/?p=1", pause: Duration::ZERO, expected: TEXT };
const SLOW: Post = Post { pause: Duration::from_millis(1500), ..FAST };

#[test]
#[ignore = "needs Docker"]
fn it_serves_is_firewalled_changes_under_load_and_is_removed() {
    let home = home_on_shared_image("");
    home.ok("init blog .");
    let awkward = "it's \"a\" \\\\ $x %{y}";
    let data = format!(
        "profile::wordpress::db_password: |-\n        {awkward}\n      profile::wordpress::blog_title"
    );
    let spec = home.read("blog.yaml").replace("profile::wordpress::blog_title", &data);
    let data =
        format!("    max: 1\n    data:\n      profile::mariadb::password: |-\n        {awkward}\n");
    home.write("blog.yaml", &spec.replace("    max: 1\n", &data));
    home.ok("up blog.yaml --yes");

    assert_no_complaint(&home);
    super::assert_strict(&home);
    serves_a_post_from_its_database(&home);
    admits_only_importers(&home);
    let tiers = Tiers {
        home: &home,
        balancer: "weblb",
        app: "webapp",
        clients: &[FAST, FAST, SLOW, SLOW, SLOW, SLOW],
    };
    // The quick start goes through these same changes on `local`.
    if is_extended() {
        tiers.growing_and_shrinking_under_load_fails_no_request();
        tiers.a_removal_whose_importer_fails_leaves_the_member_running(
            "chmod -x /usr/bin/varnishadm",
            "chmod +x /usr/bin/varnishadm",
        );
        tiers.shrinking_in_a_broken_order_fails_requests();
        admits_only_importers(&home);
    }
    tiers.a_second_commit_does_nothing("blog.yaml");

    let filter = own(&home);
    let left = || docker(&format!("ps -aq {filter}")) + &docker(&format!("network ls -q {filter}"));
    assert_eq!(left().lines().count(), 5);
    home.ok("environment remove production --yes");
    assert_eq!(left(), "");
}

fn serves_a_post_from_its_database(home: &Home) {
    assert_has(&get(&home.endpoint(), "/").unwrap(), &["A blog that ancor built", "Hello world!"]);
    let update = format!(
        "mariadb wordpress -e \"UPDATE wp_posts SET post_content = '{TEXT}' WHERE ID = 1\""
    );
    succeeded(home.exec(&home.instances("db")[0], &update));
    assert_has(&get(&home.endpoint(), "/?p=1").unwrap(), &[TEXT]);
}

fn admits_only_importers(home: &Home) {
    let (balancer, apps, db) =
        (&home.instances("weblb")[0], home.instances("webapp"), &home.instances("db")[0]);
    let connects = |from: &Instance, to: &str| super::connects(home, from, to);
    assert!(!connects(balancer, &db.address("querying")));
    for app in &apps {
        assert!(connects(app, &db.address("querying")) && connects(balancer, &app.address("http")));
        assert!(!connects(db, &app.address("http")) && get(&app.address("http"), "/").is_err());
    }
    assert!(
        !home.exec(db, "nft delete table inet ancor").status.success(),
        "a service can drop its firewall"
    );

    let container = docker(&format!("ps -q {} --filter name={}", own(home), db.name()));
    let rules = docker(&format!("exec {} nft list chain inet ancor input", container.trim()));
    let words = rules.split([' ', ',']).filter(|word| word.parse::<std::net::Ipv4Addr>().is_ok());
    let (mut admitted, mut expected): (Vec<_>, Vec<_>) =
        (words.collect(), apps.iter().map(|it| it.0["ip_address"].as_str().unwrap()).collect());
    admitted.sort();
    expected.sort();
    assert_eq!(admitted, expected, "the rules of removed instances are gone");
}
