//! An environment's certificate authority, which signs the public keys that instances have made.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PKCS_ECDSA_P256_SHA256, PublicKeyData, SanType, SignatureAlgorithm,
};
use serde::{Deserialize, Serialize};

use crate::state::Vault;
use crate::state::credentials::authority_reference;
use crate::{Error, Result};

pub(crate) const AUTHORITY_LIFETIME: Duration = Duration::from_secs(3650 * 86_400);

/// A certificate is valid from this long before it is signed, since instances' clocks may be slow.
const CLOCK_SKEW: Duration = Duration::from_secs(3600);

/// How the DER encoding of every P-256 public key begins. The point follows.
const P256_PREFIX: &[u8] = b"\x30\x59\x30\x13\x06\x07\x2a\x86\x48\xce\x3d\x02\x01\x06\x08\x2a\x86\x48\xce\x3d\x03\x01\x07\x03\x42\x00";

#[derive(Serialize, Deserialize)]
pub(crate) struct Authority {
    name: String,
    key: String,
    pub certificate: String,
}

/// What a certificate says about an instance.
#[derive(Serialize)]
pub(crate) struct Subject<'a> {
    pub instance: &'a str,
    pub role: &'a str,
    pub addresses: &'a BTreeSet<Ipv4Addr>,
}

/// A point on the curve P-256.
pub(crate) struct PublicKey(Vec<u8>);

#[derive(Debug, thiserror::Error)]
enum AuthorityError {
    #[error("cannot make a certificate: {0}")]
    Signing(#[from] rcgen::Error),
    #[error("the stored certificate authority is damaged. Run `ancor secret rotate --ca`")]
    Damaged,
}

impl From<AuthorityError> for Error {
    fn from(error: AuthorityError) -> Self {
        Error::Refused(error.into())
    }
}

impl Authority {
    /// Returns a new authority, encrypted. Its name must differ from those that it is trusted with.
    pub fn generate(vault: &Vault, number: u64, now: Timestamp) -> Result<String> {
        let name = format!("ancor authority {number}");
        let generate = || -> Result<_, AuthorityError> {
            let mut own = authority_params(&name, &vault.environment);
            set_validity(&mut own, now, now + AUTHORITY_LIFETIME);
            let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
            Ok((own.self_signed(&key)?.pem(), key.serialize_pem()))
        };
        let (certificate, key) = generate()?;
        // The redactor would hide each line of a PEM file, also those that every such file has.
        let text = serde_json::json!(Self { name, key, certificate }).to_string();
        vault.seal(&BASE64_STANDARD.encode(text))
    }

    pub fn open(vault: &Vault, number: u64) -> Result<Self> {
        let text = BASE64_STANDARD.decode(vault.open(&authority_reference(number))?);
        let authority = text.ok().and_then(|it| serde_json::from_slice(&it).ok());
        Ok(authority.ok_or(AuthorityError::Damaged)?)
    }

    /// Returns a certificate for both ends of a connection. Its common name is the role, because
    /// that is the field by which most servers identify a client.
    pub fn sign(
        &self,
        environment: &str,
        key: &PublicKey,
        subject: &Subject,
        expires_at: Timestamp,
    ) -> Result<String> {
        let sign = || -> Result<_, AuthorityError> {
            let mut params =
                CertificateParams::new([subject.instance.into(), subject.role.into()])?;
            params
                .subject_alt_names
                .extend(subject.addresses.iter().map(|&it| SanType::IpAddress(it.into())));
            params.distinguished_name = DistinguishedName::new();
            params.distinguished_name.push(DnType::CommonName, subject.role);
            params.is_ca = IsCa::ExplicitNoCa;
            params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
            params.extended_key_usages = vec![ServerAuth, ClientAuth];
            params.use_authority_key_identifier_extension = true;
            set_validity(&mut params, Timestamp::now(), expires_at);
            let issuer = Issuer::new(
                authority_params(&self.name, environment),
                KeyPair::from_pem(&self.key)?,
            );
            Ok(params.signed_by(key, &issuer)?.pem())
        };
        Ok(sign()?)
    }
}

fn authority_params(name: &str, environment: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::OrganizationName, environment);
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params
}

/// Also gives the certificate a random serial number. The default would repeat at a renewal.
fn set_validity(params: &mut CertificateParams, now: Timestamp, until: Timestamp) {
    let time = |it: Timestamp| rcgen::date_time_ymd(1970, 1, 1) + it.as_duration().unsigned_abs();
    (params.not_before, params.not_after) = (time(now - CLOCK_SKEW), time(until));
    params.serial_number = Some(rand::random::<u128>().to_be_bytes().to_vec().into());
}

impl PublicKey {
    /// Reads the text between the first and the last line of a PEM file.
    pub fn from_base64(text: &str) -> Option<Self> {
        let der = BASE64_STANDARD.decode(String::from_iter(text.split_whitespace())).ok()?;
        der.strip_prefix(P256_PREFIX).filter(|it| it.len() == 65).map(|it| Self(it.into()))
    }
}

impl PublicKeyData for PublicKey {
    fn der_bytes(&self) -> &[u8] {
        &self.0
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        &PKCS_ECDSA_P256_SHA256
    }
}
