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

/// Returns once the change that `begin` starts waits in a ready check. Only the first check after a
/// `configure` is held, so that the checks of the other instances pass meanwhile.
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
/// that `front` lists exactly the members of `back`. Returns their names.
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

/// How many instances have ever been started. One that was not ready at a crash is started again.
pub fn ever_started(home: &Home) -> usize {
    home.read("services").lines().map(|it| it.split(' ').next()).collect::<BTreeSet<_>>().len()
}
