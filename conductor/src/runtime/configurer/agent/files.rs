//! Writes the files from which the agent learns what to run. Both are shell scripts.

use std::collections::BTreeMap;

use ancor_compiler::blueprint::Build;
use ancor_compiler::bundle::File;
use ancor_compiler::requirement::{Hook, ResourceLimits, Service};
use ancor_compiler::target::Placement;
use ancor_sites::isolation::Account;
use ancor_sites::transport::quoted;

use crate::runtime::configurer::container;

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
    let (is_image, own_user) = (build.method.container().is_some(), own_user(placement, build));
    // The provider gives a volume that several users share to their common group.
    let volumes = placement.volumes.values().filter(|it| !(it.is_shared && own_user.is_some()));
    let volumes: Vec<_> = volumes.map(|it| quoted(&it.path)).collect();
    // An engine applies the user and the limits of an image.
    let (user, limits) = match is_image {
        true => (None, ResourceLimits::default()),
        false => (own_user.clone().or(service.user.clone()), service.limits),
    };
    let runs_image = is_image && build.has_kept_service();
    let run = runs_image.then(|| container::call("run")).or(build.hooks.get(&Hook::Run).cloned());
    let seconds = |hook| build.timeout(hook).as_secs_f32().ceil().to_string();
    let settings = [
        ("run", or_empty(run)),
        ("configure", configure.into()),
        ("configure_seconds", seconds(Hook::Configure)),
        ("grace", seconds(Hook::Stop)),
        ("volumes", volumes.join(" ")),
        ("user", or_empty(user)),
        ("is_confined", or_empty(own_user.map(|_| 1))),
        ("memory", or_empty(limits.memory.map(|it| it.0))),
        ("memory_text", or_empty(service.limits.memory)),
        ("cpu_percent", or_empty(limits.cpu_percent)),
        ("files", or_empty(limits.files)),
    ];
    private(settings.map(|(name, value)| format!("{name}={}\n", quoted(&value))).concat())
}

fn own_user(placement: &Placement, build: &Build) -> Option<String> {
    let has_one = placement.shares_host && build.method.container().is_none();
    has_one.then(|| Account::of(&placement.name).name)
}

/// The agent restarts a service if this file differs from the one that the service started with. So
/// the file also has the user and the limits, in a comment.
///
/// Every hook, check and user's command reads the file just before it runs its arguments. On a
/// shared host, the file therefore also makes them all run as the instance's user.
pub(crate) fn env_file(
    placement: &Placement,
    service: &Service,
    values: &BTreeMap<String, String>,
) -> File {
    let mut text = String::new();
    if service.user.is_some() || !service.limits.is_empty() {
        text = format!("# {}\n", serde_json::json!([service.user, service.limits]));
    }
    if placement.shares_host {
        let Account { name, .. } = Account::of(&placement.name);
        let rights = "-all,+net_bind_service";
        text += &format!(
            "set -- \"$(command -v setpriv)\" --reuid {name} --regid {name} --init-groups --no-new-privs \
             --inh-caps {rights} --ambient-caps {rights} \"$@\"\n\
             export HOME=\"${{ANCOR_DATA%/*}}/work\" USER={name} LOGNAME={name}\n"
        );
        // The instance's group is its own, so this opens files only to the users of a shared volume.
        text += "umask 007\n";
    }
    text.extend(values.iter().map(|(name, value)| format!("export {name}={}\n", quoted(value))));
    private(text)
}

fn private(text: String) -> File {
    File { private: true, ..File::new(text) }
}
