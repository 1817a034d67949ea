//! Completes an implementation's variables and its HTTP check, and checks them against its role.

use super::{ENV_FILE, Resolver, env_file};
use crate::diagnostic::Span;
use crate::name::{ChannelName, Digest};
use crate::requirement::{Env, Hook, HttpCheck, Method, Protocol, Role, Settings};
use crate::yaml;

impl Resolver<'_> {
    pub(super) fn check_service(
        &mut self,
        role: &Role,
        method: &Method,
        settings: &Settings,
        span: Span,
    ) {
        let service = &settings.service;
        let has_run = settings.hooks.contains_key(&Hook::Run) || method.container().is_some();
        for (key, is_set) in
            [("user", service.user.is_some()), ("limits", !service.limits.is_empty())]
        {
            if is_set && !has_run {
                let message = format!("`{key}` applies to `run`, and `{}` has none", role.slug);
                let help = "start the service with `run`, or set this where the service is started";
                self.error("missing-key", span, message, help);
            }
        }
        if service.env.reads().iter().any(|it| it.path == ["ancor", "generation"]) {
            let message = format!("a variable of `{}` reads `ancor.generation`", role.slug);
            let help =
                "that changes at every reload, and a variable cannot; read it from $ANCOR_DATA";
            self.error("bad-template", span, message, help);
        }
        let is_imported = |it| role.imports.iter().any(|import| import.role == it);
        for import in role.observes.iter().filter(|it| !is_imported(it.role)) {
            let name = &self.spec[import.role].slug;
            if service.env.reads().iter().any(|it| it.overlaps(&["imports", name.as_str()])) {
                let message =
                    format!("a variable of `{}` reads `{name}`, which it only observes", role.slug);
                let help = "an observer is never restarted for new members, so the variable would \
                            go stale; read them from a template file";
                self.error("bad-template", import.span, message, help);
            }
        }
    }

    pub(super) fn add_env_file(&mut self, name: String) -> Option<(String, Digest)> {
        let digest = self.add_bundle(self.sources.env_files.get(&name)?.as_ref().ok()?);
        Some((name, digest))
    }

    pub(super) fn read_env_file(&mut self, name: &str, span: Span) -> Env {
        let read = self.sources.env_files.get(name);
        let (code, problem, help) = match read.and_then(|it| it.as_ref().ok()?.get(ENV_FILE)) {
            Some(file) => {
                match yaml::decode(name, &file.bytes).map(|it| env_file::parse(it.text())) {
                    Ok(Ok(env)) => return env,
                    Ok(Err(it)) => {
                        ("bad-env-file", format!("line {}: {}", it.line, it.message), it.help)
                    }
                    Err(it) => ("bad-env-file", it.message, "save the file as UTF-8 text"),
                }
            }
            None => {
                let cause = read.and_then(|it| it.clone().err());
                let cause = cause.unwrap_or("it was not read".into());
                ("missing-files", cause, "`env_file` names a file beside the spec")
            }
        };
        self.error(code, span, format!("cannot use `{name}`: {problem}"), help);
        Env::default()
    }

    /// Without a `channel`, the request goes to the only single TCP port, or else to `http`.
    pub(super) fn http_check(&mut self, role: &Role, check: HttpCheck, span: Span) -> HttpCheck {
        let ports = role.exports.iter().filter(|it| it.channel.size.is_none());
        let ports = ports.filter(|it| it.channel.protocol == Protocol::Tcp);
        let names: Vec<&ChannelName> = ports.map(|it| &it.name).collect();
        let wanted = match (&check.channel, &names[..]) {
            (Some(name), _) | (None, &[name]) => name.as_str(),
            (None, _) => "http",
        };
        let channel = names.iter().find(|it| it.as_str() == wanted).map(|it| (*it).clone());
        if channel.is_none() {
            let message = format!(
                "`ready` sends an HTTP request, but `{}` exports no single TCP port named `{wanted}`",
                role.slug
            );
            let help = "export the port, or name its channel, like `{ http: /up, channel: web }`";
            self.error("unknown-channel", span, message, help);
        }
        HttpCheck { channel, ..check }
    }
}
