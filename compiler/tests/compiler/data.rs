use ancor_compiler::bundle::{Bundle, File};
use ancor_compiler::emit;
use ancor_compiler::lower::Intent;
use serde_json::{Value, json};

use crate::world::{TIERS, World, data, scale};

#[test]
fn an_instance_sees_its_exports_and_its_imports_members() {
    let spec = TIERS.replace("{ default: { run: lb, reload: hup } }", "{ default: }");
    insta::assert_snapshot!(format!("{:#}", data(&World::deployed(&spec), "lb")));
}

#[test]
fn values_keep_their_type_and_the_implementation_wins_over_the_role() {
    let world = World::deployed(
        "roles:
           a:
             version: 1.10
             data: { no: no, time: 22:22, mode: 0644, n: 1.5, x-frame: deny, id: 123456789012345678901234, who: role }
             implementations: { it: { data: { who: implementation } } }",
    );
    let data = data(&world, "a");
    let keys = ["no", "time", "mode", "n", "x-frame", "id", "who"];
    let expected =
        json!(["no", "22:22", "0644", 1.5, "deny", "123456789012345678901234", "implementation"]);
    assert_eq!(json!(keys.map(|key| &data[key])), expected);
    assert_eq!(data["ancor"]["version"], "1.10");
    assert_eq!(data["classes"], json!(["role::a::it"]));
}

#[test]
fn a_lookup_in_the_middle_of_a_change_never_lists_a_member_that_is_not_ready() {
    let mut world = World::deployed(TIERS);
    let (target, plan) = world.plan(scale("app", 3)).unwrap();
    world.model.adopt(&target);
    let mut sizes = Vec::new();
    for step in &plan.steps {
        world.model.begin(&step.action);
        let members = data(&world, "lb")["imports"]["app"].as_object().unwrap().clone();
        assert!(members.values().all(|member| member["stage"] == "deploy"));
        sizes.push(members.len());
        world.model.finish(&step.action);
    }
    sizes.dedup();
    assert_eq!(sizes, [2, 3]);
}

#[test]
fn a_self_import_lists_the_instance_itself_from_its_first_configure() {
    let mut world = World::deployed(
        "roles:
           peer:
             exports: { x: { type: single_port, protocol: tcp } }
             imports: { peer: x }
             implementations: { it: { run: x, reload: x } }",
    );
    world.apply(Intent::Scale("peer".into(), Some(2)));
    let joiner = &world.model.instances[&world.instances("peer")[1].id];
    let data = emit::instance_data(&world.model, "production", joiner).unwrap();
    assert_eq!(data["ancor"]["generation"], 1);
    assert_eq!(data["imports"]["peer"].as_object().unwrap().len(), 2);
}

#[test]
fn templates_are_strict_unescaped_and_can_quote() {
    let render = |template: &str| {
        let files: Bundle = [("out.hbs", File::new(template))].into_iter().collect();
        let rendered = emit::Folder { files: &files, templates: None }
            .render(&json!({ "text": "<it's \"$x\">" }));
        rendered.map(|it| String::from_utf8(it.get("out").unwrap().bytes.to_vec()).unwrap())
    };
    let quoted = render("{{text}} {{sh text}} {{json text}}").unwrap();
    assert_eq!(quoted, r#"<it's "$x"> '<it'\''s "$x">' "<it's \"$x\">""#);
    for (typo, reason) in [
        ("{{txet}}", "the data has no key `txet`"),
        ("{{sh txet}}", "an argument of `sh` is missing, or the data has no such key"),
        ("{{json txet}}", "an argument of `json` is missing, or the data has no such key"),
    ] {
        let error = render(typo).unwrap_err().to_string();
        assert_eq!(error, format!("the template out.hbs is wrong: line 1: {reason}"));
    }
}

#[test]
fn an_independent_yaml_parser_reads_the_hiera_hierarchy() {
    let files = emit::hiera_for_environment(
        &World::deployed(TIERS).model,
        "production",
        "",
        &[],
        Ok::<_, ()>,
    )
    .unwrap();
    let config: Value = serde_yaml::from_slice(&files.get("hiera.yaml").unwrap().bytes).unwrap();
    assert_eq!(config["version"], 5);
    assert_eq!(files.below("data/nodes").count(), 4);
}

#[test]
fn only_the_expressions_that_use_outputs_are_left_unchecked() {
    let data = json!({ "imports": { "db": { "db-1": { "index": 1 } } } });
    let check = |body: &str| {
        let template = format!("[outputs.file]\n{{{{#each imports.db}}}}{body}{{{{/each}}}}");
        emit::render_without_outputs("agent.conf.hbs", &template, &data)
            .map_err(|it| it.to_string())
    };
    let unknown = "{{outputs.url}}{{sh this.outputs.url}}{{#with outputs}}{{url}}{{/with}}{{json (lookup outputs 'url')}}";
    assert_eq!(check(&format!("{unknown}{{{{index}}}}")).unwrap(), "[outputs.file]\n1");
    let error = check(&format!("{unknown}{{{{indx}}}}")).unwrap_err();
    assert!(error.contains("line 2") && error.contains("indx"), "{error}");
}
