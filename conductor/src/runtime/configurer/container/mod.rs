//! The script that runs an image on an instance, and the files that the script reads.

pub(super) mod names;
pub(super) mod settings;

use ancor_compiler::requirement::Hook;
use ancor_sites::transport::quoted;

pub(super) const SCRIPT: &str =
    concat!(include_str!("network.sh"), include_str!("engine.sh"), include_str!("main.sh"));

/// Returns a shell line that calls `main.sh`.
pub(super) fn call(words: &str) -> String {
    format!(r#"exec sh "${{ANCOR_DATA%/*}}/container" {words}"#)
}

/// Returns the line that runs one of the spec's hooks in the container.
pub(super) fn hook_line(hook: Hook, line: &str) -> String {
    let line = quoted(line);
    match hook {
        Hook::BeforeRollout => call(&format!("once {line}")),
        Hook::Terminate => call(&format!("exec-if-up /bin/sh -c {line}")),
        _ => call(&format!("exec /bin/sh -c {line}")),
    }
}
