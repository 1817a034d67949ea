//! Formats a plan for the terminal.

use std::collections::BTreeSet;

use ancor_compiler::plan::{Change, ChangeAction, DataChange, Opening, OpeningState};
use ancor_conductor::plan_report::PlanReport;

use super::catalog_text;
use crate::text::{counted, joined, word};

pub fn render(plan: &PlanReport) -> String {
    let environment = &plan.environment;
    if plan.steps.is_empty() {
        return format!("No instance of {environment} needs to change.{}", notes(plan));
    }
    let sites: BTreeSet<_> = plan.changes.iter().map(|change| change.site.as_str()).collect();
    let place = match sites.len() {
        count if count == 0 || plan.site.is_none() => String::new(),
        1 => format!(", on the site {}", joined(&sites)),
        _ => format!(", on the sites {}", joined(&sites)),
    };
    let mut lines = vec![format!("Plan for {environment}{place}:"), String::new()];

    let address = |it: &Change| match sites.len() {
        1 => it.ip_address.to_string(),
        _ => format!("{} @{}", it.ip_address, it.site),
    };
    let width = |cell: &dyn Fn(&Change) -> String| {
        plan.changes.iter().map(|it| cell(it).len()).max().unwrap_or(0)
    };
    let verbs = width(&verb);
    let names = width(&|it| it.instance.clone());
    let addresses = width(&address);
    for change in &plan.changes {
        let Change { instance, reason, .. } = change;
        let (verb, address) = (verb(change), address(change));
        lines.push(format!("  {verb:verbs$}  {instance:names$}  {address:addresses$}  {reason}"));
    }
    if plan.changes.is_empty() {
        lines.push(match plan.steps.iter().all(|it| it.kind == "observe") {
            true => "  Only observers are updated.".into(),
            false => "  Only networks and firewalls change.".into(),
        });
    }
    if !plan.openings.is_empty() {
        lines.push("\nOpen to the outside:".into());
        lines.extend(plan.openings.iter().map(opening_line));
    }

    for changes in plan.data.chunk_by(|a, b| a.role == b.role) {
        lines.push(format!("\nData of {}:", changes[0].role));
        lines.extend(changes.iter().map(data_line));
    }

    lines.extend(catalog_text::render(plan));

    let count = |action| plan.changes.iter().filter(|change| change.action == action).count();
    let promoted = Some(count(ChangeAction::Promote)).filter(|&it| it > 0);
    let promoted = promoted.map(|it| format!("{it} to promote, ")).unwrap_or_default();
    lines.push(format!(
        "\n{} to add, {promoted}{} to reconfigure, {} to remove, in {} proved safe in any \
         order they can run.",
        count(ChangeAction::Add),
        count(ChangeAction::Reconfigure),
        count(ChangeAction::Remove),
        counted(plan.steps.len(), "step"),
    ));
    let waiver = |is_waived| if is_waived { "waived by" } else { "which needs" };
    if !plan.downtime.is_empty() {
        let waiver = waiver(plan.downtime.iter().all(|role| plan.waivers.allow_downtime(role)));
        lines.push(format!("Downtime, {waiver} --allow-downtime: {}", joined(&plan.downtime)));
    }
    if !plan.data_loss.is_empty() {
        let waiver = waiver(plan.waivers.data_loss);
        lines.push(format!("Data loss, {waiver} --allow-data-loss: {}", joined(&plan.data_loss)));
    }
    if plan.waivers.force {
        lines.push(
            "Failures of leaving instances and of automatic backups are waived by --force.".into(),
        );
    }
    lines.join("\n") + &notes(plan)
}

fn notes(plan: &PlanReport) -> String {
    plan.notes.iter().map(|note| format!("\nNote: {note}.")).collect()
}

fn opening_line(Opening { role, channel, ports, from, state }: &Opening) -> String {
    let sign = match state {
        OpeningState::Opens => '+',
        OpeningState::Stays => ' ',
        OpeningState::Closes => '-',
    };
    let from = if from.prefix_len() == 0 { "anywhere".into() } else { from.to_string() };
    let ports = if ports.len() > 4 { counted(ports.len(), "port") } else { joined(ports) };
    format!("  {sign} {role} {channel} ({ports}) from {from}")
}

fn data_line(DataChange { key, old, new, .. }: &DataChange) -> String {
    let key = key.escape_debug();
    match (old, new) {
        (Some(old), Some(new)) => format!("  ~ {key}: {old} -> {new}"),
        (Some(old), None) => format!("  - {key}: {old}"),
        (None, new) => format!("  + {key}: {}", serde_json::json!(new)),
    }
}

fn verb(change: &Change) -> String {
    match change.action {
        ChangeAction::Add => "+ add".into(),
        ChangeAction::Promote => "^ promote".into(),
        ChangeAction::Remove => "- remove".into(),
        _ if change.restart => "~ restart".into(),
        action => format!("~ {}", word(action)),
    }
}
