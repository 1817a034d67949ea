//! Sends a notification as a plain-text e-mail over SMTP.

use std::time::{Duration, UNIX_EPOCH};

use lettre::message::header::ContentType;
use lettre::transport::smtp::authentication::Credentials;
use lettre::transport::smtp::client::{self, TlsParameters};
use lettre::{AsyncSmtpTransport, AsyncTransport, Message, Tokio1Executor};

use super::OutboxMessage;
use crate::config::{Mail, Tls};
use crate::{Cause, Error, Result};

pub(super) async fn send(mail: &Mail, message: &OutboxMessage) -> Result<(), Cause> {
    let email = Message::builder()
        .from(mail.from.clone())
        .to(message.requester.as_ref().map_or(Ok(mail.to.clone()), |it| it.parse())?)
        .date(UNIX_EPOCH + Duration::from_secs(message.at.as_second().unsigned_abs()))
        .message_id(Some(format!("<{}@{}>", message.id, mail.from.email.domain())))
        .subject(message.heading())
        .header(ContentType::TEXT_PLAIN)
        .body(message.text())?;
    let tls = match mail.tls {
        Tls::Start => client::Tls::Required(TlsParameters::new(mail.host.clone())?),
        Tls::Implicit => client::Tls::Wrapper(TlsParameters::new(mail.host.clone())?),
        Tls::None => client::Tls::None,
    };
    let builder = AsyncSmtpTransport::<Tokio1Executor>::builder_dangerous(&mail.host);
    let mut transport = builder.port(mail.port).tls(tls);
    if let Some(credentials) = credentials(mail)? {
        transport = transport.credentials(credentials);
    }
    transport.build::<Tokio1Executor>().send(email).await?;
    Ok(())
}

pub(super) fn credentials(mail: &Mail) -> Result<Option<Credentials>> {
    let Some((user, path)) = &mail.login else { return Ok(None) };
    let password =
        std::fs::read_to_string(path).map_err(Error::io("read the SMTP password in", path))?;
    Ok(Some(Credentials::new(user.clone(), password.trim_end_matches(['\r', '\n']).into())))
}
