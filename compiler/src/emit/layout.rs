//! Positions boxes and arrows. This is the only module that uses the layout library.

use std::fmt::Write;

use dagre::graph::{Graph, GraphOptions};
use dagre::{EdgeLabel, LayoutOptions, NodeLabel};

const MARGIN: f64 = 12.0;

pub type Point = (f64, f64);

pub struct Layout {
    pub centres: Vec<Point>,
    pub routes: Vec<Route>,
    /// The size of the whole picture, including the margin.
    pub size: Point,
}

pub struct Route {
    /// SVG path data.
    pub path: String,
    /// The centre of the label.
    pub label: Point,
}

impl Layout {
    /// Takes each box's size, and for each arrow the boxes at its ends and its label's size.
    pub fn new(
        boxes: impl IntoIterator<Item = Point>,
        arrows: impl IntoIterator<Item = (usize, usize, Point)>,
    ) -> Self {
        let (boxes, arrows) = (Vec::from_iter(boxes), Vec::from_iter(arrows));
        let mut graph =
            Graph::with_options(GraphOptions { directed: true, multigraph: true, compound: true });
        for (id, &(width, height)) in boxes.iter().enumerate() {
            let label = NodeLabel { width, height, ..NodeLabel::default() };
            graph.set_node(id.to_string(), Some(label));
        }
        for &(from, to, (width, height)) in &arrows {
            let label = EdgeLabel { width, height, ..EdgeLabel::default() };
            graph.set_edge(from.to_string(), to.to_string(), Some(label), None);
        }
        if !boxes.is_empty() {
            let (marginx, marginy, nodesep, ranksep) = (MARGIN, MARGIN, 24.0, 32.0);
            let options =
                LayoutOptions { marginx, marginy, nodesep, ranksep, ..LayoutOptions::default() };
            dagre::layout(&mut graph, Some(options));
        }

        let (mut centres, mut routes, mut extent) = (Vec::new(), Vec::new(), (0.0, 0.0));
        let mut reach = |x: f64, y: f64| extent = (x.max(extent.0), y.max(extent.1));
        for (id, (width, height)) in boxes.into_iter().enumerate() {
            let (x, y) =
                graph.node(&id.to_string()).and_then(|it| it.x.zip(it.y)).unwrap_or_default();
            reach(x + width / 2.0, y + height / 2.0);
            centres.push((x, y));
        }
        for (from, to, (width, _)) in arrows {
            let placed = graph.edge(&from.to_string(), &to.to_string(), None);
            let points: Vec<_> =
                placed.iter().flat_map(|it| &it.points).map(|it| (it.x, it.y)).collect();
            let label = placed.and_then(|it| it.x.zip(it.y)).unwrap_or_default();
            points.iter().for_each(|&(x, y)| reach(x, y));
            reach(label.0 + width / 2.0, label.1);
            routes.push(Route { path: curve(&points), label });
        }
        Self { centres, routes, size: ((extent.0 + MARGIN).ceil(), (extent.1 + MARGIN).ceil()) }
    }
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
