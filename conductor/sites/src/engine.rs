//! What the providers and the agent must agree on about the container engine of an instance.

use ancor_compiler::name::Digest;
use ancor_compiler::requirement::{Container, ImageReference};

/// A shell function that chooses between Docker and Podman on a machine.
pub const CHOOSE_ENGINE: &str = r#"choose_engine() {
    if command -v dockerd >/dev/null; then echo docker; else echo podman; fi
}
"#;

/// The tag that ancor gives to an image that it runs. An engine prunes an image that has no tag, and
/// the image's own tag may move, so a rollback needs this one.
pub fn kept_tag(container: &Container) -> String {
    let name = ImageReference::parse(&container.image).map(|it| it.name()).unwrap_or_default();
    let repository = Digest::of_parts([name]);
    let tag =
        container.pin.as_ref().map_or("unpinned", |it| it.text().trim_start_matches("sha256:"));
    format!("localhost/ancor-kept/{:.12}:{tag}", repository.as_str())
}
