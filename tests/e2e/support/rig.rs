//! A small system on `local` whose changes a test can pause midway, and whose instances record what
//! was done to them.

use std::collections::BTreeSet;
use std::fs;

use serde_json::{Value, json};

use super::{Home, Instance, eventually, is_alive, succeeded};

pub const SPEC: &str = r#"
x-it: &it
  configure: rm -f passed; echo "configure $ANCOR_INSTANCE" >>$HOME/effects
  run: echo "$ANCOR_INSTANCE $$" >>$HOME/services; exec sleep 900
  ready: if [ ! -e passed ]; then while [ -e $HOME/hold ]; do touch $HOME/held; sleep 0.05; done; fi; grep -qx "$ANCOR_INSTANCE $ANCOR_PID" $HOME/services && touch passed
  reload: echo "reload $ANCOR_INSTANCE" >>$HOME/effects
  terminate: echo "terminate $ANCOR_INSTANCE" >>$HOME/effects
goals:
  pair: { name: Pair, roles: [front, back] }
roles:
  front:
    is_public: true
    exports: { x: { type: single_port, protocol: udp } }
    imports: { back: x }
    implementations: { it: *it }
  back:
    min: 2
    exports: { x: { type: single_port, protocol: udp } }
    implementations: { it: *it }
"#;

/// Calls `begin` to start a change, and returns once the change is blocked in a ready check. Only
/// the first check after a `configure` blocks, so the checks of other instances still pass.
pub fn hold<T>(home: &Home, begin: impl FnOnce() -> T) -> T {
    let _ = fs::remove_file(home.path("held"));
    home.write("hold", "");
    let begun = begin();
    eventually(|| home.path("held").exists());
    begun
}

pub fn release(home: &Home) {
    fs::remove_file(home.path("hold")).unwrap();
}

/// Asserts that nothing is left to do, that exactly one service runs for each stored instance, and
/// that `front` lists exactly the members of `back`. Returns the names of the `back` instances.
#[track_caller]
pub fn assert_converged(home: &Home) -> BTreeSet<String> {
    assert_eq!(home.json("environment commit --dry-run")["steps"], json!([]));
    let instances: Vec<_> = home.list("instance").into_iter().map(Instance).collect();
    assert!(instances.iter().all(|it| it.0["stage"] == "deploy"), "{instances:#?}");
    let services = home.read("services");
    let services = services.lines().filter_map(|line| line.split_once(' '));
    let mut running: Vec<_> = services.filter(|it| is_alive(it.1)).map(|it| it.0).collect();
    running.sort();
    let names: BTreeSet<_> = instances.iter().map(Instance::name).collect();
    assert_eq!(running, Vec::from_iter(names));

    let (backs, fronts): (Vec<_>, Vec<_>) = instances.iter().partition(|it| it.0["role"] == "back");
    let indexes: BTreeSet<_> = backs.iter().map(|it| it.0["index"].as_u64()).collect();
    assert_eq!(indexes.len(), backs.len(), "two share an index");
    let backs: BTreeSet<_> = backs.iter().map(|it| it.name().to_owned()).collect();
    for front in fronts {
        let data: Value =
            serde_json::from_str(&succeeded(home.exec(front, "cat $ANCOR_DATA"))).unwrap();
        assert_eq!(members(&data), backs);
    }
    backs
}

/// The members of `back` that are listed in the data of a `front` instance.
pub fn members(data: &Value) -> BTreeSet<String> {
    data["imports"]["back"].as_object().unwrap().keys().cloned().collect()
}

/// Counts the distinct instances that were ever started. An instance can be started twice, if it
/// was not yet ready when the conductor crashed.
pub fn ever_started(home: &Home) -> usize {
    home.read("services").lines().map(|it| it.split(' ').next()).collect::<BTreeSet<_>>().len()
}
