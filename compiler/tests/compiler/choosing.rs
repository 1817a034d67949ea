//! Tests how the compiler chooses among a role's implementations.

use ancor_compiler::blueprint::Blueprint;
use ancor_compiler::bundle::File;
use ancor_compiler::resolve::{ResolveContext, Sources, resolve};
use insta::assert_snapshot;

use crate::front_end::describe;
use crate::world::checked;

const SPEC: &str = "
roles:
  app:
    imports: { db: sql }
    implementations:
      php: { run: x, requires: { db: mysql } }
      rails: { run: x, requires: { db: postgres } }
  db:
    exports: { sql: { type: single_port, protocol: tcp } }
    implementations:
      pg: { run: x, provides: [postgres, sql] }
      maria: { profile: role::maria }
  report:
    imports: { db: sql }
    implementations: { any: { run: x, requires: { db: sql } } }
";

fn choose(spec: &str, runs_puppet: bool, live: Option<&Blueprint>) -> Result<Blueprint, String> {
    let mut sources = Sources::default();
    sources.modules.insert("role/manifests/maria.pp", File::new("class role::maria {}"));
    sources.modules.insert("role/manifests/maria.ancor.yaml", File::new("provides: [mysql, sql]"));
    let script_only_sites = (!runs_puppet).then(|| "default".into()).into_iter().collect();
    let resolved = resolve(
        &checked(spec),
        &sources,
        &ResolveContext { script_only_sites, live, ..ResolveContext::stateless() },
    );
    resolved.map(|it| it.blueprint).map_err(|errors| describe(spec, &errors))
}

fn chosen(blueprint: Result<Blueprint, String>) -> Vec<String> {
    blueprint.unwrap().roles.into_values().map(|role| role.implementation).collect()
}

#[test]
fn each_role_gets_the_first_implementation_that_fits_its_site_and_imports() {
    assert_eq!(chosen(choose(SPEC, true, None)), ["php", "maria", "any"]);
    assert_eq!(chosen(choose(SPEC, false, None)), ["rails", "pg", "any"]);
}

#[test]
fn a_deployed_role_keeps_its_implementation_while_that_fits() {
    let live = choose(SPEC, false, None).unwrap();
    assert_eq!(chosen(choose(SPEC, true, Some(&live))), ["rails", "pg", "any"]);
    let strict = SPEC.replace("requires: { db: sql }", "requires: { db: mysql }");
    assert_eq!(chosen(choose(&strict, true, Some(&live))), ["php", "maria", "any"]);
}

#[test]
fn a_conflict_names_only_the_restrictions_that_cause_it() {
    let strict = SPEC.replace("requires: { db: sql }", "requires: { db: mysql }");
    let at_odds = strict.replace("      php: { run: x, requires: { db: mysql } }\n", "");
    let misspelt = SPEC.replace("requires: { db: sql }", "requires: { db: sequel }");
    let errors =
        [choose(&strict, false, None), choose(&at_odds, true, None), choose(&misspelt, true, None)];
    assert_snapshot!(errors.map(Result::unwrap_err).join("\n"));
}
