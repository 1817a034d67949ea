//! Roles as boxes, and the channels between them as arrows. A box has the same size for any count.

use std::collections::{BTreeMap, HashMap};

use ancor_compiler::emit::Layout;
use ancor_compiler::name::RoleName;
use ancor_conductor::query::{Import, InstanceRow, RoleRow};
use serde_json::{Value, json};

use super::tally::{Tally, Tone};
use crate::text::joined;

/// A picture with more roles or arrows would be unreadable.
pub const MAX_ROLES: usize = 30;
const MAX_ARROWS: usize = 120;

const BOX: (f64, f64) = (196.0, 76.0);
/// A role with up to this many instances shows a square for each. A larger role shows a bar.
const MAX_SQUARES: usize = 12;
const CHARACTER_WIDTH: f64 = 6.7;

pub type Members<'a> = BTreeMap<&'a RoleName, Vec<&'a InstanceRow>>;

pub fn by_role(instances: &[InstanceRow]) -> Members<'_> {
    let mut members = Members::new();
    instances.iter().for_each(|it| members.entry(&it.facts.role).or_default().push(it));
    members
}

/// Returns the data for picture.hbs, or `None` if there are no roles or too many to draw.
pub fn draw(roles: &[&RoleRow], imports: &[Import], members: &Members) -> Option<Value> {
    let at: HashMap<_, _> = roles.iter().map(|it| &it.slug).zip(0..).collect();
    let arrow = |it: &Import| {
        let label = truncate(&joined(&it.channels), 24);
        Some((*at.get(it.importer)?, *at.get(it.exporter)?, label, it.is_weak))
    };
    let arrows: Vec<(usize, usize, _, _)> = imports.iter().filter_map(arrow).collect();
    if !(1..=MAX_ROLES).contains(&roles.len()) || arrows.len() > MAX_ARROWS {
        return None;
    }
    let sized =
        arrows.iter().map(|it| (it.0, it.1, (CHARACTER_WIDTH * it.2.chars().count() as f64, 14.0)));
    let layout = Layout::new(roles.iter().map(|_| BOX), sized);

    let boxes = roles.iter().zip(&layout.centres).map(|(role, (x, y))| {
        let own = members.get(&role.slug).map_or(&[][..], Vec::as_slice);
        let tally = Tally::of(own.iter().copied()).view();
        let squares = own.iter().zip(0..).filter(|_| own.len() <= MAX_SQUARES);
        let squares = squares.map(
            |(it, nth)| json!({ "x": 12 + 14 * nth, "tone": Tone::of(it), "name": it.facts.name }),
        );
        json!({
            "x": (x - BOX.0 / 2.0).round(), "y": (y - BOX.1 / 2.0).round(), "slug": role.slug,
            "is_public": role.is_public,
            "name": truncate(role.slug.as_str(), if role.is_public { 15 } else { 20 }),
            "summary": truncate(tally["text"].as_str().unwrap_or_default(), 27), "tally": tally,
            "squares": Vec::from_iter(squares),
        })
    });
    let arrows = arrows.iter().zip(&layout.routes).map(|((_, _, label, is_weak), route)| {
        let (x, y) = (route.label.0.round(), route.label.1.round() + 4.0);
        json!({ "path": route.path, "label": label, "is_weak": is_weak, "x": x, "y": y })
    });
    let (boxes, arrows) = (Vec::from_iter(boxes), Vec::from_iter(arrows));
    let (width, height) = (layout.size.0 as u32, layout.size.1 as u32);
    Some(json!({ "width": width, "height": height, "boxes": boxes, "arrows": arrows }))
}

fn truncate(text: &str, longest: usize) -> String {
    if text.chars().count() <= longest {
        text.into()
    } else {
        text.chars().take(longest - 1).chain(['…']).collect()
    }
}
