//! Tests how ancor verifies a host's identity before it has pinned a key for the host.

use super::Rack;
use crate::support::{Home, assert_has, succeeded};

const USERS: &str = "the user/.ssh/known_hosts";
const REMEMBERED: &str = "home/known_hosts";

/// Runs the `ssh-keygen -R` command that an error message suggests, to forget a host's key.
#[track_caller]
pub fn forget(home: &Home, refusal: &str) {
    assert_has(refusal, &["`ssh-keygen -R "]);
    let advice = refusal.split('`').find(|it| it.starts_with("ssh-keygen")).unwrap();
    succeeded(home.program("sh").args(["-c", advice]).output().unwrap());
}

/// Leaves `host` in the user's known_hosts file, with its real key.
pub fn known_hosts_decide_who_a_host_is(rack: &Rack, jump: &str, host: &str) {
    let home = &rack.home;
    let key_of = |address| rack.on(address, "cut -d' ' -f1,2 /etc/ssh/ssh_host_ed25519_key.pub");
    let refusal = || {
        let output = home.command("doctor").output().unwrap();
        assert!(!output.status.success(), "{output:?}");
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    };
    let another = home.read("key.pub");
    for address in [host, jump] {
        home.write(USERS, &format!("{address} {another}"));
        succeeded(home.program("ssh-keygen").args(["-H", "-f", USERS]).output().unwrap());
        let said = refusal();
        assert_has(&said, &[&format!("the host key of {address} is not the one in"), USERS]);
        forget(home, &said);
    }
    home.ok("doctor");
    assert_eq!(home.read(USERS), "");

    let remembered = home.read(REMEMBERED);
    assert_has(&remembered, &[&format!("{jump} {}", key_of(jump))]);
    home.write(REMEMBERED, &format!("{remembered}{jump} {}", another.trim()));
    assert_has(&refusal(), &["through the jump host", REMEMBERED]);
    // The user's known_hosts file overrides the key that ancor has recorded.
    home.write(USERS, &format!("{jump} {}{host} {}", key_of(jump), key_of(host)));
    home.ok("doctor");
    assert!(home.read(REMEMBERED).ends_with(&format!("\n{jump} {}", key_of(jump))));
}
