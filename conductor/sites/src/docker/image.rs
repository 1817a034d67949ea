//! Provides the image for instances: the site's `image`, or Debian with the roles' packages.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ancor_compiler::name::Digest;
use ancor_compiler::target::Target;
use bollard::auth::DockerCredentials;
use bollard::models as api;
use bollard::query_parameters::{CommitContainerOptions, CreateImageOptions, LogsOptions};
use futures_util::{StreamExt, TryStreamExt};

use super::error::{DockerError, failed, found};
use super::{Docker, ENVIRONMENT_LABEL, SOURCE_LABEL, rootfs};
use crate::error::Result;
use crate::host::find_program;
use crate::layout::{Drift, DriftKind, Layout};
use crate::provider::{PUPPET_CORE_TYPES, Progress, tool};
use crate::registry::Login;
use crate::transport::command_failed;

pub(super) const REPOSITORY: &str = "ancor-instance";

/// The provider and the agent need these packages and programs in every instance.
const BASE_PACKAGES: [&str; 5] = ["nftables", "iproute2", "iputils-arping", "openssl", "procps"];
const PROGRAMS: [&str; 7] = ["nft", "ip", "setpriv", "flock", "setsid", "timeout", "awk"];

/// Runs last in a build. SSH host keys in an image would be shared by every instance, and so would
/// the machine id. An image has the packages of every role, so systemd must start none of them.
pub(super) const CLEAN_UP: &str = r#"rm -f /etc/ssh/ssh_host_* /usr/sbin/policy-rc.d
    [ -e /lib/systemd/systemd ] || exit 0
    : >/etc/machine-id
    for link in /etc/rc2.d/S*; do [ ! -L "$link" ] || update-rc.d "${link#/etc/rc2.d/S??}" disable; done
    cd /etc/systemd/system && rm -f multi-user.target.wants/* sockets.target.wants/* timers.target.wants/*"#;

/// The time limit for pulling, building, importing or committing an image.
pub(super) const BUILD_TIME: Duration = Duration::from_secs(3600);

impl Docker {
    pub(super) async fn ensure_image(
        &self,
        target: &Target,
        progress: Progress<'_>,
    ) -> Result<String> {
        // Include failover roles, because a failover may create a replica at the master's site.
        let roles = &target.blueprint.roles;
        let here = roles.values().filter(|it| it.sites.contains(&self.site.name));
        let here: Vec<_> = here
            .flat_map(|it| it.failover.iter().map(|replicas| &roles[replicas]).chain([it]))
            .collect();
        let builds = || here.iter().map(|role| &role.build);
        let tools: BTreeSet<_> = builds().filter_map(|build| tool(&build.method)).collect();
        if let Some(image) = &self.options.image {
            self.pull_if_missing(image, progress).await?;
            let init = self.options.boots_systemd.then_some("systemctl");
            self.check_programs(image, tools.iter().map(|it| it.0).chain(init).collect()).await?;
            return Ok(image.clone());
        }

        let mut packages = BTreeSet::from(BASE_PACKAGES);
        packages.extend(tools.iter().map(|it| it.1));
        if builds().any(|it| it.method.runs_puppet()) {
            // Without augeas-tools, Facter loads every Augeas lens, which takes a fifth of a run.
            packages.extend(PUPPET_CORE_TYPES.into_iter().chain(["augeas-tools"]));
        }
        packages.extend(self.options.boots_systemd.then_some("systemd"));
        packages.extend(builds().flat_map(|build| &build.packages).map(String::as_str));
        self.ensure_built(packages, progress).await
    }

    /// Returns the image for instances of `image` implementations, which must have Docker's client.
    /// That is the site's own image if it has one, so that a site with no mirror needs no build.
    pub(super) async fn ensure_agent_image(&self, progress: Progress<'_>) -> Result<String> {
        if let Some(image) = &self.options.image {
            self.pull_if_missing(image, progress).await?;
            if self.check_programs(image, vec!["docker"]).await.is_ok() {
                return Ok(image.clone());
            }
        }
        self.ensure_built(BASE_PACKAGES.into_iter().chain(["docker.io"]).collect(), progress).await
    }

    async fn ensure_built(
        &self,
        packages: BTreeSet<&str>,
        progress: Progress<'_>,
    ) -> Result<String> {
        let packages: Vec<_> = packages.into_iter().collect();
        let base = self.options.base_image.as_deref();
        let digest = Digest::of_parts([base.unwrap_or(rootfs::SUITE), &packages.join(" ")]);
        let tag = &digest.as_str()[..12];
        let image = format!("{REPOSITORY}:{tag}");
        if self.inspect_image(&image).await?.is_some() {
            return Ok(image);
        }

        let announce = |from: &str| {
            let packages = packages.join(", ");
            tracing::debug!(image, from, "building an image");
            progress(&format!(
                "building the image {image} {from}, which takes minutes: {packages}"
            ));
        };
        let mut pull_error = None;
        if let Some(base) = base {
            match self.pull_if_missing(base, progress).await {
                Ok(()) => {
                    announce(&format!("on {base}"));
                    return self.build_on(base, &packages, tag).await.map(|()| image);
                }
                Err(error) if self.falls_back_from(base) => pull_error = Some(error),
                Err(error) => return Err(error),
            }
        }
        if find_program("mmdebstrap").is_none() {
            return Err(DockerError::NoMmdebstrap { pull_error }.into());
        }
        announce("with mmdebstrap");
        rootfs::build(self, &packages, tag).await.map(|()| image)
    }

    /// mmdebstrap can replace Debian's own image, but no other base.
    fn falls_back_from(&self, base: &str) -> bool {
        self.options.mmdebstrap_fallback && base.starts_with("debian:12")
    }

    pub(super) async fn describe_image(&self) -> String {
        let fallback = match find_program("mmdebstrap") {
            Some(_) => "mmdebstrap",
            None => "mmdebstrap, which is not installed",
        };
        match (&self.options.image, &self.options.base_image) {
            (Some(image), _) if matches!(self.inspect_image(image).await, Ok(Some(_))) => {
                format!("image {image}")
            }
            (Some(image), _) => format!("image {image}, which is yet to be pulled"),
            (None, Some(base)) if !self.falls_back_from(base) => {
                format!("images are built on {base}")
            }
            (None, Some(base)) => format!("images are built on {base}, or else with {fallback}"),
            (None, None) => format!("images are built with {fallback}"),
        }
    }

    pub(super) fn image_source(&self) -> String {
        let base = self.options.base_image.as_deref().unwrap_or("mmdebstrap");
        self.options.image.clone().unwrap_or(format!("the base {base}"))
    }

    /// Finds containers that were not created from the site's current image. A built image is
    /// compared only by its base, so that adding a package to one role outdates no other role.
    pub(super) async fn find_outdated(&self, layout: &Layout) -> Result<Vec<Drift>> {
        let (source, mut id) = (self.image_source(), None);
        if let Some(image) = &self.options.image {
            id = self.inspect_image(image).await?.and_then(|it| it.id);
        }
        let label = format!("{ENVIRONMENT_LABEL}={}", self.environment_id);
        let containers = self.containers("label", &label).await?;
        let by_name: BTreeMap<_, _> = containers
            .iter()
            .filter_map(|it| Some((it.names.as_ref()?.first()?.trim_start_matches('/'), it)))
            .collect();
        let is_outdated = |it: &api::ContainerSummary| match (
            &id,
            it.labels.as_ref().and_then(|it| it.get(SOURCE_LABEL)),
        ) {
            (Some(id), _) => it.image_id.as_ref() != Some(id),
            (None, Some(recorded)) => *recorded != source,
            (None, None) => self.options.image.is_some() && it.image != self.options.image,
        };
        let own = layout.running().filter(|it| it.build.method.container().is_none());
        let outdated = own.map(|it| &it.placement).filter(|it| {
            by_name.get(self.container_name(it).as_str()).is_some_and(|it| is_outdated(it))
        });
        let detail = format!("it was not made from {source}, which is the site's image now");
        Ok(outdated.map(|it| layout.drift(DriftKind::Outdated, &it.name, &detail)).collect())
    }

    pub(super) async fn inspect_image(&self, image: &str) -> Result<Option<api::ImageInspect>> {
        found(self.engine.inspect_image(image).await, "look for an image")
    }

    pub(super) async fn pull_if_missing(&self, image: &str, progress: Progress<'_>) -> Result<()> {
        if self.inspect_image(image).await?.is_some() {
            return Ok(());
        }
        tracing::debug!(image, "pulling an image");
        progress(&format!("pulling {image}"));
        // Without a tag, Docker would pull every tag of the image.
        let has_tag = image.rsplit('/').next().is_some_and(|name| name.contains(':'));
        let tag = (!has_tag).then(|| "latest".into());
        let options =
            CreateImageOptions { from_image: Some(image.into()), tag, ..Default::default() };
        let login = Login::for_image(image).await?.map(|it| DockerCredentials {
            serveraddress: Some(it.server),
            username: it.username,
            password: it.password,
            identitytoken: it.identity_token,
            ..Default::default()
        });
        let pull =
            self.engine.create_image(Some(options), None, login).try_for_each(async |_| Ok(()));
        let pulled = tokio::time::timeout(BUILD_TIME, pull).await;
        let pulled = pulled.map_err(|_| DockerError::PullTimedOut(image.into()))?;
        pulled.map_err(|cause| DockerError::Pull { image: image.into(), cause }.into())
    }

    async fn check_programs(&self, image: &str, tools: Vec<&str>) -> Result<()> {
        let programs = [&PROGRAMS[..], &tools].concat();
        let script = r#"PATH=$PATH:/opt/puppetlabs/bin
            for it; do command -v "$it" >/dev/null || { echo "it has no $it"; lacks=1; }; done
            exit ${lacks:-0}"#;
        let failure = || DockerError::UnfitImage(image.into());
        self.run_once(image, "none", script, &programs, failure, None).await
    }

    async fn build_on(&self, base: &str, packages: &[&str], tag: &str) -> Result<()> {
        // policy-rc.d stops packages from starting services. Java's package needs the man1 folder.
        let script = format!(
            r#"set -e
            printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d && chmod +x /usr/sbin/policy-rc.d
            mkdir -p /usr/share/man/man1
            apt-get -q -o APT::Update::Error-Mode=any -o Acquire::Retries=3 update
            DEBIAN_FRONTEND=noninteractive apt-get -qy install --no-install-recommends "$@"
            apt-get clean
            {CLEAN_UP}"#
        );
        let failure = || DockerError::Install { base: base.into() };
        self.run_once(base, "bridge", &script, packages, failure, Some(tag)).await
    }

    /// Runs a script in a temporary container. With a `tag`, the result is saved as an image.
    async fn run_once(
        &self,
        image: &str,
        network: &str,
        script: &str,
        arguments: &[&str],
        failure: impl Fn() -> DockerError,
        tag: Option<&str>,
    ) -> Result<()> {
        let engine = self.engine.clone().with_timeout(BUILD_TIME);
        let command = [&["sh", "-c", script, "sh"], arguments].concat();
        let network_mode = Some(network.into());
        let body = api::ContainerCreateBody {
            image: Some(image.into()),
            user: Some("root".into()),
            entrypoint: Some(command.into_iter().map(String::from).collect()),
            host_config: Some(api::HostConfig { network_mode, ..Default::default() }),
            ..Default::default()
        };
        let id =
            engine.create_container(None, body).await.map_err(failed("create a container"))?.id;
        let work = async {
            engine.start_container(&id, None).await.map_err(failed("start a container"))?;
            // A status other than 0 arrives as an error.
            if !matches!(engine.wait_container(&id, None).next().await, Some(Ok(_))) {
                let tail = "50".into();
                let options =
                    LogsOptions { stdout: true, stderr: true, tail, ..Default::default() };
                let chunks =
                    engine.logs(&id, Some(options)).map_ok(|chunk| chunk.as_ref().to_vec());
                let output = chunks.try_concat().await.unwrap_or_default();
                return Err(command_failed(failure(), &output));
            }
            let Some(tag) = tag else { return Ok(()) };
            let options = CommitContainerOptions {
                container: Some(id.clone()),
                repo: Some(REPOSITORY.into()),
                tag: Some(tag.into()),
                changes: Some(r#"ENTRYPOINT ["env"]"#.into()),
                ..Default::default()
            };
            let commit = engine.commit_container(options, api::ContainerConfig::default());
            commit.await.map(drop).map_err(failed("save the image"))
        };
        let outcome = tokio::time::timeout(BUILD_TIME, work).await;
        let outcome =
            outcome.unwrap_or_else(|_| Err(DockerError::TimedOut(failure().into()).into()));
        outcome.and(self.remove_container(&id).await)
    }
}
