//! Access to the labs that `tests/labs/lab.py` starts: SSH hosts, moto and OpenStack.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::Value;

use super::{CHECKOUT, eventually, provided, succeeded};

/// Waits until the lab that `tests/run` started for all tests is ready, and returns its
/// description.
pub fn shared(name: &str) -> Value {
    let (path, mut printed) = (provided::path(&format!("{name}.json")), String::new());
    eventually(|| {
        printed = fs::read_to_string(&path).unwrap_or_default();
        printed.ends_with('\n')
    });
    serde_json::from_str(&printed).unwrap_or_else(|_| panic!("the lab `{name}` has ended"))
}

/// A lab for a single test. The lab is removed when this value is dropped or the test's process
/// ends.
pub struct Lab {
    child: Child,
    answers: BufReader<ChildStdout>,
    pub facts: Value,
}

impl Lab {
    pub fn start(python: &str, arguments: &[&str]) -> Self {
        let mut command = Command::new(python);
        command
            .arg(format!("{CHECKOUT}/tests/labs/lab.py"))
            .args(arguments)
            .env("AWS_EC2_METADATA_DISABLED", "true");
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let answers = BufReader::new(child.stdout.take().unwrap());
        let mut lab = Self { child, answers, facts: Value::Null };
        lab.facts = lab.answer();
        lab
    }

    pub fn fact(&self, key: &str) -> &str {
        self.facts[key].as_str().unwrap()
    }

    pub fn tell(&mut self, line: &str) {
        writeln!(self.child.stdin.as_mut().unwrap(), "{line}").unwrap();
        self.answer();
    }

    fn answer(&mut self) -> Value {
        let mut line = String::new();
        self.answers.read_line(&mut line).unwrap();
        serde_json::from_str(&line).expect("the lab failed; `tests/run` installs what it needs")
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        drop(self.child.stdin.take());
        self.child.wait().unwrap();
    }
}

/// Runs a shell line directly in a container, bypassing ancor.
#[track_caller]
pub fn inside(container: &str, line: &str) -> String {
    succeeded(Command::new("docker").args(["exec", container, "sh", "-ec", line]).output().unwrap())
}
