//! The pages of a role and of an instance.

use std::collections::BTreeSet;
use std::time::Duration;

use ancor_compiler::system::Firewall;
use ancor_conductor::query::{self, InstanceRow};
use ancor_conductor::runtime::access;
use ancor_conductor::state::Context;
use ancor_conductor::state::token::Scope;
use ancor_conductor::{Error, Result};
use ancor_sites::transport::Streams;
use serde_json::{Value, json};

use super::environments::heading;
use super::form::Form;
use super::page::{Page, PageResult};
use super::tally::{self, Tally, Tone, paged};
use super::{chart, topology};
use crate::api::{Caller, Path, offload};
use crate::server::error::ServerError;
use crate::text::{counted, joined};

const INSTANCES_ON_A_PAGE: usize = 50;
const MAX_SQUARES: usize = 2_000;
const MAX_ADDRESSES: usize = 8;
const LOG_LINES: usize = 200;
/// The page must load even if the instance does not answer, since it is then needed most.
const LOG_TIMEOUT: Duration = Duration::from_secs(4);

pub async fn role(caller: Caller, Path(path): Path<(String, String)>, query: Form) -> PageResult {
    let (slug, role) = path;
    let read_model = caller.read_model(&slug).await?;
    let page = offload(&caller.context, async move |context| {
        let own = query::list_instances(context, &read_model, Some(&role)).await?;
        let all = query::list_instances(context, &read_model, None).await?;
        let (roles, mut imports) = (read_model.roles(), read_model.imports());
        imports.retain(|it| it.importer.as_str() == role || it.exporter.as_str() == role);
        let near: BTreeSet<_> = imports.iter().flat_map(|it| [it.importer, it.exporter]).collect();
        let near: Vec<_> = roles.iter().filter(|it| near.contains(&it.slug)).collect();
        let samples = match query::list_samples(context, read_model.name(), &role).await {
            // The role is only planned, or is being removed.
            Err(Error::NotFound { kind: "role", .. }) => Vec::new(),
            samples => samples?,
        };
        let mut listed: Vec<_> = own.iter().collect();
        let is_long = listed.len() > INSTANCES_ON_A_PAGE;
        if is_long {
            listed.sort_by_key(|it| Tone::of(it));
        }
        let squares = own.iter().filter(|_| is_long && own.len() <= MAX_SQUARES);
        let squares = squares.map(|it| json!({ "name": it.facts.name, "tone": Tone::of(it) }));
        let (listed, pager) = paged(listed, query.text("page"), INSTANCES_ON_A_PAGE);
        let data = json!({
            "environment": heading(context, &read_model).await?, "tab": "", "slug": role,
            "role": roles.iter().find(|it| it.slug.as_str() == role),
            "tally": Tally::of(&own).view(),
            "picture": topology::draw(&near, &imports, &topology::by_role(&all)),
            "charts": chart::all(&samples, read_model.tracking(&role)),
            "squares": Vec::from_iter(squares),
            "instances": Vec::from_iter(listed.into_iter().map(tally::view)), "pager": pager,
            "goal": null,
        });
        Ok(Page::new("role", format!("{role} in {}", read_model.name()), data))
    });
    Ok(page.await?.live(2))
}

pub async fn instance(caller: Caller, Path((slug, name)): Path<(String, String)>) -> PageResult {
    let read_model = caller.read_model(&slug).await?;
    let node = caller.instance(Some(&slug), &name).await?;
    let data =
        caller.require(Scope::Hiera).and_then(|()| node.data(false)).map(|it| format!("{it:#}"));
    let page = offload(&caller.context, async move |context| {
        let name = node.name();
        let row = query::instance_row(context, &read_model, node.id(), name).await?;
        let mut checks = match query::list_checks(context, read_model.name(), name).await {
            Err(Error::NotFound { kind: "instance", .. }) => Vec::new(),
            checks => checks?,
        };
        checks.reverse();
        let data = json!({
            "environment": heading(context, &read_model).await?, "tab": "",
            "instance": tally::view(&row), "data": text_or_error(data),
            "log": text_or_error(log(context, &row).await), "checks": checks,
            "channels": channels(&row, read_model.firewall(&row.facts.role)),
        });
        Ok(Page::new("instance", name, data))
    });
    Ok(page.await?.live(3))
}

fn text_or_error(outcome: Result<String>) -> Value {
    json!({ "why": outcome.as_ref().err().map(Error::in_one_line), "text": outcome.ok() })
}

async fn log(context: &Context, InstanceRow { facts, .. }: &InstanceRow) -> Result<String> {
    let (mut printed, mut errors) = (Vec::new(), Vec::new());
    let reading = async {
        let log = access::open_log(context, &facts.environment, &facts.name).await?;
        let streams =
            Streams { input: &mut tokio::io::empty(), output: &mut printed, errors: &mut errors };
        log.print(context, Some(LOG_LINES), false, streams).await
    };
    tokio::time::timeout(LOG_TIMEOUT, reading).await.map_err(|_| ServerError::LogTimeout)??;
    Ok(String::from_utf8_lossy(&[printed, errors].concat()).trim_end().into())
}

/// Lists an instance's channels, with their ports and the sources that the firewall admits.
fn channels(row: &InstanceRow, firewall: Option<&Firewall>) -> Vec<Value> {
    let mut channels = Vec::new();
    for (channel, ports) in &row.facts.exports {
        let openings = firewall.into_iter().flat_map(Firewall::openings);
        let outside =
            openings.filter(|it| it.0 == channel).map(|(_, from)| match from.prefix_len() {
                0 => "anywhere".into(),
                _ => from.to_string(),
            });
        let importers = firewall.and_then(|it| it.importers.get(channel)).into_iter().flatten();
        let importers = importers.map(|(role, addresses)| match addresses.len() {
            ..=MAX_ADDRESSES => format!("{role}: {}", joined(addresses)),
            count => format!("{role}: {}", counted(count, "instance")),
        });
        let ports = format!("{ports}/{}", ports.protocol());
        let admits: Vec<_> = outside.chain(importers).collect();
        channels.push(json!({ "name": channel, "ports": ports, "admits": admits }));
    }
    channels
}
