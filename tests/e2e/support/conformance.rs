//! The guarantees of `Provider`, `Transport` and `Configurer`, which every implementation must pass.

use std::path::Path;

use ancor_compiler::bundle::{Bundle, File};
use ancor_compiler::lower::{Intent, Origin, Seed, lower};
use ancor_compiler::resolve::Setting;
use ancor_compiler::system::{Firewall, SystemModel};
use ancor_conductor::Error;
use ancor_conductor::config::Site;
use ancor_conductor::provider::{Connector, Declared, Owner};
use ancor_conductor::source::{Library, SpecFile};
use ancor_conductor::transport::{Command, Transport, capture};

use super::{Home, assert_has, succeeded};

pub async fn provider(site: &Site) {
    let home = Home::new();
    home.write(
        "spec.yaml",
        "roles: { a: { min: 2, is_public: true, implementations: { it: { run: x } } } }",
    );
    let file = SpecFile::read(&home.path("spec.yaml")).unwrap();
    let setting = Setting { default_site: site.name.clone(), ..Setting::stateless() };
    let resolved =
        file.check(&Default::default()).unwrap().resolve(&setting, None, &Library::default());
    let blueprint = resolved.unwrap().blueprint;
    let folder = home.path("");
    let id = folder.file_name().and_then(|it| it.to_str()).unwrap();
    let owner = |id| Owner { id, name: "conformance", home: Path::new(&folder) };
    let (provider, other) = (
        Declared::default().connect(site, owner(id)).await.unwrap(),
        Declared::default().connect(site, owner("other")).await.unwrap(),
    );

    let origin = Origin {
        model: &SystemModel::default(),
        previous: None,
        committed: None,
        seed: &Seed(id.into()),
        revision: 0,
    };
    let sites = [(site.name.clone(), provider.facts().await.unwrap())].into();
    let target = lower(&blueprint, origin, &sites, &Intent::Apply).unwrap();
    let (cidr, firewall) = (target.networks[&site.name], Firewall::default());
    let [first, second] = &target.instances[..] else { panic!() };
    let public = first.public_address.unwrap();
    provider.prepare(&target, &|_| {}).await.unwrap();

    for round in 0..2 {
        provider.create_network(cidr).await.unwrap();
        for placement in [first, second] {
            provider.create_instance(placement, &firewall).await.unwrap();
        }
        provider.set_firewall(&target.instances, &firewall).await.unwrap();
        provider.expose(first, public).await.unwrap();
        // The second round must adopt the instance, with what the first one put there.
        transport(&*provider.transport(first), round == 0).await;
    }
    assert!(!provider.facts().await.unwrap().taken.contains(&cidr));
    assert!(other.facts().await.unwrap().taken.contains(&cidr));

    other.remove_network(cidr).await.unwrap();
    for _ in 0..2 {
        provider.conceal(first, public).await.unwrap();
        provider.destroy_instance(first).await.unwrap();
        provider.set_firewall(&target.instances, &firewall).await.unwrap();
    }
    let nothing = Command::new(&["true"]);
    assert!(matches!(
        capture(&*provider.transport(first), &nothing, &[]).await,
        Err(Error::Gone(_))
    ));
    assert_eq!(capture(&*provider.transport(second), &nothing, &[]).await.unwrap().0, 0);

    provider.destroy_instance(second).await.unwrap();
    for _ in 0..2 {
        provider.remove_network(cidr).await.unwrap();
    }
    assert!(!other.facts().await.unwrap().taken.contains(&cidr));
}

async fn transport(transport: &dyn Transport, uploads: bool) {
    let script = "#!/bin/sh\nprintf '%s|%s|' \"$1\" \"$TEXT\"; wc -c; echo error >&2; exit 7\n";
    if uploads {
        for text in ["old", script] {
            let files: Bundle =
                [("a b/é", File { executable: true, ..File::new(text) })].into_iter().collect();
            transport.upload(&files).await.unwrap();
        }
    }
    let text = "it's $(a) `b` \"c\"\n; é";
    let mut command = Command::new(&[&format!("{}/a b/é", transport.root()), text]);
    command.variables.push(("TEXT".into(), text.into()));
    let (status, output) = capture(transport, &command, &vec![0; 1_000_000]).await.unwrap();
    assert_eq!(
        (status, String::from_utf8(output).unwrap()),
        (7, format!("{text}|{text}|1000000\nerror\n"))
    );

    let killed = Command::new(&["sh", "-c", "kill -9 $$"]);
    assert_eq!(capture(transport, &killed, b"unread").await.unwrap().0, 137);
}

/// `implementation` must write its data's `text` to the file `seen` in the working folder, and then
/// fail, printing "planted", unless the file `mended` is there. It must have a `reload`.
pub fn configurer(home: &Home, implementation: &str) {
    let spec = |text: &str| {
        let text = serde_json::json!(text);
        format!(
            "roles: {{ a: {{ data: {{ text: {text} }}, implementations: {{ it: {implementation} }} }} }}"
        )
    };
    let text = "it's \"$(a)\" `b` \\ %{c} {{d}} <%= e %> <é>\nno";
    home.write("spec.yaml", &spec(text));
    assert_has(
        &home.fails("up spec.yaml --yes --retries 0"),
        &["at its configure step", "planted"],
    );
    let instance = home.instances("a").remove(0);
    succeeded(home.exec(&instance, "touch mended"));
    home.ok("environment commit");
    assert_eq!(succeeded(home.exec(&instance, "cat seen")), text);

    home.up(&spec("later"));
    assert_eq!(succeeded(home.exec(&instance, "cat seen")), "later");

    // What a hook left over from a killed conductor would do.
    let stale = home.exec(&instance, "sh ${ANCOR_DATA%/*}/agent configure 1 5 'rm seen'");
    assert_has(&String::from_utf8_lossy(&stale.stdout), &["refusing generation 1"]);
    succeeded(home.exec(&instance, "test -e seen"));
}
