//! Builds an image from Debian's packages with mmdebstrap, for a machine that reaches no registry.

use std::collections::BTreeSet;
use std::io::{Read, Seek};
use std::process::Stdio;

use bollard::query_parameters::CreateImageOptions;
use futures_util::{TryStreamExt, stream};
use tokio::process::Command;

use super::Docker;
use super::error::{DockerError, failed};
use super::image::{BUILD_TIME, CLEAN_UP, REPOSITORY};
use crate::error::{Error, Result};
use crate::transport::command_failed;

/// Debian 12.
pub(super) const SUITE: &str = "bookworm";

pub(super) async fn build(site: &Docker, packages: &[&str], tag: &str) -> Result<()> {
    let Docker { engine, home: folder, .. } = site;
    let mut archive = tempfile::tempfile_in(folder).map_err(Error::io("write in", folder))?;
    let mut command = Command::new("mmdebstrap");
    command
        .args(["--variant=apt", "--format=tar", "--dpkgopt=force-unsafe-io"])
        .arg(format!("--include={}", packages.join(",")))
        .arg(format!("--customize-hook=chroot \"$1\" sh -c '{CLEAN_UP}'"))
        .args(apt_options().await)
        .args([SUITE, "-"])
        .args(apt_sources().await)
        .stdin(Stdio::null())
        .stdout(archive.try_clone().map_err(Error::io("write in", folder))?)
        .stderr(Stdio::piped());
    let child = command.spawn().map_err(Error::io("run", "mmdebstrap"))?;
    let ended = tokio::time::timeout(BUILD_TIME, child.wait_with_output()).await;
    let ended = ended.map_err(|_| DockerError::MmdebstrapTimedOut)?;
    let ended = ended.map_err(Error::io("run", "mmdebstrap"))?;
    if !ended.status.success() {
        return Err(command_failed(DockerError::Mmdebstrap, &ended.stderr));
    }

    archive.rewind().map_err(Error::io("read in", folder))?;
    let chunks = std::iter::from_fn(move || {
        let mut chunk = Vec::new();
        match (&mut archive).take(1 << 20).read_to_end(&mut chunk) {
            Ok(0) => None,
            read => Some(read.map(|_| chunk.into())),
        }
    });
    let options = CreateImageOptions {
        from_src: Some("-".into()),
        repo: Some(REPOSITORY.into()),
        tag: Some(tag.into()),
        ..Default::default()
    };
    let engine = engine.clone().with_timeout(BUILD_TIME);
    let body = bollard::body_try_stream(stream::iter(chunks));
    let import = engine.create_image(Some(options), Some(body), None);
    import.try_for_each(async |_| Ok(())).await.map_err(failed("import the image"))
}

/// Returns this machine's mirrors of the suite. If there are none, mmdebstrap uses its default.
async fn apt_sources() -> BTreeSet<String> {
    let format = "$(ORIGIN) $(REPO_URI) $(CODENAME)";
    let listed =
        output_of("apt-get", &["indextargets", "--format", format, "Created-By: Packages"]).await;
    let source = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
        ["Debian", uri, suite]
            if ["", "-updates", "-security"].contains(&suite.strip_prefix(SUITE)?) =>
        {
            Some(format!("deb {uri} {suite} main"))
        }
        _ => None,
    };
    listed.lines().filter_map(source).collect()
}

/// Returns this machine's apt settings for reaching its mirrors, as options of mmdebstrap.
async fn apt_options() -> Vec<String> {
    let keys = ["http::Proxy", "https::Proxy", "Check-Valid-Until", "Check-Date"];
    let is_wanted =
        |line: &&str| keys.iter().any(|key| line.starts_with(&format!("Acquire::{key} ")));
    let settings = output_of("apt-config", &["dump"]).await;
    let wanted = settings.lines().filter(is_wanted);
    wanted.map(|line| format!("--aptopt={}", line.trim_end_matches(';'))).collect()
}

/// Returns an empty string if the program is missing, as on a machine without apt.
async fn output_of(program: &str, arguments: &[&str]) -> String {
    let output = Command::new(program).args(arguments).output().await;
    output.map(|output| String::from_utf8_lossy(&output.stdout).into()).unwrap_or_default()
}
