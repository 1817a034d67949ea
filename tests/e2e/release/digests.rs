//! The ids and digests that decide whether a deployed instance is kept.
//!
//! They are hashes of serialized types and of files. So a refactoring can change one without changing
//! any behaviour that another test sees, and the next plan then replaces or reconfigures instances.

use std::fmt::Write;
use std::path::Path;

use ancor_compiler::blueprint::Blueprint;
use ancor_compiler::lower::{
    Baseline, Flavor, Intent, MachineSource, Seed, SiteFacts, Zone, ZoneRange, lower,
};
use ancor_compiler::plan::{Plan, Waivers};
use ancor_compiler::planner;
use ancor_compiler::requirement::{Needs, Size};
use ancor_compiler::resolve::ResolveContext;
use ancor_compiler::system::{MonitoredMembers, Observed, SystemModel};
use ancor_compiler::target::Target;
use ancor_conductor::source::folder::{self, Links};
use ancor_conductor::source::{Library, SpecFile};
use ancor_conductor::state::environment::Environment;
use ancor_store::SqliteStore;

use crate::store::fixtures;
use crate::support::{CHECKOUT, Home, block_on, succeeded};

#[test]
fn of_the_examples() {
    let mut text = String::new();
    let folder = Path::new(CHECKOUT).join("role-implementations");
    let library = Library(folder::read(&folder, Links::Followed, &|_| true).unwrap());
    for template in Home::new().list("template") {
        let (home, name) = (Home::new(), template["name"].as_str().unwrap());
        home.ok(&format!("init {name} ."));
        let blueprint =
            resolve(&home.path(&format!("{name}.yaml")), &ResolveContext::stateless(), &library);
        writeln!(text, "=== {name}\n{}", describe(&first_deployment(&blueprint))).unwrap();
    }
    insta::assert_snapshot!(text);
}

/// The examples and their digests may be edited. This system never is.
#[test]
fn the_released_system_of_every_implementation_kind_needs_no_step() {
    let (home, environment) = released_system();
    let (target, plan) = plan_again(&home, &environment);
    let stored = &environment.committed.as_ref().unwrap().target;
    assert!(plan.steps.is_empty(), "{:#?}", plan.changes);
    assert_eq!(describe(&target), describe(stored));

    let model = &environment.model;
    assert!(model.builds.iter().all(|(id, build)| build.id() == *id));
    assert!(model.role_configs.iter().all(|(id, role_config)| role_config.id() == *id));
    let release = target.blueprint.roles["script"].build.release().unwrap();
    assert_eq!(model.migrated["script"], [release], "its `before_rollout` would run again");
    insta::assert_snapshot!(describe(&target));
}

/// The conductor then decides what an edit of Puppet or Ansible code does in place.
#[test]
fn only_an_edit_to_a_script_replaces_a_released_instance() {
    for (file, role) in [
        ("script/note", "script"),
        ("modules/base/manifests/init.pp", "puppet"),
        ("ansible/play.yml", "ansible"),
    ] {
        let (home, environment) = released_system();
        home.write(file, &(home.read(file) + "# edited\n"));
        let (target, plan) = plan_again(&home, &environment);
        let stored = &environment.committed.as_ref().unwrap().target;
        let files = |it: &Target| it.blueprint.roles[role].build.options.files.clone();
        assert_ne!(files(&target), files(stored), "{file}");
        let is_replaced = plan.changes.iter().any(|it| it.role.as_str() == role);
        assert_eq!(is_replaced, role == "script", "{file}: {:#?}", plan.changes);
    }
}

/// The environment `kinds` of a fixture, and a home with a copy of its spec and files.
fn released_system() -> (Home, Environment) {
    let home = fixtures::dumped_store(fixtures::SITES);
    let spec = format!("{CHECKOUT}/tests/fixtures/format-1-sites/kinds/.");
    succeeded(home.program("cp").args(["-r", &spec, "."]).output().unwrap());
    let store = SqliteStore::open(&home.path("home")).unwrap();
    let environment = block_on(Environment::load(&store, "kinds")).unwrap().unwrap();
    (home, environment)
}

/// What `ancor up` would plan, if the fixture's sites still existed.
fn plan_again(home: &Home, environment: &Environment) -> (Target, Plan) {
    let committed = environment.committed.as_ref().unwrap();
    let setting = ResolveContext {
        default_site: "docker".into(),
        puppet_master_sites: ["mastered".into()].into(),
        live: Some(&committed.target.blueprint),
        ..ResolveContext::stateless()
    };
    let store = SqliteStore::open(&home.path("home")).unwrap();
    let kept = committed.spec_source.as_ref().unwrap().library.as_ref().unwrap();
    let library = Library(block_on(environment.load_files(&store, kept)).unwrap());
    let blueprint = resolve(&home.path("kinds.yaml"), &setting, &library);
    let mut sites = SiteFacts::stateless(blueprint.sites());
    let has = Needs { cpu: Some(2), memory: Some(Size(1 << 30)), disk: None };
    sites.get_mut("cloud").unwrap().machine_source = MachineSource::Cloud {
        flavors: vec![Flavor { name: "t3.micro".into(), has, architecture: None }],
        zones: vec![Zone::new("eu-west-1a".into(), ZoneRange::Whole)],
    };
    let target = lower(&blueprint, environment.baseline(), &sites, &Intent::Apply).unwrap();
    let waivers = Waivers { any_downtime: true, data_loss: true, ..Waivers::default() };
    let plan = planner::plan(&environment.model, &target, &waivers).unwrap();
    (target, plan)
}

fn resolve(spec: &Path, setting: &ResolveContext, library: &Library) -> Blueprint {
    let file = SpecFile::read(spec).unwrap();
    let checked = file.check(&Default::default()).unwrap();
    checked.resolve(setting, Some(&[]), library).unwrap().blueprint
}

fn first_deployment(blueprint: &Blueprint) -> Target {
    let (model, seed) = (SystemModel::default(), Seed("pinned".into()));
    let baseline = Baseline {
        model: &model,
        observed: Observed::NOTHING,
        previous: None,
        committed: None,
        seed: &seed,
        revision: 0,
    };
    let sites = SiteFacts::stateless(blueprint.sites());
    lower(blueprint, baseline, &sites, &Intent::Apply).unwrap()
}

fn describe(target: &Target) -> String {
    let mut text = format!("blueprint {}\n", target.blueprint.id());
    for (name, role) in &target.blueprint.roles {
        let (build, instances) = (&role.build, target.instances_of(name));
        let observed = instances
            .first()
            .and_then(|it| MonitoredMembers::of(target, it).digest(target.instances.iter()));
        let digests = [
            ("build", Some(build.id().to_string())),
            ("content", build.content.as_ref().map(ToString::to_string)),
            ("files", build.options.files.as_ref().map(ToString::to_string)),
            ("wiring", Some(role.role_config.id().to_string())),
            ("release", build.release()),
            ("observed", observed.as_ref().map(ToString::to_string)),
        ];
        writeln!(text, "role {name}").unwrap();
        for (what, digest) in digests.iter().filter_map(|(what, it)| Some((what, it.as_ref()?))) {
            writeln!(text, "  {what:8} {digest}").unwrap();
        }
        for it in instances {
            let ports = serde_json::json!(it.ports);
            let volumes = Vec::from_iter(it.volumes.values().map(|mount| mount.id.as_str()));
            writeln!(text, "  instance {} {} {} {ports} {volumes:?}", it.id, it.name, it.address)
                .unwrap();
        }
    }
    text
}
