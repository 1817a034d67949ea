//! Parses a spec's `constraints`, which have this grammar:
//!
//! ```text
//! constraint = comparison | "if" comparison "then" comparison
//! comparison = sum (">=" | "<=" | ">" | "<" | "==" | "!=") sum
//! sum        = term (("+" | "-") term)*
//! term       = NUMBER | [NUMBER "*"] ("ready" | "instances") "(" (ROLE | "*") ["@" SITE] ")"
//!            | [NUMBER "*"] "majority" "(" ROLE ")"
//! ```

use std::collections::BTreeMap;
use std::ops::Range;

use super::role::Draft;
use crate::constraint::{Clause, Constraint, Measure, Sum, Term};
use crate::diagnostic::{Span, suggest};
use crate::name::SiteName;
use crate::requirement::MAX_INSTANCES;
use crate::yaml::{Entry, Reader};

const EXAMPLE: &str = "write it like `ready(app) >= 2`, `instances(*@east) <= 12` or \
                       `if ready(app) > 0 then ready(db) >= 1`";

/// With each number at most [`MAX_INSTANCES`], this keeps every sum within 64 bits.
const MAX_TERMS: usize = 10_000;

/// Returns the constraints sorted by text, and adds the sites that they name to `sites`.
pub(super) fn read_all<'a>(
    reader: &mut Reader<'a>,
    constraints: Option<&Entry<'a>>,
    drafts: &[Draft],
    sites: &mut BTreeMap<SiteName, Span>,
) -> Vec<(Constraint, Span)> {
    let mut read = Vec::new();
    for item in constraints.map(|it| reader.items(it)).unwrap_or_default() {
        let Some(text) = reader.text(&item) else { continue };
        let whole = item.span();
        let written = reader.source().text().get(whole.start..whole.end);
        let start = written.and_then(|it| it.find(text)).map(|at| whole.start + at);
        // If the text has escapes or folded lines, errors point to the whole constraint.
        let span = |part: &Range<usize>| {
            start.map_or(whole, |at| Span { start: at + part.start, end: at + part.end })
        };

        let mut parser = Parser { text, at: 0, roles: Vec::new(), sites: Vec::new() };
        let clauses = match parser.constraint() {
            Ok(clauses) => clauses,
            Err(ParseError { place, message, help }) => {
                reader.error("bad-constraint", span(&place), message).with_help(help);
                continue;
            }
        };
        for role in &parser.roles {
            super::link::find_role(reader, drafts, &text[role.clone()], span(role));
        }
        for site in &parser.sites {
            sites.entry(text[site.clone()].into()).or_insert(span(site));
        }
        let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
        read.push((Constraint { text, clauses }, whole));
    }
    read.sort_by(|a, b| a.0.text.cmp(&b.0.text));
    read.dedup_by(|a, b| a.0.text == b.0.text);
    read
}

struct Parser<'a> {
    text: &'a str,
    at: usize,
    roles: Vec<Range<usize>>,
    sites: Vec<Range<usize>>,
}

struct ParseError {
    place: Range<usize>,
    message: String,
    help: String,
}

#[derive(Clone, Copy)]
enum Relation {
    AtLeast,
    AtMost,
    Above,
    Below,
    Equal,
    Unequal,
}

const RELATIONS: [(&str, Relation); 9] = [
    (">=", Relation::AtLeast),
    ("≥", Relation::AtLeast),
    ("<=", Relation::AtMost),
    ("≤", Relation::AtMost),
    ("==", Relation::Equal),
    ("!=", Relation::Unequal),
    (">", Relation::Above),
    ("<", Relation::Below),
    ("=", Relation::Equal),
];

impl Parser<'_> {
    fn constraint(&mut self) -> Result<Vec<Clause>, ParseError> {
        let mut unless = vec![Vec::new()];
        if self.take_word("if") {
            let (difference, relation) = self.comparison()?;
            unless = clauses(difference, relation.opposite());
            if !self.take_word("then") {
                return Err(self.expected("`then`"));
            }
        }
        let (difference, relation) = self.comparison()?;
        if !self.skip_spaces().is_empty() {
            let help = "write each condition as a separate item of `constraints`".into();
            return Err(ParseError { help, ..self.expected("the end") });
        }
        let consequences = clauses(difference, relation);
        let either = |consequence: &Clause| {
            unless.iter().map(|unless| [&unless[..], consequence].concat()).collect::<Vec<_>>()
        };
        Ok(consequences.iter().flat_map(either).collect())
    }

    /// Returns the left side minus the right side, and how that difference must compare with zero.
    fn comparison(&mut self) -> Result<(Sum, Relation), ParseError> {
        self.skip_spaces();
        let (start, mut difference) = (self.at, Sum::default());
        self.sum(1, &mut difference)?;
        let found = RELATIONS.iter().find(|(symbol, _)| self.take(symbol));
        let &(_, relation) = found.ok_or_else(|| self.expected("`>=`, `<=`, `>`, `<` or `==`"))?;
        self.sum(-1, &mut difference)?;
        if difference.terms.is_empty() {
            let message = "this comparison has no `ready(...)` or `instances(...)`".into();
            return Err(ParseError { place: start..self.at, message, help: EXAMPLE.into() });
        }
        Ok((difference, relation))
    }

    fn sum(&mut self, side: i64, into: &mut Sum) -> Result<(), ParseError> {
        let mut sign = side;
        for _ in 0..MAX_TERMS {
            match self.number()? {
                Some(number) if !self.take("*") => into.constant += sign * number,
                number if self.take_word("majority") => {
                    self.require("(")?;
                    let role = self.name("a role")?;
                    self.require(")")?;
                    into.majorities
                        .push((sign * number.unwrap_or(1), self.text[role.clone()].into()));
                    self.roles.push(role);
                }
                number => into.terms.push(self.count(sign * number.unwrap_or(1))?),
            }
            sign = if self.take("+") {
                side
            } else if self.take("-") {
                -side
            } else {
                return Ok(());
            };
        }
        Err(self.expected(&format!("at most {MAX_TERMS} terms")))
    }

    fn number(&mut self) -> Result<Option<i64>, ParseError> {
        let digits = self.take_while(|c| c.is_ascii_digit());
        if digits.is_empty() {
            return Ok(None);
        }
        let number =
            self.text[digits.clone()].parse::<u32>().ok().filter(|it| *it <= MAX_INSTANCES);
        if number.is_none() || self.text[self.at..].starts_with(['.', ',', '%']) {
            let message = "this number cannot be used".into();
            let help = format!("use a whole number up to {MAX_INSTANCES}");
            return Err(ParseError { place: digits, message, help });
        }
        Ok(number.map(i64::from))
    }

    fn count(&mut self, weight: i64) -> Result<Term, ParseError> {
        let word = self.take_while(|c| c.is_alphabetic() || c == '_');
        let measure = match &self.text[word.clone()] {
            "ready" => Measure::Ready,
            "instances" => Measure::Instances,
            "" => return Err(self.expected("a number, `ready(ROLE)` or `instances(ROLE)`")),
            other => {
                let message = format!("a constraint cannot count `{other}`");
                let help = suggest(other, ["ready", "instances", "majority"]);
                return Err(ParseError { place: word, message, help });
            }
        };
        self.require("(")?;
        let role = if self.take("*") { None } else { Some(self.name("a role, or `*`")?) };
        let site = if self.take("@") { Some(self.name("a site")?) } else { None };
        self.require(")")?;
        self.roles.extend(role.clone());
        self.sites.extend(site.clone());
        let (role, site) = (role.map(|it| &self.text[it]), site.map(|it| &self.text[it]));
        Ok(Term { weight, measure, role: role.map(Into::into), site: site.map(Into::into) })
    }

    fn name(&mut self, what: &str) -> Result<Range<usize>, ParseError> {
        let name = self.take_while(|c| c.is_alphanumeric() || "_-.".contains(c));
        if name.is_empty() { Err(self.expected(what)) } else { Ok(name) }
    }

    /// Skips whitespace, and returns the remaining text.
    fn skip_spaces(&mut self) -> &str {
        self.at = self.text.len() - self.text[self.at..].trim_start().len();
        &self.text[self.at..]
    }

    fn take_while(&mut self, belongs: impl Fn(char) -> bool) -> Range<usize> {
        let rest = self.skip_spaces();
        let length = rest.find(|c| !belongs(c)).unwrap_or(rest.len());
        self.at += length;
        self.at - length..self.at
    }

    fn take(&mut self, symbol: &str) -> bool {
        let found = self.skip_spaces().starts_with(symbol);
        self.at += if found { symbol.len() } else { 0 };
        found
    }

    fn take_word(&mut self, word: &str) -> bool {
        self.skip_spaces().split(|c: char| !c.is_alphabetic()).next() == Some(word)
            && self.take(word)
    }

    fn require(&mut self, symbol: &str) -> Result<(), ParseError> {
        if self.take(symbol) { Ok(()) } else { Err(self.expected(&format!("`{symbol}`"))) }
    }

    fn expected(&mut self, what: &str) -> ParseError {
        let next = self.skip_spaces().split_whitespace().next().unwrap_or_default().to_owned();
        let found = if next.is_empty() { "nothing".into() } else { format!("`{next}`") };
        let message = format!("expected {what} in this constraint, but found {found}");
        ParseError { place: self.at..self.at + next.len(), message, help: EXAMPLE.into() }
    }
}

impl Relation {
    fn opposite(self) -> Self {
        match self {
            Relation::AtLeast => Relation::Below,
            Relation::AtMost => Relation::Above,
            Relation::Above => Relation::AtMost,
            Relation::Below => Relation::AtLeast,
            Relation::Equal => Relation::Unequal,
            Relation::Unequal => Relation::Equal,
        }
    }
}

fn clauses(difference: Sum, relation: Relation) -> Vec<Clause> {
    let sum = |sign: i64, margin: i64| {
        let signed = |term: &Term| Term { weight: sign * term.weight, ..term.clone() };
        let terms = difference.terms.iter().map(signed).collect();
        let majorities = difference.majorities.iter().cloned();
        let majorities = majorities.map(|(weight, role)| (sign * weight, role)).collect();
        Sum { constant: sign * difference.constant - margin, terms, majorities }
    };
    match relation {
        Relation::AtLeast => vec![vec![sum(1, 0)]],
        Relation::AtMost => vec![vec![sum(-1, 0)]],
        Relation::Above => vec![vec![sum(1, 1)]],
        Relation::Below => vec![vec![sum(-1, 1)]],
        Relation::Equal => vec![vec![sum(1, 0)], vec![sum(-1, 0)]],
        Relation::Unequal => vec![vec![sum(1, 1), sum(-1, 1)]],
    }
}
