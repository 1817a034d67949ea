//! Tests the blog example from deployment to removal. Deploying takes a minute, so all parts share
//! one deployment.

use std::process::Output;
use std::time::Duration;

use serde_json::Value;

use super::backups::round_trip;
use super::{assert_no_complaint, docker, home_on_shared_image, own};
use crate::support::load::{Post, get};
use crate::support::provided::is_extended;
use crate::support::scenarios::Tiers;
use crate::support::{Home, Instance, assert_has, failed, succeeded};

const TEXT: &str = "Written straight into MariaDB";
const UPLOADS: &str = "/var/lib/wordpress/wp-content/uploads";
const FAST: Post = Post { path: "/?p=1", pause: Duration::ZERO, expected: TEXT };
const SLOW: Post = Post { pause: Duration::from_millis(1500), ..FAST };

#[test]
#[ignore = "needs Docker"]
fn a_deployment_serves_is_firewalled_changes_under_load_and_is_removed() {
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
    every_instance_serves_an_upload_and_knows_the_admins_password(&home);
    uploads_on_an_instance_hold_up_its_successor_until_they_are_copied(&home);
    a_web_server_works_with_the_old_password_until_the_database_has_the_new_one(&home);
    a_restore_brings_back_the_posts_and_the_uploads(&home);
    let tiers = Tiers {
        home: &home,
        balancer: "weblb",
        app: "webapp",
        clients: &[FAST, FAST, SLOW, SLOW, SLOW, SLOW],
    };
    // These scenarios are extended tests, because the quick start's tests also run them on `local`.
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

/// A script that logs in as the administrator, and uploads a picture of over a megabyte twice.
const UPLOAD: &str = r#"set -e; cd /tmp
php -r '$it = imagecreatetruecolor(700, 700);
    for ($n = 0; $n < 700 * 700; $n++) imagesetpixel($it, $n % 700, intdiv($n, 700), mt_rand(0, 0xffffff));
    imagepng($it, "a picture.png");'
ask() { curl -fsS --noproxy '*' -b jar -c jar "$@"; }
ask -o /dev/null "$blog/wp-login.php" -d log=admin -d "pwd=$(cat /root/wordpress-admin-password)"
nonce=$(ask "$blog/wp-admin/admin-ajax.php?action=rest-nonce")
for _ in 1 2; do
    ask "$blog/?rest_route=/wp/v2/media" -H "X-WP-Nonce: $nonce" -F 'file=@a picture.png' && echo
done
sha256sum <'a picture.png'
tail -c +1048571 'a picture.png' | head -c 10 | sha256sum"#;

/// Runs a shell line on a web server, with that server's URL in `$blog`.
fn on_app(home: &Home, app: &Instance, line: &str) -> Output {
    home.exec(app, &format!("blog=http://127.0.0.1:$ANCOR_PORT_HTTP; {line}"))
}

fn every_instance_serves_an_upload_and_knows_the_admins_password(home: &Home) {
    let apps = home.instances("webapp");
    let passwords = apps.iter().map(|it| home.exec(it, "cat /root/wordpress-admin-password"));
    let passwords: Vec<_> = passwords.map(|it| it.stdout).collect();
    let first = apps.iter().zip(&passwords).find(|it| !it.1.is_empty()).unwrap().0;
    let printed = succeeded(on_app(home, first, UPLOAD));
    let [upload, second, whole, range] = printed.lines().collect::<Vec<_>>()[..] else {
        panic!("{printed}")
    };
    let [upload, second] = [upload, second].map(|it| serde_json::from_str::<Value>(it).unwrap());
    let path = |it: &Value| {
        let url = it["source_url"].as_str().unwrap();
        url[url.find("/wp-content").unwrap()..].to_owned()
    };
    assert_ne!(path(&upload), path(&second));
    let (picture, thumbnail) =
        (path(&upload), path(&upload["media_details"]["sizes"]["thumbnail"]));
    for app in &apps {
        let curl = |options: &str| {
            succeeded(on_app(home, app, &format!("curl -sS --noproxy '*' $blog{options}")))
        };
        assert_eq!(curl(&format!("{picture} | sha256sum")).trim(), whole);
        assert_eq!(curl(&format!("{picture} -r 1048570-1048579 | sha256sum")).trim(), range);
        assert_has(&curl(&format!("{thumbnail} -I")), &["200 OK", "Content-Type: image/png"]);
        assert_has(&curl("/wp-content/uploads/none.png -I"), &["404"]);
        assert_eq!(succeeded(home.exec(app, &format!("find {UPLOADS} -type f"))), "");
    }
    assert_has(&get(&home.endpoint(), &thumbnail).unwrap(), &["PNG"]);
    assert_eq!(passwords[0], passwords[1]);
}

/// An upgrade from the role library of version 0.1.0 replaces the web servers before the database,
/// so a new web server must also work with the old password.
fn a_web_server_works_with_the_old_password_until_the_database_has_the_new_one(home: &Home) {
    let (db, app) = (&home.instances("db")[0], &home.instances("webapp")[0]);
    let old = r#"mariadb -e "ALTER USER wordpress IDENTIFIED BY 'wordpress'""#;
    for change in [old, "mariadb </etc/mysql/database.sql"] {
        succeeded(home.exec(db, change));
        succeeded(home.exec(app, "php /usr/local/share/install-wordpress.php --check"));
        assert_has(&succeeded(on_app(home, app, "curl -fsS --noproxy '*' $blog/?p=1")), &[TEXT]);
    }
}

/// The role library of version 0.1.0 stored each upload only on the instance that received it.
fn uploads_on_an_instance_hold_up_its_successor_until_they_are_copied(home: &Home) {
    let forget = "DELETE FROM wp_options WHERE option_name = 'uploads_are_in_database';
        INSERT INTO wp_postmeta (post_id, meta_key, meta_value) VALUES (1, '_wp_attached_file', '2020/old.txt')";
    succeeded(home.exec(&home.instances("db")[0], &format!("mariadb wordpress -e \"{forget}\"")));
    let (app, install) =
        (&home.instances("webapp")[0], "php /usr/local/share/install-wordpress.php");
    assert!(!home.exec(app, &format!("{install} --check")).status.success());
    assert_has(&failed(home.exec(app, install)), &["2020/old.txt", "tar -cC"]);
    let copy = format!("mkdir {UPLOADS}/2020 && echo kept >{UPLOADS}/2020/old.txt");
    succeeded(home.exec(app, &format!("{copy} && {install} && rm -r {UPLOADS}/2020")));
    assert_eq!(get(&home.endpoint(), "/wp-content/uploads/2020/old.txt").unwrap(), "kept\n");
}

fn a_restore_brings_back_the_posts_and_the_uploads(home: &Home) {
    let drop_all = "mariadb -e 'DROP DATABASE wordpress; CREATE DATABASE wordpress'";
    round_trip(home, "db", || drop(succeeded(home.exec(&home.instances("db")[0], drop_all))));
    assert_has(&get(&home.endpoint(), "/?p=1").unwrap(), &[TEXT]);
    assert_eq!(get(&home.endpoint(), "/wp-content/uploads/2020/old.txt").unwrap(), "kept\n");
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
