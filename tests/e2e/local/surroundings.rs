//! Tests conditions on the operator's machine: a proxy, a moved home directory, and a check that
//! hangs.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::symlink;

use crate::support::load::get;
use crate::support::{Home, assert_has, succeeded};

const WEB: &str = r#"
roles:
  web:
    is_public: true
    rollout: { watch: 0s }
    exports: { http: { type: single_port, protocol: tcp } }
    implementations:
      it:
        configure: echo $ANCOR_INSTANCE >index.html
        run: exec python3 -m http.server -d . -b $ANCOR_IP $ANCOR_PORT_HTTP
        ready: python3 -c 'import sys, urllib.request as it; it.urlopen(sys.argv[1])' http://$ANCOR_IP:$ANCOR_PORT_HTTP"#;

#[test]
fn a_proxy_gets_no_request_for_an_instance_even_where_it_is_passed() {
    let mut home = Home::new();
    // The listener is dropped at once, so nothing answers at the proxy's address.
    let proxy = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    home.set("http_proxy", &format!("http://{proxy}"));
    home.set("no_proxy", "intranet");
    let importer = "\n  front: { imports: { web: http }, implementations: { it: { configure: env >seen, pass_env: [http_proxy, no_proxy] } } }";
    home.up(&format!("{WEB}\n        pass_env: [http_proxy]{importer}"));
    let web = home.instances("web").remove(0);
    let seen = succeeded(home.exec(&home.instances("front")[0], "grep _proxy seen"));
    assert_has(
        &seen,
        &[&proxy.to_string(), "no_proxy=intranet,", web.0["ip_address"].as_str().unwrap()],
    );
    // Control: the same request fails if it goes to the proxy.
    let request = format!(
        "python3 -c 'import urllib.request as it; it.urlopen(\"http://{}\")'",
        web.address("http")
    );
    assert!(home.exec(&web, &request).status.success());
    assert!(!home.exec(&web, &format!("no_proxy= NO_PROXY= {request}")).status.success());
}

#[test]
fn the_public_address_follows_a_home_that_is_moved_and_a_volume_is_not_left_behind() {
    let mut home = Home::new();
    home.up(WEB);
    home.write("db.yaml", "roles: { db: { volumes: { data: { path: /data, size: 1MiB } }, implementations: { it: { configure: 'true' } } } }");
    home.ok("-e db up db.yaml --yes");
    let (endpoint, relay) = (home.endpoint(), home.relay());
    fs::rename(home.path("home"), home.path("moved")).unwrap();
    // A command that is run without the new ANCOR_HOME recreates the old home directory.
    home.ok("environment list");
    home.set("ANCOR_HOME", home.path("moved").to_str().unwrap());
    assert_eq!(home.drift(), [""; 0]);
    home.ok("instance replace_all web");
    assert_eq!(get(&endpoint, "/").unwrap().trim(), home.instances("web")[0].name());
    assert_eq!(home.relay(), relay);

    assert_has(&home.fails("-e db role scale db 2"), &["ANCOR_HOME has moved", "symbolic link"]);
    fs::remove_dir_all(home.path("home")).unwrap();
    symlink("moved", home.path("home")).unwrap();
    home.ok("-e db role scale db 2");
}

#[test]
fn a_ready_check_that_hangs_once_is_tried_again_at_the_start_and_in_the_watch() {
    let home = Home::new();
    // The first and third ready checks of the new version hang. Neither may use up the full
    // one-hour timeout.
    let spec = "
roles:
  app:
    version: 1
    rollout: { watch: 1s }
    implementations:
      it:
        configure: grep -c 'version...\\?.2' $ANCOR_DATA >is-new || true
        ready: echo >>tries; case $(cat is-new)-$(wc -l <tries) in 1-1 | 1-3) exec sleep 9000 ;; esac
        timeouts: { ready: 1h }";
    home.up(spec);
    home.up(&spec.replace("version: 1", "version: 2"));
    let tries = succeeded(home.exec(&home.instances("app")[0], "cat is-new; wc -l <tries"));
    assert!(tries.starts_with("1\n") && tries[2..].trim().parse::<u32>().unwrap() > 3, "{tries}");
}

#[test]
fn a_ready_check_that_is_slower_than_the_first_try_still_passes() {
    let home = Home::new();
    home.up("roles: { app: { implementations: { it: { configure: 'true', ready: 'echo >>tries; [ -e slept ] || { sleep 11; touch slept; }' } } } }");
    assert_has(&succeeded(home.exec(&home.instances("app")[0], "ls")), &["slept"]);
}
