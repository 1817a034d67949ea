//! A picture as SVG.

use std::fmt::Write;

use dagre::graph::{Graph, GraphOptions};
use dagre::{EdgeLabel, LayoutOptions, NodeLabel};
use handlebars::html_escape;

use super::picture::{Node, Picture};

/// Layout takes more than quadratic time, and nobody could read a larger picture.
const MOST_PARTS: usize = 1_500;

/// The text is monospaced, so that its size is known without a font.
const CHARACTER: f64 = 7.3;
const LINE: f64 = 16.0;
const MARGIN: f64 = 12.0;

#[derive(Debug, thiserror::Error)]
#[error(
    "this picture has {0} boxes and arrows, and SVG takes {MOST_PARTS}. Use --format dot, or draw the roles"
)]
pub struct TooLarge(usize);

type Point = (f64, f64);

struct Layout {
    centres: Vec<Point>,
    /// Each edge's points, and the centre of its label.
    edges: Vec<(Vec<Point>, Point)>,
}

impl Picture {
    pub fn svg(&self) -> Result<String, TooLarge> {
        let parts = self.nodes.len() + self.edges.len();
        if parts > MOST_PARTS {
            return Err(TooLarge(parts));
        }
        let (layout, mut body, mut extent) = (lay_out(self), String::new(), (0.0, 0.0));
        let mut reach = |x: f64, y: f64| extent = (x.max(extent.0), y.max(extent.1));
        for (edge, (points, (x, y))) in self.edges.iter().zip(&layout.edges) {
            points.iter().for_each(|&(x, y)| reach(x, y));
            let dash = if edge.is_dashed { r#" stroke-dasharray="5 4""# } else { "" };
            let _ = writeln!(
                body,
                r##"<path d="{}" fill="none" stroke="#6b7280" marker-end="url(#arrow)"{dash}/>"##,
                curve(points)
            );
            if !edge.label.is_empty() {
                reach(x + width(&edge.label) / 2.0, *y);
                let label = html_escape(&edge.label);
                let _ = writeln!(
                    body,
                    r##"<text x="{x:.1}" y="{:.1}" fill="#4b5563">{label}</text>"##,
                    y + 4.0
                );
            }
        }
        for (node, &(x, y)) in self.nodes.iter().zip(&layout.centres) {
            let (width, height) = size(node);
            let (left, top, fill) = (x - width / 2.0, y - height / 2.0, node.tone.fill());
            reach(left + width, top + height);
            let _ = writeln!(
                body,
                r##"<rect x="{left:.1}" y="{top:.1}" width="{width:.1}" height="{height:.1}" rx="6" fill="{fill}" stroke="#374151"/>"##
            );
            for (nth, line) in node.lines.iter().enumerate() {
                let (y, weight) =
                    (top + 18.0 + LINE * nth as f64, if nth == 0 { "bold" } else { "normal" });
                let line = html_escape(line);
                let _ = writeln!(
                    body,
                    r#"<text x="{x:.1}" y="{y:.1}" font-weight="{weight}">{line}</text>"#
                );
            }
        }
        let (width, height) = ((extent.0 + MARGIN).ceil(), (extent.1 + MARGIN).ceil());
        Ok(format!(
            r##"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" font-family="monospace" font-size="12" text-anchor="middle" fill="#111827">
<marker id="arrow" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="8" markerHeight="8" orient="auto"><path d="M0 0L8 4L0 8z" fill="#6b7280"/></marker>
<rect width="100%" height="100%" fill="#ffffff"/>
{body}</svg>"##
        ))
    }
}

fn width(text: &str) -> f64 {
    CHARACTER * text.chars().count() as f64
}

fn size(node: &Node) -> Point {
    let widest = node.lines.iter().map(|line| width(line)).fold(0.0, f64::max);
    (widest + 20.0, LINE * node.lines.len() as f64 + 12.0)
}

/// A line through the points, with its corners rounded.
fn curve(points: &[Point]) -> String {
    let mut path = String::new();
    for (nth, &(x, y)) in points.iter().enumerate() {
        let _ = match points.get(nth + 1) {
            _ if nth == 0 => write!(path, "M{x:.1} {y:.1}"),
            Some(next) => {
                write!(path, "Q{x:.1} {y:.1} {:.1} {:.1}", (x + next.0) / 2.0, (y + next.1) / 2.0)
            }
            None => write!(path, "L{x:.1} {y:.1}"),
        };
    }
    path
}

/// The only function that knows the layout library.
fn lay_out(picture: &Picture) -> Layout {
    let mut graph =
        Graph::with_options(GraphOptions { directed: true, multigraph: true, compound: true });
    for (id, node) in picture.nodes.iter().enumerate() {
        let (width, height) = size(node);
        graph.set_node(id.to_string(), Some(NodeLabel { width, height, ..NodeLabel::default() }));
    }
    for edge in &picture.edges {
        let height = if edge.label.is_empty() { 0.0 } else { LINE };
        let label = EdgeLabel { width: width(&edge.label), height, ..EdgeLabel::default() };
        graph.set_edge(edge.from.to_string(), edge.to.to_string(), Some(label), None);
    }
    if !picture.nodes.is_empty() {
        let (marginx, marginy) = (MARGIN, MARGIN);
        let options = LayoutOptions {
            marginx,
            marginy,
            nodesep: 24.0,
            ranksep: 32.0,
            ..LayoutOptions::default()
        };
        dagre::layout(&mut graph, Some(options));
    }

    let centre =
        |id: usize| graph.node(&id.to_string()).and_then(|it| it.x.zip(it.y)).unwrap_or_default();
    let route = |edge: &super::picture::Edge| {
        let placed = graph.edge(&edge.from.to_string(), &edge.to.to_string(), None)?;
        Some((
            placed.points.iter().map(|it| (it.x, it.y)).collect(),
            placed.x.zip(placed.y).unwrap_or_default(),
        ))
    };
    Layout {
        centres: (0..picture.nodes.len()).map(centre).collect(),
        edges: picture.edges.iter().map(|edge| route(edge).unwrap_or_default()).collect(),
    }
}
