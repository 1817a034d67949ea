//! Every `--help`, and the OpenAPI document.

use crate::support::server::Server;
use crate::support::{Home, help};

#[test]
fn every_help_text() {
    const GLOBAL: &str = "\nGlobal options:\n";
    // Each command repeats the global options, in a short or a long form. Each form is shown once.
    let (mut forms, mut text) = (Vec::new(), String::new());
    for (words, help) in help::of_every_command("--help") {
        let (own, global) = help.split_once(GLOBAL).expect(&help);
        let form = forms.iter().position(|it| it == global).unwrap_or_else(|| {
            forms.push(global.to_owned());
            forms.len() - 1
        });
        let line = [&["ancor".into()], &words[..]].concat().join(" ");
        text += &format!("=== {line} --help\n{own}{GLOBAL}  (form {})\n\n", form + 1);
    }
    for (form, number) in forms.iter().zip(1..) {
        text += &format!("=== Global options, form {number}\n{form}\n");
    }
    insta::assert_snapshot!(text);
}

#[test]
fn the_openapi_document() {
    let home = Home::new();
    let server = Server::start(&home, "--no-supervisor");
    insta::assert_snapshot!(format!("{:#}", server.api.get("/v1/openapi.json")));
}
