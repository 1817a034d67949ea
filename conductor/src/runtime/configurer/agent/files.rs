//! Writes the files from which the agent learns what to run. Both are shell scripts.

use std::collections::BTreeMap;

use ancor_compiler::blueprint::Build;
use ancor_compiler::bundle::File;
use ancor_compiler::requirement::{Hook, Service};
use ancor_compiler::target::Placement;
use ancor_sites::transport::quoted;

/// `configure` is the line that applies the instance's data.
pub(crate) fn service_file(
    placement: &Placement,
    build: &Build,
    service: &Service,
    configure: &str,
) -> File {
    fn or_empty(value: Option<impl ToString>) -> String {
        value.map(|it| it.to_string()).unwrap_or_default()
    }
    let volumes: Vec<_> = placement.volumes.values().map(|it| quoted(&it.path)).collect();
    let seconds = |hook| build.timeout(hook).as_secs_f32().ceil().to_string();
    let settings = [
        ("run", or_empty(build.hooks.get(&Hook::Run))),
        ("configure", configure.into()),
        ("configure_seconds", seconds(Hook::Configure)),
        ("grace", seconds(Hook::Stop)),
        ("volumes", volumes.join(" ")),
        ("user", or_empty(service.user.as_ref())),
        ("memory", or_empty(service.limits.memory.map(|it| it.0))),
        ("memory_text", or_empty(service.limits.memory)),
        ("cpu_percent", or_empty(service.limits.cpu_percent)),
        ("files", or_empty(service.limits.files)),
    ];
    private(settings.map(|(name, value)| format!("{name}={}\n", quoted(&value))).concat())
}

/// The agent restarts a service if this file differs from the one that the service started with. So
/// the file also has the user and the limits, in a comment.
pub(crate) fn env_file(service: &Service, values: &BTreeMap<String, String>) -> File {
    let mut text = String::new();
    if service.user.is_some() || !service.limits.is_empty() {
        text = format!("# {}\n", serde_json::json!([service.user, service.limits]));
    }
    text.extend(values.iter().map(|(name, value)| format!("export {name}={}\n", quoted(value))));
    private(text)
}

fn private(text: String) -> File {
    File { private: true, ..File::new(text) }
}
