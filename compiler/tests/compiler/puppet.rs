use ancor_compiler::bundle::{Bundle, File};
use ancor_compiler::puppet::{Missing, dependencies};

fn modules(role: &str) -> Bundle {
    let files = [
        ("role/manifests/web.pp", role),
        ("role/manifests/other.pp", "class role::other {}"),
        (
            "profile/manifests/web.pp",
            "class profile::web { $a = epp('profile/web.epp') include ntp }",
        ),
        ("profile/templates/web.epp", ""),
        ("profile/templates/other.epp", ""),
        ("ntp/manifests/init.pp", "class ntp {}"),
        ("ntp/lib/facter/ntp.rb", ""),
    ];
    files.into_iter().map(|(path, text)| (path, File::new(text))).collect()
}

#[test]
fn a_class_depends_on_what_it_names_and_not_on_its_neighbours() {
    let found =
        dependencies(&modules("class role::web { class { 'profile::web': } }"), "role::web");
    let paths: Vec<_> = found.as_ref().unwrap().iter().map(|(path, _)| path).collect();
    let expected = [
        "ntp/lib/facter/ntp.rb",
        "ntp/manifests/init.pp",
        "profile/manifests/web.pp",
        "profile/templates/web.epp",
        "role/manifests/web.pp",
    ];
    assert_eq!(paths, expected);
}

#[test]
fn a_missing_class_is_reported_if_it_is_declared_unconditionally() {
    let missing = dependencies(&modules("class role::web { contain ::profile::wb }"), "role::web");
    let declared_in = Some("role/manifests/web.pp".into());
    assert_eq!(missing, Err(Missing { class: "profile::wb".into(), declared_in }));
}

#[test]
fn classes_in_conditionals_comments_strings_and_heredocs_may_be_missing() {
    let role = "class role::web (Hash $h = {}) {
        if $x { include epel }
        # include a
        /* include b */
        $s = 'it\\'s include c {'
        $t = @(END)
          don't include d
          | END
        file { 'x': require => Package['y'] }
    }";
    assert!(dependencies(&modules(role), "role::web").is_ok());
}
