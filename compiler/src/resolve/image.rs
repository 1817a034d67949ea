//! Completes an `image` implementation: renders its reference and collects its mounted files.

use std::net::Ipv4Addr;

use serde_json::json;

use super::files::LoadedFiles;
use super::{MOUNTED, Resolver};
use crate::bundle::Bundle;
use crate::diagnostic::{Span, suggest};
use crate::emit;
use crate::requirement::{Container, ContainerCheck, ImageReference, Method, Protocol, Role};

impl Resolver<'_> {
    /// The files of the Nth mount are in the bundle's folder `N`.
    pub(super) fn load_image(
        &mut self,
        role: &Role,
        container: &Container,
        span: Span,
    ) -> Option<(Method, LoadedFiles)> {
        self.check_names(role, container, span);
        let image = self.render_reference(role, &container.image, span);
        let mut files = Bundle::default();
        for (nth, source) in container.mounts.values().enumerate() {
            match self.sources.mounts.get(source) {
                Some(Ok(read)) if read.iter().all(|it| it.0.split('/').next() == Some(MOUNTED)) => {
                    // An engine follows a mounted link on the host, outside the container.
                    if read.get(MOUNTED).is_none_or(|it| !it.is_link) {
                        files.overlay(read.inside(&nth.to_string()));
                        continue;
                    }
                    self.report_mount(source, "it is a symbolic link", span);
                }
                Some(Err(cause)) => self.report_mount(source, cause, span),
                _ => self.report_mount(source, "it was not read", span),
            }
        }
        let mut loaded = LoadedFiles::default();
        if !files.is_empty() {
            (loaded.files, loaded.content) = (Some(self.add_bundle(&files)), Some(files.content()));
        }
        Some((Method::Image(Container { image: image?, ..container.clone() }.into()), loaded))
    }

    fn report_mount(&mut self, source: &str, cause: &str, span: Span) {
        let help = "each value of `mounts` names a file or a folder beside the spec";
        self.error("missing-files", span, format!("cannot mount `{source}`: {cause}"), help);
    }

    /// The template sees only the version, because a parameter in `data` must not choose what runs.
    fn render_reference(&mut self, role: &Role, template: &str, span: Span) -> Option<String> {
        let ancor = role.version.as_ref().map_or(json!({}), |it| json!({ "version": it }));
        let data = json!({ "ancor": ancor });
        let (code, message, help) = match emit::render_without_outputs("image", template, &data) {
            Ok(image) if ImageReference::parse(&image).is_some() => return Some(image),
            Ok(image) => (
                "bad-image",
                format!("`{}` is not an image", image.escape_debug()),
                "write it like `registry.example.org/shop/web:1.4`, with a lower-case repository",
            ),
            Err(error) => (
                "bad-template",
                error.to_string(),
                "`image` can use only `{{ancor.version}}`, and the role must then have a `version`",
            ),
        };
        self.error(code, span, message, help);
        None
    }

    fn check_names(&mut self, role: &Role, container: &Container, span: Span) {
        let (spec, slug) = (self.spec, &role.slug);
        let imported = role.imports.iter().chain(&role.observes).map(|it| &spec[it.role].slug);
        let known: Vec<_> = imported.chain([slug]).map(|it| it.as_str()).collect();
        for (name, target) in &container.extra_hosts {
            if !known.contains(&target.as_str()) && target.parse::<Ipv4Addr>().is_err() {
                let message =
                    format!("`{name}` leads to `{target}`, which `{slug}` does not import");
                let help = suggest(target, known.iter().copied());
                let help = format!("`extra_hosts` takes imported roles and IPv4 addresses; {help}");
                self.error("unknown-role", span, message, &help);
            }
        }
        let Some(ContainerCheck::Listens(channels)) = &container.ready else { return };
        let tcp = role.exports.iter().filter(|it| it.channel.protocol == Protocol::Tcp);
        let names = tcp.filter(|it| it.channel.size.is_none()).map(|it| it.name.as_str());
        for channel in channels.iter().filter(|it| names.clone().all(|name| name != it.as_str())) {
            let message = format!("`{slug}` exports no single TCP port named `{channel}`");
            self.error("unknown-channel", span, message, &suggest(channel.as_str(), names.clone()));
        }
    }
}
