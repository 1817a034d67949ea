//! What `tests/run` provides for the tests that need more than Rust and python3.

use std::path::PathBuf;

/// A file in the folder that `tests/run` shares with all the tests of one run.
pub fn path(name: &str) -> PathBuf {
    let folder =
        std::env::var_os("ANCOR_TEST_RUN").expect("this test runs only through `tests/run`");
    PathBuf::from(folder).join(name)
}

/// A program of a Python virtual environment, by the name that `tests/harness/suites.sh` has for that.
pub fn python_tool(environment: &str, program: &str) -> String {
    path(&format!("{environment}/bin/{program}")).to_str().unwrap().into()
}

/// Whether this run includes soaks, fleets and repeats. A test that has them goes on with the deployment
/// that its core has made, so that `tests/run --all` need not make a second one.
pub fn is_extended() -> bool {
    path("extended").exists()
}
