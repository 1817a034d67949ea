//! Formats the changes of a plan's Puppet catalogs for the terminal.

use ancor_compiler::plan::{AttributeChange, ChangeAction, ResourceAction, ResourceChange};
use ancor_conductor::plan_report::PlanReport;

use crate::text::{counted, joined};

pub fn render(plan: &PlanReport) -> Vec<String> {
    let mut lines = Vec::new();
    for resources in plan.catalogs.chunk_by(|a, b| a.role == b.role) {
        let role = &resources[0].role;
        let mut instances = plan.changes.iter().filter(|it| it.role == *role);
        if instances.all(|it| matches!(it.action, ChangeAction::Add | ChangeAction::Expose))
            && resources.iter().all(|it| it.action == ResourceAction::Add)
        {
            let count = counted(resources.len(), "resource");
            lines.push(format!("\nCatalog of {role}: {count}, which --json lists."));
            continue;
        }
        lines.push(format!("\nCatalog of {role}:"));
        lines.extend(resources.iter().flat_map(resource_lines).map(|it| printable(&it)));
    }
    lines
}

fn resource_lines(change: &ResourceChange) -> Vec<String> {
    let (sign, effect) = match change.action {
        ResourceAction::Add => ('+', ""),
        ResourceAction::Change => ('~', ""),
        ResourceAction::Remove if change.attributes.is_empty() => ('-', " is no longer managed"),
        ResourceAction::Remove => ('-', " is purged"),
    };
    let place = change.declared_at.as_ref().map(|it| format!("  ({it})")).unwrap_or_default();
    let mut lines = vec![format!("  {sign} {}{effect}{place}", change.resource)];
    for (name, AttributeChange { old, new, diff }) in &change.attributes {
        lines.push(match (old, new) {
            (Some(old), Some(new)) => format!("      {name}: {old} -> {new}"),
            (Some(old), None) => format!("      {name}: {old} -> not set"),
            (None, Some(new)) => format!("      {name}: {new}"),
            (None, None) => format!("      {name}:"),
        });
        lines.extend(
            diff.iter().flat_map(|it| it.split_terminator('\n')).map(|it| format!("        {it}")),
        );
    }
    match (change.refreshes.is_empty(), change.restarts) {
        (true, false) => {}
        (true, true) => lines.push("      This may restart a service.".into()),
        (false, restarts) => {
            let effect = if restarts { ", which restarts a service" } else { "" };
            lines.push(format!("      This refreshes {}{effect}.", joined(&change.refreshes)));
        }
    }
    lines
}

/// A control character in a file could hide other lines of the plan from a reviewer.
fn printable(line: &str) -> String {
    let shown =
        |c: char| if c.is_control() && c != '\t' { c.escape_debug().to_string() } else { c.into() };
    line.chars().map(shown).collect()
}
