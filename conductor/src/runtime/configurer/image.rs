//! Configures an `image` implementation. The agent treats the container like any `run` command, so
//! the keeper, the log and the checks work unchanged.

use std::collections::BTreeMap;

use ancor_compiler::blueprint::Build;
use ancor_compiler::bundle::{Bundle, File};
use ancor_compiler::emit::json_file;
use ancor_compiler::requirement::{Container, ContainerCheck, Protocol};
use ancor_compiler::target::{Placement, Ports};
use ancor_sites::engine::CHOOSE_ENGINE;
use ancor_sites::transport::quoted;
use serde_json::{Value, json};

use super::container::settings::Settings;
use super::container::{SCRIPT, call, names};
use super::{Configurer, Lifecycle, http};
use crate::Result;

const HISTORY: &str = "names.json";

#[derive(Debug, thiserror::Error)]
#[error(
    "the variable `{0}` has several lines or is very long. Under that name an engine takes it only on \
     a command line, which other users can read. Rename it, or make it the `content` of a mount"
)]
struct ExposedVariable(String);

pub(super) struct Image;

impl Configurer for Image {
    fn installed_files(&self, _: &Build, files: &Bundle) -> Bundle {
        files.inside("mounts")
    }

    /// Any user in the container may read the data. Outside it, only root can enter the folder.
    fn data_files(&self, _: &Build, _: &Bundle, _: &str, data: &Value) -> Result<Bundle> {
        let script = File::new(format!("#!/bin/sh\n{CHOOSE_ENGINE}{SCRIPT}"));
        Ok(Bundle::from_iter([("container", script), ("data/data.json", json_file(data))]))
    }

    fn command(&self, _: &Build) -> Option<String> {
        Some(call("names"))
    }
}

/// Returns the ready check of an image that has no `ready` command for a shell.
pub(super) fn ready_line(placement: &Placement, build: &Build, container: &Container) -> String {
    let ports = |is_chosen: &dyn Fn(&_) -> bool| {
        let chosen = placement.listening_ports().filter(|it| is_chosen(it.0));
        let single =
            chosen.filter(|it| matches!(it.1, Ports::Single { protocol: Protocol::Tcp, .. }));
        String::from_iter(single.map(|it| format!(" {}", it.1)))
    };
    call(&match (&build.http_check, &container.ready) {
        (Some(check), _) => {
            format!("in-network sh -c {}", quoted(&http::request(placement, build, check)))
        }
        (_, Some(ContainerCheck::Program(_))) => "check-program".into(),
        (_, Some(ContainerCheck::Completes)) => "check-completed".into(),
        (_, Some(ContainerCheck::Listens(channels))) => {
            format!("check-listens{}", ports(&|it| channels.contains(it)))
        }
        (_, None) => format!("check-image{}", ports(&|_| true)),
    })
}

impl Lifecycle {
    /// Returns the container's settings and names. `values` are the service's rendered variables.
    pub(super) async fn container_files(
        &self,
        container: &Container,
        values: &BTreeMap<String, String>,
    ) -> Result<Bundle> {
        let (placement, build) = (&self.instance.placement, &*self.build);
        let (service, has_certificate) =
            (&self.role_config.service, self.role_config.tls.is_some());
        let settings = Settings { placement, build, container, service, has_certificate, values };
        if let Some(name) = settings.exposed_variable() {
            return Err(crate::Error::Refused(ExposedVariable(name).into()));
        }
        let mut files = settings.files();
        let may_be_running = self.instance.applied.is_some() || placement.promoted_from.is_some();
        let history = if may_be_running { self.transport.read(HISTORY).await? } else { None };
        let history = history.and_then(|it| serde_json::from_slice(&it).ok()).unwrap_or_default();
        let names = names::resolve(placement, container, &self.endpoints, history);
        files.insert("names.hosts", File::new(names.hosts));
        files.insert("names.nft", File::new(names.rules));
        files.insert(HISTORY, json_file(&json!(names.history)));
        Ok(files)
    }
}
