//! The problems that ancor finds with an `ec2` site.

use std::net::Ipv4Addr;
use std::process::ExitStatus;

use crate::cloud::Fault;
use crate::error::{Cause, Error};

#[derive(Debug, thiserror::Error)]
pub(super) enum Ec2Error {
    #[error("an `ec2` site needs a `region`, such as eu-west-1")]
    NoRegion,
    #[error(
        "there is no AWS profile `{profile}` in ~/.aws/config or ~/.aws/credentials. Correct the \
         site's `profile`, or AWS_PROFILE"
    )]
    NoProfile { profile: String },
    #[error(
        "there are no AWS credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or give \
         the site a `profile`"
    )]
    NoCredentials,
    #[error(
        "the AWS profile `{profile}` uses a role or single sign-on, which ancor does not support. \
         Create another profile with `credential_process = aws configure export-credentials \
         --profile {profile}`, and use that"
    )]
    UnsupportedProfile { profile: String },
    #[error("the `credential_process` of the AWS profile `{profile}` {cause}")]
    CredentialProcess { profile: String, cause: ProcessError },
    #[error(
        "EC2 could not do {action}: cannot sign a request to {url}: {cause}. Check the site's \
         endpoint, region and credentials"
    )]
    Signing { action: &'static str, url: String, cause: Cause },
    #[error("{region} has no zone `{zone}`; {suggestion}")]
    UnknownZone { region: String, zone: String, suggestion: String },
    #[error(
        "an environment{} can use {limit} zones in its lifetime. List fewer",
        if *.private_subnets { " with `private_subnets`" } else { "" }
    )]
    TooManyZones { limit: usize, private_subnets: bool },
    #[error("{region} has no image `{name}`. Check the role's `os`, and the site's `images`")]
    NoImage { region: String, name: String },
    #[error("the environment's VPC is gone. Check the site's credentials and `region`")]
    VpcGone,
    #[error("there is no VPC {vpc} with a subnet to use. Correct the site's `network`")]
    NoUsableSubnet { vpc: String },
    #[error("the VPC {vpc} has no subnet to use in {zone}. Correct the site's `zones`")]
    NoSubnetInZone { vpc: String, zone: String },
    #[error("the VPC {vpc} has no subnet {id}. Correct the site's `network`")]
    UnknownSubnet { vpc: String, id: String },
    #[error(
        "no subnet of the VPC {vpc} contains the address {address}. Check the subnets in the \
         cloud's console"
    )]
    NoSubnetForAddress { vpc: String, address: Ipv4Addr },
    #[error("the VPC {vpc} has no route table")]
    NoRouteTable { vpc: String },
    #[error("EC2's answer to the request for an Elastic IP has no address. Try again")]
    NoAddress,
    #[error("the NAT gateway {id} did not start: {reason}")]
    NatGatewayFailed { id: String, reason: String },
    #[error("the NAT gateway {id} is not available yet")]
    NatGatewayPending { id: String },
    #[error("a NAT gateway is still being deleted")]
    NatGatewayDeleting,
}

/// No variant quotes the process's standard output, which may contain a key.
#[derive(Debug, thiserror::Error)]
pub(super) enum ProcessError {
    #[error("timed out")]
    TimedOut,
    #[error("could not run: {0}")]
    Spawn(std::io::Error),
    #[error("failed ({status}): {stderr}")]
    Failed { status: ExitStatus, stderr: String },
    #[error("must print JSON with Version 1, AccessKeyId and SecretAccessKey")]
    InvalidOutput,
}

impl From<Ec2Error> for Fault {
    fn from(error: Ec2Error) -> Self {
        match error {
            Ec2Error::NoImage { .. } => Fault::Missing(error.into()),
            Ec2Error::NoRouteTable { .. } | Ec2Error::NoAddress => Fault::Unsure(error.into()),
            _ => Fault::Fatal(error.into()),
        }
    }
}

impl From<Ec2Error> for Error {
    fn from(error: Ec2Error) -> Self {
        Error::Site(error.into())
    }
}
