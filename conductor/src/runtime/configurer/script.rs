//! Configures an instance from a folder of files and templates, and a `configure` hook.

use ancor_compiler::blueprint::Build;
use ancor_compiler::bundle::Bundle;
use ancor_compiler::emit::Folder;
use ancor_compiler::requirement::Hook;
use serde_json::Value;

use super::Configurer;
use crate::Result;

pub(super) struct Scripts;

impl Configurer for Scripts {
    fn installed_files(&self, build: &Build, files: &Bundle) -> Bundle {
        Folder { files, templates: build.method.templates() }.copied().inside("work")
    }

    fn data_files(&self, build: &Build, files: &Bundle, _: &str, data: &Value) -> Result<Bundle> {
        Ok(Folder { files, templates: build.method.templates() }.render(data)?.inside("work"))
    }

    fn command(&self, build: &Build) -> Option<String> {
        build.hooks.get(&Hook::Configure).cloned()
    }
}
