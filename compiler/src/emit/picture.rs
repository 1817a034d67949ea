//! Draws roles, instances or a plan as boxes and arrows, and renders them as DOT or Mermaid.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use foldhash::HashMap;

use crate::blueprint::Link;
use crate::plan::{Action, Plan};
use crate::system::{Stage, SystemModel};
use crate::target::{Target, public_name};

#[derive(Default)]
pub struct Picture {
    pub(super) nodes: Vec<Node>,
    pub(super) edges: Vec<Edge>,
}

pub(super) struct Node {
    pub lines: Vec<String>,
    pub tone: Tone,
}

pub(super) struct Edge {
    pub from: usize,
    pub to: usize,
    pub label: String,
    pub is_dashed: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Tone {
    Plain,
    Public,
    New,
    Changing,
    Leaving,
    Muted,
}

impl Tone {
    pub fn fill(self) -> &'static str {
        match self {
            Tone::Plain => "#ffffff",
            Tone::Public => "#dbeafe",
            Tone::New => "#dcfce7",
            Tone::Changing => "#fef3c7",
            Tone::Leaving => "#fee2e2",
            Tone::Muted => "#e5e7eb",
        }
    }
}

impl Picture {
    /// An arrow leads from an importer to the role that it imports.
    pub fn of_roles(target: &Target) -> Self {
        let (mut picture, roles) = (Self::default(), &target.blueprint.roles);
        let has_sites = target.networks.len() > 1;
        for (name, role) in roles {
            let mut lines = vec![format!("{name} × {}", target.count_of(name))];
            lines.extend(role.build.version.as_ref().map(|version| format!("version {version}")));
            let sites: Vec<_> = role.sites.iter().map(|site| site.as_str()).collect();
            lines.extend(has_sites.then(|| format!("at {}", sites.join(", "))));
            lines.extend(role.is_public.then(|| "public".into()));
            picture.node(lines, if role.is_public { Tone::Public } else { Tone::Plain });
        }
        let at: HashMap<_, _> = roles.keys().zip(0..).collect();
        for (importer, role) in roles.values().enumerate() {
            for (exporter, link) in &role.role_config.imports {
                picture.import(importer, at[exporter], link);
            }
            for (exporter, channels) in &role.observes {
                let link = Link { channels: channels.clone(), weak: true, tls: Default::default() };
                picture.import(importer, at[exporter], &link);
            }
        }
        picture
    }

    /// Arrows pass through one box per imported role, to avoid an arrow for each pair of instances.
    pub fn of_instances(model: &SystemModel, target: &Target) -> Self {
        let (mut picture, mut hubs, mut members) = (Self::default(), BTreeMap::new(), Vec::new());
        for instance in model.by_role().into_values().flatten() {
            let it = &instance.placement;
            let mut lines = vec![it.name.clone(), format!("{} at {}", it.address, it.site)];
            lines.extend(
                it.public_address.map(|address| format!("public at {}", public_name(address))),
            );
            let (tone, state) = match instance.stage() {
                Stage::Error => (Tone::Leaving, Some("failed")),
                _ if instance.leaving => (Tone::Leaving, Some("leaving")),
                Stage::Deploy if it.public_address.is_some() => (Tone::Public, None),
                Stage::Deploy => (Tone::Plain, None),
                _ => (Tone::New, Some("not ready yet")),
            };
            lines.extend(state.map(String::from));
            let node = picture.node(lines, tone);
            members.push((node, &it.role));
            let has =
                instance.published.as_ref().map(|config| &model.role_configs[&config.role_config]);
            let role_config =
                has.or(target.blueprint.roles.get(&it.role).map(|role| &role.role_config));
            for (role, link) in role_config.iter().flat_map(|it| &it.imports) {
                let hub = hubs
                    .entry(role)
                    .or_insert_with(|| picture.node(vec![role.to_string()], Tone::Muted));
                picture.import(node, *hub, link);
            }
        }
        for (member, role) in members {
            hubs.get(role).into_iter().for_each(|&hub| picture.arrow(hub, member));
        }
        picture
    }

    /// Arrows lead from a step to the steps that wait for it. `model` must have adopted the target.
    pub fn of_plan(model: &SystemModel, plan: &Plan) -> Self {
        let mut picture = Self::default();
        for step in &plan.steps {
            let instance = step.action.instance().and_then(|id| model.instances.get(id));
            let subject = match &step.action {
                Action::CreateNetwork { site, .. } | Action::RemoveNetwork { site, .. } => {
                    Some(site.to_string())
                }
                action => action.role().map(ToString::to_string),
            };
            let tone = match instance {
                Some(it) if it.leaving => Tone::Leaving,
                Some(it) if it.has_served => Tone::Changing,
                Some(_) => Tone::New,
                None if step.action.has_effect() => Tone::Plain,
                None => Tone::Muted,
            };
            let subject = instance.map(|it| it.placement.name.clone()).or(subject);
            let node = picture
                .node([step.action.kind().into()].into_iter().chain(subject).collect(), tone);
            step.after.iter().for_each(|&earlier| picture.arrow(earlier, node));
        }
        picture
    }

    fn node(&mut self, lines: Vec<String>, tone: Tone) -> usize {
        // No format here can hold a control character.
        let lines = lines.iter().map(|line| line.replace(char::is_control, " ")).collect();
        self.nodes.push(Node { lines, tone });
        self.nodes.len() - 1
    }

    fn arrow(&mut self, from: usize, to: usize) {
        self.edges.push(Edge { from, to, label: String::new(), is_dashed: false });
    }

    fn import(&mut self, from: usize, to: usize, link: &Link) {
        let label = link.channels.iter().map(|it| it.as_str()).collect::<Vec<_>>().join(", ");
        self.edges.push(Edge { from, to, label, is_dashed: link.weak });
    }

    pub fn dot(&self) -> String {
        let escaped =
            |text: &String| text.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;");
        let mut out = String::from("digraph ancor {\n");
        out += "  node [shape=box, style=\"rounded,filled\", fontname=\"sans-serif\"];\n";
        for (id, Node { lines, tone }) in self.nodes.iter().enumerate() {
            let label = lines.iter().map(escaped).collect::<Vec<_>>().join("\\n");
            let _ = writeln!(out, "  n{id} [label=\"{label}\", fillcolor=\"{}\"];", tone.fill());
        }
        for Edge { from, to, label, is_dashed } in &self.edges {
            let style = if *is_dashed { "dashed" } else { "solid" };
            let _ =
                writeln!(out, "  n{from} -> n{to} [label=\"{}\", style={style}];", escaped(label));
        }
        out + "}"
    }

    pub fn mermaid(&self) -> String {
        let escaped = |text: &String| -> String {
            let is_plain = |c: char| c.is_alphanumeric() || " _-.,×".contains(c);
            text.chars()
                .map(|c| if is_plain(c) { c.into() } else { format!("#{};", u32::from(c)) })
                .collect()
        };
        let mut out = "flowchart TD".to_owned();
        for (id, Node { lines, tone }) in self.nodes.iter().enumerate() {
            let label = lines.iter().map(escaped).collect::<Vec<_>>().join("<br>");
            let _ = write!(out, "\n  n{id}(\"{label}\"):::t{}", *tone as u8);
        }
        for Edge { from, to, label, is_dashed } in &self.edges {
            let label =
                if label.is_empty() { String::new() } else { format!("|\"{}\"|", escaped(label)) };
            let _ =
                write!(out, "\n  n{from} {}{label} n{to}", if *is_dashed { "-.->" } else { "-->" });
        }
        for tone in self.nodes.iter().map(|node| node.tone).collect::<BTreeSet<_>>() {
            let _ = write!(out, "\n  classDef t{} fill:{},color:#111827", tone as u8, tone.fill());
        }
        out
    }
}
