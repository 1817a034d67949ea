use ancor_compiler::bundle::{Bundle, File};
use ancor_compiler::puppet::manifest_of;

#[test]
fn a_class_is_looked_for_where_puppet_would_look() {
    let files = [
        ("role/manifests/web.pp", "class role::web {} class role::web::inner {}"),
        ("role/manifests/init.pp", "class role {}"),
        (".environment/manifests/site.pp", "class legacy {}"),
    ];
    let code: Bundle = files.into_iter().map(|(path, text)| (path, File::new(text))).collect();
    for (class, manifest) in [
        ("role::web", Some("role/manifests/web.pp")),
        ("role::web::inner", Some("role/manifests/web.pp")),
        ("role", Some("role/manifests/init.pp")),
        ("legacy", Some(".environment/manifests/site.pp")),
        ("role::db", None),
    ] {
        assert_eq!(manifest_of(&code, class).as_deref(), manifest, "{class}");
    }
}
