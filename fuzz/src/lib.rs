//! Checks what must hold for any input: nothing panics, every diagnostic can be rendered, and the
//! verifier accepts every plan. `fuzz/run` searches for a failing input, and the tests replay each
//! input that it has found.

use ancor_compiler::arml::{self, Values};
use ancor_compiler::diagnostic::Diagnostic;
use ancor_compiler::lower::{Baseline, Intent, Seed, SiteFacts, lower};
use ancor_compiler::plan::Waivers;
use ancor_compiler::requirement::Spec;
use ancor_compiler::resolve::{ResolveContext, Sources, resolve};
use ancor_compiler::system::{Observed, SystemModel};
use ancor_compiler::verify::verify;
use ancor_compiler::{planner, yaml};
use miette::{GraphicalReportHandler, GraphicalTheme};

/// More instances would only make each input slower to check.
const MAX_INSTANCES: u32 = 12;

const ROLES: &str = "roles:
  a: { min: 2, sites: [x, y], imports: { b: it } }
  b: { min: 3, sites: [x], exports: { it: { type: single_port, protocol: tcp } } }
";

/// Checks the bytes as a spec file. Returns whether they led to a verified plan.
pub fn spec(bytes: &[u8]) -> bool {
    let Ok(source) = yaml::decode("spec.yaml", bytes).map_err(|error| show(&error)) else {
        return false;
    };
    let checked = arml::check(&source, &Values { allow_missing: true, ..Values::default() });
    checked.diagnostics.iter().for_each(show);
    assert_eq!(checked.spec.is_none(), checked.diagnostics.iter().any(Diagnostic::is_error));
    let is_small = |it: &Spec| it.roles().iter().map(|it| it.min).sum::<u32>() <= MAX_INSTANCES;
    checked.spec.filter(is_small).and_then(|spec| deploy(&spec)).is_some()
}

/// Checks the bytes as the text of a constraint, in a spec that is otherwise valid.
pub fn constraint(bytes: &[u8]) -> bool {
    let quoted = serde_json::json!(String::from_utf8_lossy(bytes));
    spec(format!("{ROLES}constraints: [{quoted}]").as_bytes())
}

fn deploy(spec: &Spec) -> Option<()> {
    let sources = Sources { trusts_classes: true, ..Sources::default() };
    let resolved = resolve(spec, &sources, &ResolveContext::stateless());
    let resolved = resolved.map_err(|errors| errors.iter().for_each(show)).ok()?;
    resolved.advice.iter().for_each(show);

    let (model, seed) = (&SystemModel::default(), &Seed::default());
    let baseline = Baseline {
        model,
        observed: Observed::NOTHING,
        previous: None,
        committed: None,
        seed,
        revision: 0,
    };
    let sites = SiteFacts::stateless(resolved.blueprint.sites());
    let target = lower(&resolved.blueprint, baseline, &sites, &Intent::Apply).ok()?;
    let plan = planner::plan(model, &target, &Waivers::default());
    let plan = plan.map_err(|error| error.diagnostic(spec).iter().for_each(show)).ok()?;
    assert_eq!(verify(model, &target, &plan).map_err(|it| it.to_string()), Ok(()));
    Some(())
}

fn show(diagnostic: &Diagnostic) {
    for (span, _) in &diagnostic.labels {
        assert!(diagnostic.source.text().get(span.start..span.end).is_some(), "{diagnostic:?}");
    }
    diagnostic.position();
    let handler = GraphicalReportHandler::new_themed(GraphicalTheme::unicode_nocolor());
    let mut text = String::new();
    handler.with_width(100).render_report(&mut text, diagnostic).expect("it can be shown");
    assert!(!text.contains("Failed to read contents"), "{text}");
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn valid_input_leads_to_a_verified_plan() {
        assert!(constraint(b"if ready(a@x) > 0 then ready(b) >= majority(b)"));
        assert!(!constraint(b"ready(c) > 0"));
    }

    #[test]
    fn truncated_specs_and_past_findings_pass_the_checks() {
        let whole = format!("{ROLES}constraints: ['if ready(a@x) > 0 then ready(b) >= 2'] # é");
        let planned = (0..=whole.len()).filter(|&end| spec(&whole.as_bytes()[..end])).count();
        assert!((2..whole.len()).contains(&planned));

        // The folder exists once the fuzzer has run.
        let findings = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/findings"));
        for path in findings.into_iter().flatten().map(|it| it.unwrap().path()) {
            println!("{}", path.display());
            let is_spec = path.file_name().unwrap().to_string_lossy().starts_with("spec-");
            (if is_spec { spec } else { constraint })(&fs::read(path).unwrap());
        }
    }
}
