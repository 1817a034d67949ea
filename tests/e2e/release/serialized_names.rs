//! The names that serde gives to the fields and variants of every type in the product.
//!
//! Fixtures and sample output have only the names that one run happens to use. This list comes from the
//! source, so it has them all. It leaves the names of the Rust types out, since those may change.

use std::path::Path;

use ancor_conductor::source::folder::{self, Links};
use serde_derive_internals::ast::{Container, Data, Field, Variant};
use serde_derive_internals::attr::TagType;
use serde_derive_internals::{Ctxt, Derive};
use syn::visit::{self, Visit};
use syn::{Attribute, DeriveInput, Item, Meta};

use crate::support::CHECKOUT;

#[test]
fn of_every_type() {
    let mut lines = Vec::new();
    for folder in ["compiler", "conductor", "src"] {
        let files =
            folder::read(&Path::new(CHECKOUT).join(folder), Links::Followed, &|_| true).unwrap();
        let is_source = |path: &str| {
            path.ends_with(".rs") && !path.split('/').any(|it| ["tests", "benches"].contains(&it))
        };
        for (_, file) in files.iter().filter(|(path, _)| is_source(path)) {
            lines.extend(describe(str::from_utf8(&file.bytes).unwrap()));
        }
    }
    lines.sort();
    insta::assert_snapshot!(lines.join("\n"));
}

#[test]
fn only_a_change_to_the_json_changes_the_list() {
    let of = |fields: &str| describe(&format!("#[derive(Serialize)] struct Any {{ {fields} }}"));
    let before = of("told: u8, sight: u8");
    assert_eq!(before, ["{ told, sight }"]);
    assert_eq!(
        of(r#"#[serde(rename = "told")] sent: u8, sight: u8, #[serde(skip)] new: u8"#),
        before
    );
    for changed in [
        "sent: u8, sight: u8",
        "sight: u8, told: u8",
        r#"told: u8, #[serde(skip_serializing_if = "is_zero")] sight: u8"#,
    ] {
        assert_ne!(of(changed), before, "{changed}");
    }
    let tagged = r#"fn any() {
        #[derive(Deserialize)] #[serde(tag = "kind", rename_all = "snake_case")]
        enum Any { SetAside, Scale { role: String } }
    }"#;
    assert_eq!(describe(tagged), ["kind: set_aside | scale { role }"]);
}

/// A line for each type in a source file that derives `Serialize` or `Deserialize`.
fn describe(source: &str) -> Vec<String> {
    let mut finder = Finder::default();
    finder.visit_file(&syn::parse_file(source).unwrap());
    finder.types.iter().map(describe_type).filter(|line| !line.is_empty()).collect()
}

#[derive(Default)]
struct Finder {
    types: Vec<DeriveInput>,
}

impl Visit<'_> for Finder {
    fn visit_item(&mut self, item: &Item) {
        let derives = |attributes| has(attributes, "derive", &["Serialize", "Deserialize"]);
        match item {
            Item::Mod(it) if has(&it.attrs, "cfg", &["test"]) => {}
            Item::Struct(it) if derives(&it.attrs) => self.types.push(it.clone().into()),
            Item::Enum(it) if derives(&it.attrs) => self.types.push(it.clone().into()),
            _ => visit::visit_item(self, item),
        }
    }
}

/// Whether there is an attribute like `#[name(..., word, ...)]`.
fn has(attributes: &[Attribute], name: &str, words: &[&str]) -> bool {
    attributes.iter().any(|attribute| match &attribute.meta {
        Meta::List(list) if list.path.is_ident(name) => {
            list.tokens.clone().into_iter().any(|token| words.contains(&token.to_string().as_str()))
        }
        _ => false,
    })
}

fn describe_type(input: &DeriveInput) -> String {
    let context = Ctxt::new();
    let container = Container::from_ast(&context, input, Derive::Serialize, &input.ident).unwrap();
    context.check().unwrap();
    let tag = match container.attrs.tag() {
        TagType::External => String::new(),
        TagType::Internal { tag } => format!("{tag}: "),
        TagType::Adjacent { tag, content } => format!("{tag}, {content}: "),
        TagType::None => "untagged: ".into(),
    };
    let describe_variant = |variant: &Variant| {
        let is_named = !matches!(container.attrs.tag(), TagType::None);
        let name = if is_named { &variant.attrs.name().serialize_name().value } else { "" };
        format!("{name} {}", describe_fields(&variant.fields)).trim().to_owned()
    };
    tag + &match &container.data {
        Data::Struct(_, fields) => describe_fields(fields),
        Data::Enum(variants) => Vec::from_iter(variants.iter().map(describe_variant)).join(" | "),
    }
}

/// In their order, with `?` after one that can be left out. Digests depend on both. `..` stands for the
/// fields of a flattened type.
fn describe_fields(fields: &[Field]) -> String {
    let named = fields.iter().filter(|it| it.original.ident.is_some());
    let names = named.filter(|it| !it.attrs.skip_serializing()).map(|Field { attrs, .. }| {
        let name = if attrs.flatten() { ".." } else { &attrs.name().serialize_name().value };
        format!("{name}{}", if attrs.skip_serializing_if().is_some() { "?" } else { "" })
    });
    match Vec::from_iter(names) {
        names if names.is_empty() => String::new(),
        names => format!("{{ {} }}", names.join(", ")),
    }
}
