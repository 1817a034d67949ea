//! Access to the tools and files that `tests/run` sets up for tests that need more than Rust and
//! python3.

use std::path::PathBuf;

/// A file in the folder that `tests/run` shares with all the tests of one run.
pub fn path(name: &str) -> PathBuf {
    let folder =
        std::env::var_os("ANCOR_TEST_RUN").expect("this test runs only through `tests/run`");
    PathBuf::from(folder).join(name)
}

/// The path of a program in a Python virtual environment, which is named as in
/// `tests/harness/suites.sh`.
pub fn python_tool(environment: &str, program: &str) -> String {
    path(&format!("{environment}/bin/{program}")).to_str().unwrap().into()
}

/// Whether this run includes the extended tests. A test's extended part reuses the deployment of
/// its main part, so that `tests/run --all` need not deploy twice.
pub fn is_extended() -> bool {
    path("extended").exists()
}
