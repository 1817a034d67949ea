//! Tests new passwords and new certificates for the shop and the blog, while they are under load.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;
use std::time::Instant;

use super::ecommerce::{an_order_goes_through_every_role, place_order, sql};
use super::library::ORDERS;
use crate::support::kills::is_killed_when;
use crate::support::load::{Post, during};
use crate::support::{Home, Instance, eventually, succeeded};

const SCRIPT: &str = include_str!("log-in.rb");

/// Logs in to the databases and the queue from a web server. The shop keeps its connections and
/// tries another server after a refusal, so its requests alone would not show a refused login.
pub struct Client<'a> {
    home: &'a Home,
    app: Instance,
    user: &'static str,
}

impl<'a> Client<'a> {
    /// Also copies the web server's present data and certificate to its folder `old`.
    fn new(home: &'a Home, user: &'static str) -> Self {
        let app = home.instances("webapp").remove(0);
        let set_up = r#"printf %s "$0" >log-in.rb; mkdir -p old; cp $ANCOR_DATA old/data
            [ -z "$ANCOR_TLS_CERT" ] || cp $ANCOR_TLS_CERT old/cert"#;
        let mut exec = home.command(&format!("instance exec {} -- sh -ec", app.name()));
        succeeded(exec.args([set_up, SCRIPT]).output().unwrap());
        Self { home, app, user }
    }

    /// Returns a line for each server. `variables` holds arguments for `env`.
    fn log_in(&self, variables: &str) -> Vec<String> {
        let line = format!("env {variables} ruby log-in.rb {}", self.user);
        let answers = succeeded(self.home.exec(&self.app, &line));
        assert_ne!(answers, "");
        answers.lines().map(String::from).collect()
    }

    #[track_caller]
    fn assert_accepted(&self, variables: &str) {
        let answers = self.log_in(variables);
        assert!(answers.iter().all(|it| it.ends_with(" ok")), "{answers:#?}");
    }

    #[track_caller]
    pub fn assert_old_passwords_are_refused(&self) {
        let answers = self.log_in("ANCOR_DATA=old/data");
        let is_refusal = |it: &String| it.contains("Access denied") || it.contains("WRONGPASS");
        assert!(answers.iter().all(is_refusal), "{answers:#?}");
        self.assert_accepted("");
    }

    /// Runs `change`, and asserts that it fails no request and no login, and restarts no server.
    fn assert_undisturbed(&self, requests: &[Post], change: impl FnOnce()) {
        let Self { home, app, user } = self;
        let before = server_processes(home);
        let (failures, logins) = thread::scope(|scope| {
            let logins = scope.spawn(|| home.exec(app, &format!("ruby log-in.rb {user} repeat")));
            let failures = catch_unwind(AssertUnwindSafe(|| {
                eventually(|| logins.is_finished() || home.exec(app, "ls begun").status.success());
                during(&home.endpoint(), requests, change)
            }));
            succeeded(home.exec(app, "touch over"));
            (failures.unwrap(), succeeded(logins.join().unwrap()))
        });
        let refused: Vec<_> = logins.lines().filter(|it| !it.ends_with(" ok")).collect();
        println!("{} of {} logins failed", refused.len(), logins.lines().count());
        assert_eq!((failures, refused), (vec![], vec![]));
        assert_eq!(server_processes(home), before);
    }
}

fn server_processes(home: &Home) -> Vec<String> {
    let instances = home.list("instance").into_iter().map(Instance);
    let servers = instances.filter(|it| {
        ["querying", "redis"].iter().any(|channel| it.0["exports"][channel].is_object())
    });
    servers.map(|it| succeeded(home.exec(&it, "pgrep -x 'mariadbd|redis-server'"))).collect()
}

/// The conductor is killed as soon as one web server has switched to the new passwords.
pub fn new_passwords_fail_no_request(home: &Home) -> Client<'_> {
    let (began, client) = (Instant::now(), Client::new(home, "shop"));
    client.assert_accepted("ANCOR_DATA=old/data");
    let has_switched_one = |progress: &[String]| {
        progress.last().is_some_and(|it| !it.starts_with("started") && it.contains("webapp"))
    };
    client.assert_undisturbed(ORDERS, || {
        assert!(is_killed_when(home, "secret rotate --all", has_switched_one));
        client.assert_accepted("ANCOR_DATA=old/data");
        home.ok("environment commit");
    });
    client.assert_old_passwords_are_refused();
    the_replicas_can_log_in_again(home);
    println!("new passwords in {:.0?}", began.elapsed());
    client
}

fn the_replicas_can_log_in_again(home: &Home) {
    let replicas = home.instances("db_slave");
    for replica in &replicas {
        succeeded(home.exec(replica, "mariadb-control follows"));
        // A connection outlives the password and the certificate with which it was made.
        sql(home, replica, "STOP SLAVE; START SLAVE");
    }
    let order = place_order(&home.endpoint()).unwrap()["id"].to_string();
    let query = format!("SELECT COUNT(*) FROM orders WHERE id = {order}");
    for replica in &replicas {
        eventually(|| sql(home, replica, &query) == "1\n");
    }
    an_order_goes_through_every_role(home);
}

mod extended {
    use std::time::Duration;

    use super::super::{assert_no_complaint, assert_strict, home_on_shared_image};
    use super::*;
    use crate::support::load::get;
    use crate::support::{assert_has, failed};

    const PLAIN: &str = "-u ANCOR_TLS_CA -u ANCOR_TLS_CERT";
    const ANONYMOUS: &str = "-u ANCOR_TLS_CERT";
    const OLD_CERTIFICATE: &str = "ANCOR_TLS_CERT=old/cert";

    #[track_caller]
    fn assert_refused(client: &Client, variables: &str) {
        let answers = client.log_in(variables);
        assert!(!answers.iter().any(|it| it.ends_with(" ok")), "{answers:#?}");
    }

    fn edit(home: &Home, file: &str, from: &str, to: &str) {
        assert_has(&home.read(file), &[from]);
        home.write(file, &home.read(file).replace(from, to));
    }

    fn a_new_authority_fails_no_request(client: &Client, requests: &[Post]) {
        client.assert_accepted(OLD_CERTIFICATE);
        client.assert_undisturbed(requests, || drop(client.home.ok("secret rotate --ca")));
        assert_refused(client, OLD_CERTIFICATE);
    }

    #[test]
    #[ignore = "needs Docker"]
    fn the_shop_changes_its_authority_and_its_passwords_under_mutual_tls() {
        let (home, spec) = (home_on_shared_image(""), "ecommerce.yaml");
        home.ok("init ecommerce .");
        edit(&home, spec, "secrets: [password]", "secrets: [password], tls: mutual");
        edit(&home, spec, "min: 2", "min: 1");
        edit(&home, spec, "min: 3", "min: 2");
        home.ok("up ecommerce.yaml --yes --retries 0");
        assert_no_complaint(&home);
        assert_strict(&home);

        let client = Client::new(&home, "shop");
        assert_refused(&client, PLAIN);
        assert_refused(&client, ANONYMOUS);
        the_shop_refuses_a_server_of_another_authority(&client);
        a_new_authority_fails_no_request(&client, ORDERS);
        new_passwords_fail_no_request(&home);

        home.ok("instance replace_all db_master --allow-downtime");
        the_replicas_can_log_in_again(&home);

        edit(&home, spec, "puppet: role::ecommerce::work_queue::default", "");
        home.ok("up ecommerce.yaml --yes --allow-downtime=work_queue");
        let client = Client::new(&home, "shop");
        assert_refused(&client, PLAIN);
        assert_refused(&client, ANONYMOUS);
        a_new_authority_fails_no_request(&client, ORDERS);
        client.assert_undisturbed(ORDERS, || drop(home.ok("secret rotate --all")));
        client.assert_old_passwords_are_refused();
    }

    fn the_shop_refuses_a_server_of_another_authority(client: &Client) {
        let stranger = "openssl req -x509 -newkey ed25519 -nodes -keyout stranger.key -subj /CN=a";
        succeeded(client.home.exec(&client.app, &format!("{stranger} -out stranger.pem")));
        for (call, refusal) in [
            ("Shop.reading { Order.exists? }", "TLS/SSL error"),
            ("Sidekiq.redis(&:ping)", "certificate verify failed"),
        ] {
            let code = format!(r#"Shop::CA.replace("stranger.pem"); Shop.connect; {call}"#);
            let output =
                client.home.exec(&client.app, &format!("ruby -r /srv/shop/shop -e '{code}'"));
            assert_has(&failed(output), &[refusal]);
        }
    }

    #[test]
    #[ignore = "needs Docker"]
    fn the_blog_keeps_its_posts_as_its_database_gains_and_loses_tls() {
        const FAST: Post = Post { path: "/?p=1", pause: Duration::ZERO, expected: "Kept" };
        const READERS: &[Post] = &[FAST, FAST, Post { pause: Duration::from_millis(1500), ..FAST }];
        let home = home_on_shared_image("");
        home.ok("init blog .");
        let channel = "querying: { type: single_port, protocol: tcp";
        edit(&home, "blog.yaml", channel, &format!("{channel}, tls: true"));
        home.ok("up blog.yaml --yes --retries 0");
        assert_no_complaint(&home);
        assert_strict(&home);
        let keep = r#"mariadb wordpress -e "UPDATE wp_posts SET post_content = 'Kept'""#;
        succeeded(home.exec(&home.instances("db")[0], keep));
        let change = |from, to| {
            edit(&home, "blog.yaml", from, to);
            home.ok("up blog.yaml --yes --allow-downtime");
            assert_has(&get(&home.endpoint(), "/?p=1").unwrap(), &["Kept"]);
            // Uploads have a connection of their own, and without it the status would be 500.
            let missing = get(&home.endpoint(), "/wp-content/uploads/none.png").unwrap_err();
            assert_has(&missing.to_string(), &["404"]);
            Client::new(&home, "wordpress")
        };

        let client = Client::new(&home, "wordpress");
        assert_refused(&client, PLAIN);
        client.assert_accepted(ANONYMOUS);
        client.assert_undisturbed(READERS, || drop(home.ok("secret rotate --all")));
        client.assert_old_passwords_are_refused();

        let client = change("tls: true", "tls: mutual");
        assert_refused(&client, ANONYMOUS);
        a_new_authority_fails_no_request(&client, READERS);
        assert_has(&failed(log_in_to_itself(&home)), &["Access denied"]);

        change(", tls: mutual", "").assert_accepted(PLAIN);
        // Control: the password was right.
        succeeded(log_in_to_itself(&home));
    }

    /// The database's own role does not import its channel.
    fn log_in_to_itself(home: &Home) -> std::process::Output {
        let line = r#"export MYSQL_PWD=$(ruby -rjson -e 'print JSON.load_file(ARGV[0]).dig(*ARGV[1..])' \
                $ANCOR_DATA exports querying secrets password)
            mariadb -h $ANCOR_IP -P $ANCOR_PORT_QUERYING -u wordpress -e 'DO 0' \
                ${ANCOR_TLS_CERT:+--ssl-cert $ANCOR_TLS_CERT --ssl-key $ANCOR_TLS_KEY}"#;
        home.exec(&home.instances("db")[0], line)
    }
}
