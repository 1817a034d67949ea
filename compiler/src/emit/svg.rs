//! Renders a picture as SVG.

use std::fmt::Write;

use handlebars::html_escape;

use super::layout::{Layout, Point, Route};
use super::picture::{Edge, Node, Picture};

/// Layout takes more than quadratic time, and nobody could read a larger picture.
const MAX_PARTS: usize = 1_500;

/// The text is monospaced, so that its size is known without a font.
const CHARACTER_WIDTH: f64 = 7.3;
const LINE_HEIGHT: f64 = 16.0;

#[derive(Debug, thiserror::Error)]
#[error(
    "this picture has {0} boxes and arrows, but the limit for SVG is {MAX_PARTS}. Use --format \
     dot, or draw the roles"
)]
pub struct TooLarge(usize);

impl Picture {
    pub fn svg(&self) -> Result<String, TooLarge> {
        let parts = self.nodes.len() + self.edges.len();
        if parts > MAX_PARTS {
            return Err(TooLarge(parts));
        }
        let arrow = |it: &Edge| {
            let height = if it.label.is_empty() { 0.0 } else { LINE_HEIGHT };
            (it.from, it.to, (width(&it.label), height))
        };
        let layout = Layout::new(self.nodes.iter().map(size), self.edges.iter().map(arrow));
        let mut body = String::new();
        for (edge, Route { path, label: (x, y) }) in self.edges.iter().zip(&layout.routes) {
            let dash = if edge.is_dashed { r#" stroke-dasharray="5 4""# } else { "" };
            let _ = writeln!(
                body,
                r##"<path d="{path}" fill="none" stroke="#6b7280" marker-end="url(#arrow)"{dash}/>"##
            );
            if !edge.label.is_empty() {
                let (label, y) = (html_escape(&edge.label), y + 4.0);
                let _ = writeln!(
                    body,
                    r##"<text x="{x:.1}" y="{y:.1}" fill="#4b5563">{label}</text>"##
                );
            }
        }
        for (node, &(x, y)) in self.nodes.iter().zip(&layout.centres) {
            let (width, height) = size(node);
            let (left, top, fill) = (x - width / 2.0, y - height / 2.0, node.tone.fill());
            let _ = writeln!(
                body,
                r##"<rect x="{left:.1}" y="{top:.1}" width="{width:.1}" height="{height:.1}" rx="6" fill="{fill}" stroke="#374151"/>"##
            );
            for (nth, line) in node.lines.iter().enumerate() {
                let y = top + 18.0 + LINE_HEIGHT * nth as f64;
                let weight = if nth == 0 { "bold" } else { "normal" };
                let line = html_escape(line);
                let _ = writeln!(
                    body,
                    r#"<text x="{x:.1}" y="{y:.1}" font-weight="{weight}">{line}</text>"#
                );
            }
        }
        let (width, height) = layout.size;
        Ok(format!(
            r##"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" font-family="monospace" font-size="12" text-anchor="middle" fill="#111827">
<marker id="arrow" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="8" markerHeight="8" orient="auto"><path d="M0 0L8 4L0 8z" fill="#6b7280"/></marker>
<rect width="100%" height="100%" fill="#ffffff"/>
{body}</svg>"##
        ))
    }
}

fn width(text: &str) -> f64 {
    CHARACTER_WIDTH * text.chars().count() as f64
}

fn size(node: &Node) -> Point {
    let widest = node.lines.iter().map(|line| width(line)).fold(0.0, f64::max);
    (widest + 20.0, LINE_HEIGHT * node.lines.len() as f64 + 12.0)
}
