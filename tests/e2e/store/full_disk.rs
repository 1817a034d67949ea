//! A store on a real disk that fills up.

use super::mishaps::spec;
use crate::support::{ANCOR, Home, assert_has, succeeded};

#[test]
#[ignore = "needs a mount namespace"]
fn a_full_disk_is_named_and_loses_nothing() {
    let home = Home::new();
    home.write("one.yaml", &spec(1));
    home.write("many.yaml", &spec(3000));
    let script = r#"
        mkdir home && mount -t tmpfs -o size=4m none home && "$0" up one.yaml --yes >&2 || exit
        "$0" --json instance list >before
        head -c 3500000 /dev/zero >home/ballast
        ! "$0" environment plan many.yaml 2>nearly-full || exit
        cat /dev/zero >>home/ballast
        ! "$0" role scale a 2 2>full || exit
        rm home/ballast
        "$0" --json instance list >after
        "$0" role scale a 2 && "$0" down --yes"#;
    let namespace = ["--map-root-user", "--mount", "sh", "-c", script, ANCOR];
    succeeded(home.program("unshare").args(namespace).output().unwrap());
    assert_has(&home.read("nearly-full"), &["state.db is full. Free some space"]);
    assert_has(&home.read("full"), &["state.db", "full"]);
    assert_has(&home.read("before"), &["deploy"]);
    assert_eq!(home.read("before"), home.read("after"));
}
