//! Tests `cargo install` as users run it, and the shell completions and man pages of the binary.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::Path;

use ancor_conductor::source::folder::{self, Links};

use crate::support::load::get;
use crate::support::{CHECKOUT, Home, assert_has, succeeded};

const NOBODY: u32 = 65534;

#[test]
#[ignore = "compiles the project again"]
fn from_packages_it_runs_the_quick_start_elsewhere_without_root() {
    install(
        r#"cargo package -q --locked --workspace --exclude ancor-fuzz --no-verify
        cd "$SCRATCH" && rm -rf repository && mkdir crates && cd crates
        for package in "$CARGO_TARGET_DIR"/package/*.crate; do
            tar xf "$package"
        done
        for library in ancor-[a-z]*; do
            set -- "$@" --config "patch.crates-io.${library%-"$VERSION"}.path='$PWD/$library'"
        done
        # With the checkout's profile, its build script would take the place of the checkout's.
        install --path "ancor-$VERSION" --config profile.dev.package.ancor.codegen-units=16 "$@""#,
    );
}

mod extended {
    #[test]
    #[ignore = "compiles the project again"]
    fn from_git_it_runs_the_quick_start_elsewhere_without_root() {
        super::install(r#"install --git "file://$PWD" ancor"#);
    }
}

/// Runs `script` in a Git repository made from the working tree, deletes the sources, and tests the
/// binary that the script installed.
///
/// The install builds in the checkout's `target`, with the profile and the features of the tests,
/// so that it compiles only the project's own crates. The new binary goes elsewhere, because other
/// tests are running the binary in `target`.
fn install(script: &str) {
    const BEFORE: &str = r#"
        install() {
            cargo install -q --locked --root "$SCRATCH/installed" --profile test --features tokio/test-util \
                --config profile.test.package.ancor-compiler.opt-level=0 "$@"
        }
        git init -q repository && cd repository
        git --work-tree "$CHECKOUT" add -A
        git -c user.name=test -c user.email=test@localhost -c commit.gpgsign=false commit -qm all
        git reset -q --hard"#;
    const AFTER: &str = r#"cd "$SCRATCH" && rm -rf repository crates"#;
    let work = Home::new();
    let shared = Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap();
    let mut shell = work.program("sh");
    shell.args(["-euc", &[BEFORE, script, AFTER].join("\n")]);
    // Cargo and rustup keep their files in the real home.
    shell.env("SCRATCH", work.path("")).env("HOME", std::env::home_dir().unwrap());
    shell.env("CHECKOUT", CHECKOUT).env("VERSION", env!("CARGO_PKG_VERSION"));
    shell.env("CARGO_BUILD_BUILD_DIR", shared).env("CARGO_TARGET_DIR", work.path("target"));
    succeeded(
        shell.env("CARGO_INCREMENTAL", "0").env_remove("RUSTC_WORKSPACE_WRAPPER").output().unwrap(),
    );
    serves_a_new_user(&work.path("installed/bin/ancor"));
}

fn serves_a_new_user(installed: &Path) {
    let (home, own) = (Home::new(), Home::new());
    let is_root = fs::metadata(home.path("")).unwrap().uid() == 0;
    succeeded(home.program("cp").arg(installed).arg("ancor").output().unwrap());
    let run = |line: &str| {
        let mut command = home.program(home.path("ancor").to_str().unwrap());
        if is_root {
            chown(home.path(""), Some(NOBODY), Some(NOBODY)).unwrap();
            command.uid(NOBODY).gid(NOBODY).env("PATH", "/usr/bin:/bin");
        }
        succeeded(command.args(line.split(' ')).output().unwrap())
    };
    for example in ["quickstart", "ecommerce", "puppet-module"] {
        let line = format!("init {example} {example}");
        assert_eq!(run(&line), own.ok(&line));
        let [theirs, ours] =
            [&home, &own].map(|it| folder::read(&it.path(example), Links::Followed, &|_| true));
        assert!(theirs.unwrap() == ours.unwrap(), "{example} lacks a file");
    }
    let printed = run("up quickstart/quickstart.yaml --yes");
    let address = printed.split("http://").nth(1).unwrap().split('/').next().unwrap();
    assert_has(&get(address, "/").unwrap(), &["Guestbook"]);
    run("down --yes");
}

#[test]
#[ignore = "needs man, bash and zsh"]
fn man_shows_the_pages_and_shells_complete_a_command() {
    let home = Home::new();
    home.ok("man --out man/man1");
    let man = |page: &str| {
        let mut command = home.program("man");
        let output = command.args(["--warnings", page]).env("MANPATH", home.path("man")).output();
        let output = output.unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stderr), "");
        succeeded(output)
    };
    assert_has(&man("ancor"), &["ANCOR_HOME", "ancor-environment(1)"]);
    assert_has(&man("ancor-environment-plan"), &["--detailed-exitcode"]);
    assert_eq!(home.ok("man").trim_end(), home.read("man/man1/ancor.1").trim_end());

    for shell in ["bash", "zsh"] {
        home.write(shell, &home.ok(&format!("completions {shell}")));
    }
    let tab = r#". ./bash; COMP_WORDS=(ancor environment ro); COMP_CWORD=2
        _ancor ancor ro environment; echo "${COMPREPLY[@]}""#;
    assert_eq!(succeeded(home.program("bash").args(["-c", tab]).output().unwrap()), "rollback\n");
    succeeded(home.program("zsh").args(["-n", "zsh"]).output().unwrap());
}
