//! A plan as text.

use ancor_compiler::plan::{Change, ChangeAction};
use ancor_conductor::operations::PlanReport;

use crate::output::{counted, joined, word};

pub fn render(plan: &PlanReport) -> String {
    let environment = &plan.environment;
    if plan.steps.is_empty() {
        return format!("No instance of {environment} needs to change.");
    }
    let site = plan.site.as_ref().map(|site| format!(", on the site {site}")).unwrap_or_default();
    let mut lines = vec![format!("Plan for {environment}{site}:"), String::new()];

    let width = |cell: &dyn Fn(&Change) -> String| {
        plan.changes.iter().map(|it| cell(it).len()).max().unwrap_or(0)
    };
    let verbs = width(&verb);
    let names = width(&|it| it.instance.clone());
    let addresses = width(&|it| it.ip_address.to_string());
    for change in &plan.changes {
        let Change { instance, ip_address, reason, .. } = change;
        lines.push(format!(
            "  {:verbs$}  {instance:names$}  {ip_address:addresses$}  {reason}",
            verb(change)
        ));
    }
    if plan.changes.is_empty() {
        lines.push("  Only networks and firewalls change.".into());
    }

    let count = |action| plan.changes.iter().filter(|change| change.action == action).count();
    lines.push(format!(
        "\n{} to add, {} to reconfigure, {} to remove, in {} proved safe in any order they can run.",
        count(ChangeAction::Add),
        count(ChangeAction::Reconfigure),
        count(ChangeAction::Remove),
        counted(plan.steps.len(), "step"),
    ));
    let standing = |is_waived| if is_waived { "waived by" } else { "which needs" };
    if !plan.downtime.is_empty() {
        let standing = standing(plan.downtime.iter().all(|role| plan.waivers.allow_downtime(role)));
        lines.push(format!("Downtime, {standing} --allow-downtime: {}", joined(&plan.downtime)));
    }
    if !plan.data_loss.is_empty() {
        let standing = standing(plan.waivers.data_loss);
        lines.push(format!("Data loss, {standing} --allow-data-loss: {}", joined(&plan.data_loss)));
    }
    if plan.waivers.force {
        lines.push("Failures of drain and terminate are waived by --force.".into());
    }
    lines.extend(plan.notes.iter().map(|note| format!("Note: {note}.")));
    lines.join("\n")
}

fn verb(change: &Change) -> String {
    match change.action {
        ChangeAction::Add => "+ add".into(),
        ChangeAction::Remove => "- remove".into(),
        _ if change.restart => "~ restart".into(),
        action => format!("~ {}", word(action)),
    }
}
