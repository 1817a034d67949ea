//! Implementations made of a folder and shell commands.

use ancor_compiler::blueprint::Build;
use ancor_compiler::bundle::Bundle;
use ancor_compiler::emit;
use ancor_compiler::requirement::Hook;
use serde_json::Value;

use super::Configurer;
use crate::Result;

pub(super) struct Scripts;

impl Configurer for Scripts {
    fn installed_files(&self, files: &Bundle) -> Bundle {
        emit::plain_files(files).inside("work")
    }

    fn data_files(&self, files: &Bundle, _: &str, data: &Value) -> Result<Bundle> {
        Ok(emit::render_templates(files, data)?.inside("work"))
    }

    fn command(&self, build: &Build) -> Option<String> {
        build.hooks.get(&Hook::Configure).cloned()
    }
}
