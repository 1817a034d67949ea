//! Conformance tests for `Provider`, `Transport` and `Configurer`, which every implementation must
//! pass.

use std::path::Path;

use ancor_compiler::bundle::{Bundle, File};
use ancor_compiler::lower::{Baseline, Intent, Seed, lower};
use ancor_compiler::planner;
use ancor_compiler::resolve::ResolveContext;
use ancor_compiler::system::{Observed, SystemModel};
use ancor_compiler::target::{Mount, Placement};
use ancor_conductor::source::{Library, SpecFile};
use ancor_sites::Error;
use ancor_sites::connector::{ConfiguredProviders, Connector};
use ancor_sites::layout::{DriftKind, Layout, Machine};
use ancor_sites::provider::{Owner, Provider};
use ancor_sites::settings::Site;
use ancor_sites::transport::{Command, Transport, capture};

use super::{ANCOR, Home, assert_has, succeeded};

/// Runs the conformance tests for a site's provider. The site must have room for three instances.
pub async fn provider(site: &Site) {
    let home = Home::new();
    home.write(
        "spec.yaml",
        "roles: { a: { min: 2, is_public: true, exports: { x: { type: single_port, protocol: tcp } },
                       volumes: { v: { path: '/v w', size: 64MiB } }, implementations: { it: { run: x } } } }",
    );
    let file = SpecFile::read(&home.path("spec.yaml")).unwrap();
    let setting = ResolveContext { default_site: site.name.clone(), ..ResolveContext::stateless() };
    let resolved =
        file.check(&Default::default()).unwrap().resolve(&setting, None, &Library::default());
    let blueprint = resolved.unwrap().blueprint;
    let folder = home.path("");
    let id = folder.file_name().and_then(|it| it.to_str()).unwrap();
    let owner = |id| Owner {
        ssh_secret: Ok("secret"),
        ..Owner::new(id, "conformance", Path::new(&folder))
    };
    let sites = ConfiguredProviders { relay: vec![ANCOR.into(), "relay".into()] };
    let (provider, other) = (
        sites.connect(site, owner(id)).await.unwrap(),
        sites.connect(site, owner("other")).await.unwrap(),
    );

    let mut model = SystemModel::default();
    let baseline = Baseline {
        observed: Observed::NOTHING,
        model: &model,
        previous: None,
        committed: None,
        seed: &Seed(id.into()),
        revision: 0,
    };
    let sites = [(site.name.clone(), provider.facts().await.unwrap())].into();
    let target = lower(&blueprint, baseline, &sites, &Intent::Apply).unwrap();
    let plan = planner::plan(&model, &target, &Default::default()).unwrap();
    model = model.after(&target, &plan);
    let (cidr, layout) = (target.networks[&site.name], Layout::of(&model, &target, &site.name));
    let [first, second] = &target.instances[..] else { panic!() };
    let site_firewalls = Vec::from_iter(layout.site_firewalls.values().cloned());
    let machine = |placement: &Placement| Machine {
        family: placement.role.clone(),
        placement: placement.clone(),
        build: layout.instances[0].build.clone(),
        site_firewall: site_firewalls[0].clone(),
        has_floating_ip: false,
        used_volumes: [].into(),
    };
    provider.prepare(&target, &Vec::from_iter(&target.instances), &|_| {}).await.unwrap();

    for round in 0..2 {
        provider.create_network(cidr).await.unwrap();
        for placement in [first, second] {
            provider.create_instance(&machine(placement)).await.unwrap();
            provider.expose(placement, placement.public_address.unwrap()).await.unwrap();
        }
        provider.set_firewall(&target.instances, &site_firewalls).await.unwrap();
        // The second round must adopt the existing instance, and keep the first round's files.
        transport(&*provider.transport(first), round == 0).await;
    }
    provider.clean_up(&layout).await.unwrap();
    assert_eq!(provider.drift(&layout).await.unwrap(), []);
    // A site on this machine tells environments apart by address range. Other sites use their
    // names.
    let is_seen = async || {
        other.facts().await.unwrap().taken.contains(&cidr)
            || other.is_name_in_use(false).await.unwrap()
    };
    assert!(
        !provider.facts().await.unwrap().taken.contains(&cidr)
            && !provider.is_name_in_use(false).await.unwrap()
    );
    assert!(is_seen().await);

    other.remove_network(cidr).await.unwrap();
    for _ in 0..2 {
        provider.unexpose(first, first.public_address.unwrap()).await.unwrap();
        provider.destroy_instance(first).await.unwrap();
        provider.set_firewall(&target.instances, &site_firewalls).await.unwrap();
    }
    let nothing = Command::new(&["true"]);
    assert!(matches!(
        capture(&*provider.transport(first), &nothing, &[]).await,
        Err(Error::Gone(_))
    ));
    assert_eq!(capture(&*provider.transport(second), &nothing, &[]).await.unwrap().0, 0);
    let drift = provider.drift(&layout).await.unwrap();
    assert!(
        matches!(&drift[..], [it] if (it.kind, &it.subject) == (DriftKind::Missing, &first.name)),
        "{drift:?}"
    );

    volume(&*provider, &*other, machine(second)).await;
    provider.remove_volume(&first.volumes["v"].id, Some(first.address)).await.unwrap();
    for _ in 0..2 {
        provider.remove_network(cidr).await.unwrap();
    }
    assert!(!is_seen().await);
}

/// Tests that a volume passes between instances. Destroys `holder`, and leaves no volume behind.
async fn volume(provider: &dyn Provider, other: &dyn Provider, holder: Machine) {
    let (Mount { id, path, .. }, host) =
        (&holder.placement.volumes["v"], Some(holder.placement.address));
    let promoted_to = |name: &str| {
        let placement =
            Placement { name: name.into(), id: name.into(), ..holder.placement.clone() };
        Machine { placement, ..holder.clone() }
    };
    let append = async |machine: &Machine| {
        provider.create_instance(machine).await.unwrap();
        let command = Command::new(&["sh", "-c", r#"echo >>"$0/lines"; wc -l <"$0/lines""#, path]);
        let (_, lines) =
            capture(&*provider.transport(&machine.placement), &command, &[]).await.unwrap();
        for _ in 0..2 {
            provider.detach_volumes(&machine.placement).await.unwrap();
        }
        provider.destroy_instance(&machine.placement).await.unwrap();
        lines
    };
    assert_eq!(append(&holder).await, b"1\n");
    other.remove_volume(id, host).await.unwrap();
    assert_eq!(append(&promoted_to("heir")).await, b"2\n");
    provider.remove_volume(id, host).await.unwrap();
    assert_eq!(append(&promoted_to("next")).await, b"1\n");
    for _ in 0..2 {
        provider.remove_volume(id, host).await.unwrap();
    }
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
    assert_eq!(capture(transport, &killed, b"unread").await.unwrap(), (137, Vec::new()));
    // ssh also exits with this status when ssh itself fails.
    assert_eq!(
        capture(transport, &Command::new(&["sh", "-c", "exit 255"]), &[]).await.unwrap().0,
        255
    );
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

    // Simulate a hook that a killed conductor left running. The agent must refuse its old
    // generation.
    let stale = home.exec(&instance, "sh ${ANCOR_DATA%/*}/agent configure 1 5 'rm seen'");
    assert_has(&String::from_utf8_lossy(&stale.stdout), &["refusing generation 1"]);
    succeeded(home.exec(&instance, "test -e seen"));
}
