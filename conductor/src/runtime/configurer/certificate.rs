//! Gives an instance its certificate. The private key is made on the instance and never leaves it.
//!
//! An instance keeps its key at a renewal, so a service that reads the key and the certificate at
//! any moment always finds a matching pair.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use ancor_compiler::bundle::{Bundle, File};
use ancor_compiler::credentials::Tls;
use ancor_compiler::name::Digest;
use ancor_compiler::system::Instance;
use ancor_sites::transport::{Command, capture, last_lines};
use jiff::Timestamp;

use super::Lifecycle;
use super::error::InstanceError;
use crate::Result;
use crate::runtime::authority::{Authority, PublicKey, Subject};
use crate::state::credentials::Issued;
use crate::state::{Environment, Vault};

/// Takes the folder and the key's mode. Prints the public key, then the file `stamp`, and then the
/// certificate. `ln` never replaces a key that an earlier call has made.
const READ_KEY: &str = r#"set -e
umask 022
mkdir -p "$0" && cd "$0"
if [ ! -e key.pem ]; then
    new=$(mktemp key.XXXXXX)
    openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -pkeyopt ec_param_enc:named_curve >"$new"
    chmod "$1" "$new" && sync "$new"
    ln "$new" key.pem 2>/dev/null || true
    rm "$new"
fi
openssl pkey -in key.pem -pubout 2>/dev/null
cat stamp cert.pem 2>/dev/null || true"#;

const COMMAND_NOT_FOUND: i32 = 127;

/// The facts about a certificate that are not in the role's configuration.
#[derive(Clone, Default)]
pub struct CertificateTerms {
    addresses: BTreeSet<Ipv4Addr>,
    issued: Option<Issued>,
}

impl CertificateTerms {
    pub(crate) fn of(environment: &Environment, instance: &Instance, tls: &Tls) -> Self {
        let (model, placement) = (&environment.model, &instance.placement);
        let public = placement.public_address.and_then(|it| model.real_address(it));
        let floating = model.floating_ips.get(&placement.address).and_then(|it| it.address);
        let addresses = [placement.address].into_iter().chain(public).chain(floating).collect();
        Self { addresses, issued: environment.issued_certificates(tls.serial) }
    }
}

impl Lifecycle {
    /// Returns the trusted authorities, and a certificate unless the instance has the right one.
    pub(super) async fn certificate_files(&self, tls: &Tls, vault: &Vault) -> Result<Bundle> {
        let (folder, mode) = self.certificate_folder();
        let (key, present) = self.read_key(folder, mode).await?;
        let trusted =
            tls.trusted().into_iter().map(|it| Ok(Authority::open(vault, it)?.certificate));
        let mut files =
            Bundle::from_iter([("ca.pem", File::new(trusted.collect::<Result<String>>()?))]);

        let CertificateTerms { addresses, issued } = &self.certificate;
        let subject =
            Subject { instance: &self.instance.placement.name, role: tls.role.as_str(), addresses };
        // The stamp covers the certificate too, because the two files are not replaced together.
        let stamp = |certificate: &str| {
            Digest::of(&(&subject, tls.authority, tls.serial, &key, certificate)).to_string()
        };
        if present.split_once('\n').is_none_or(|(was, certificate)| was != stamp(certificate)) {
            let public_key = PublicKey::from_base64(&key).ok_or(InstanceError::UnusableKey)?;
            let lifetime = issued.and_then(Issued::lifetime).ok_or(InstanceError::NoLifetime)?;
            let authority = Authority::open(vault, tls.authority)?;
            let certificate = authority.sign(
                &vault.environment,
                &public_key,
                &subject,
                Timestamp::now() + lifetime,
            )?;
            files.insert("stamp", File::new(stamp(&certificate) + "\n"));
            files.insert("cert.pem", File::new(certificate));
        }
        Ok(files.inside(folder))
    }

    /// The folder below the root, and the key's mode. Any user in a container may read its key.
    /// Outside the container, only root can enter the folder.
    pub(super) fn certificate_folder(&self) -> (&'static str, &'static str) {
        if self.build.method.container().is_some() { ("data/tls", "644") } else { ("tls", "600") }
    }

    /// Returns the public key in base64, and what [`READ_KEY`] prints after it.
    async fn read_key(&self, folder: &str, mode: &str) -> Result<(String, String)> {
        let folder = format!("{}/{folder}", self.transport.root());
        let command = Command::new(&["sh", "-c", READ_KEY, &folder, mode]);
        let (status, output) = capture(&*self.transport, &command, &[]).await?;
        let text = String::from_utf8_lossy(&output);
        let key = text.split_once("-----BEGIN PUBLIC KEY-----\n");
        match (status, key.and_then(|it| it.1.split_once("-----END PUBLIC KEY-----\n"))) {
            (0, Some((key, rest))) => Ok((key.into(), rest.into())),
            (COMMAND_NOT_FOUND, _) => Err(InstanceError::NoOpenssl.into()),
            _ => Err(InstanceError::NoKey(last_lines(&output)).into()),
        }
    }
}
