//! Publishes, lists and withdraws templates.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ancor_compiler::arml::{self, Values};
use ancor_compiler::bundle::Bundle;
use ancor_compiler::diagnostic::Source;
use ancor_compiler::name::Digest;
use ancor_compiler::requirement::Data;
use ancor_compiler::secret;
use ancor_store::{Lease, Write};
use jiff::Timestamp;

use super::requests;
use crate::source::{ParameterValues, SpecFile};
use crate::state::catalogue::{
    self, Catalogue, Published, SPACE, TEMPLATE, Template, TemplateOptions, TemplateRecord,
};
use crate::state::record::{FILES, load_files, put_files};
use crate::state::{Context, kinds, put, secrets};
use crate::stateless::StatelessSpec;
use crate::{Error, Result, change};

pub async fn list_templates(context: &Context) -> Result<Vec<Template>> {
    Ok(context.catalogue().await?.offered().map(|it| it.template.clone()).collect())
}

pub async fn show_template(context: &Context, name: &str) -> Result<Template> {
    Ok(context.catalogue().await?.template(name)?.template.clone())
}

/// Returns a template's spec and files. If `text` is given, it replaces the spec's text.
pub async fn template_spec(context: &Context, name: &str, text: Option<&str>) -> Result<SpecFile> {
    spec_of(context, context.catalogue().await?.template(name)?, text).await
}

/// `values` fixes parameters, in addition to those that the previous version fixed.
pub async fn publish(
    context: &Context,
    name: &str,
    file: &SpecFile,
    values: ParameterValues,
    options: TemplateOptions,
) -> Result<Published> {
    catalogue::check_name(name)?;
    let (lease, catalogue) = lock_catalogue(context).await?;
    let known = catalogue.templates.get(name);
    // A template that replaces a built-in example inherits only its version number.
    let own = known.filter(|it| it.template.published_at.is_some());
    let mut last = own.cloned().unwrap_or(TemplateRecord::blank(name));
    last.template.version = known.map_or(0, |it| it.template.version);
    let values = Values { kept: last.fixed.clone(), given: values, allow_missing: true };
    change::check_sites(context, StatelessSpec::new(file, &values, &context.library)?.spec())?;
    let (source, folders) = (file.source(), file.folders()?);
    let fixed = accept_values(context, source, &values).await?;

    let mut template = last.template.clone();
    template.parameters = catalogue::open_parameters(source, &fixed)?;
    options.apply(&mut template)?;
    template.site.iter().try_for_each(|it| context.config.site(it).map(drop))?;
    (template.fixed, template.published_at) =
        (fixed.keys().cloned().collect(), Some(Timestamp::now()));
    let digests = folders.iter().map(|(name, it)| (name.clone(), it.digest())).collect();
    let text = source.text().into();
    let mut stored =
        TemplateRecord { template, text, folders: digests, fixed, is_withdrawn: false };
    let is_new =
        (&stored.text, &stored.folders, &stored.fixed) != (&last.text, &last.folders, &last.fixed);
    stored.template.version += u64::from(is_new);
    put_template(context, &lease, &catalogue, &stored, folders).await?;

    let unbounded = stored.template.parameters.iter().filter(|it| catalogue::is_unbounded(it));
    let note = |name| format!("`{name}` has no `max`, so a requester can ask for any number");
    let mut notes: Vec<_> = unbounded.map(|it| note(&it.name)).collect();
    let behind = requests::list_requests(context, &catalogue::Actor::operator("")).await?;
    let behind = behind.iter().filter(|it| it.template == name && it.offered.is_some());
    let (following, others): (Vec<_>, Vec<_>) = behind.partition(|it| it.is_coming);
    for (what, requests) in [("a server rolls it out to", following), ("it is offered to", others)]
    {
        let ids: Vec<_> = requests.iter().map(|it| it.id.as_str()).collect();
        notes.extend((!ids.is_empty()).then(|| format!("{what} {}", ids.join(", "))));
    }
    Ok(Published { template: stored.template, notes })
}

/// Environments that were created from the template keep running.
pub async fn withdraw_template(context: &Context, name: &str) -> Result<Template> {
    let (lease, catalogue) = lock_catalogue(context).await?;
    let mut record = catalogue.template(name)?.clone();
    (record.text, record.folders, record.is_withdrawn) = (String::new(), BTreeMap::new(), true);
    put_template(context, &lease, &catalogue, &record, BTreeMap::new()).await?;
    Ok(record.template)
}

/// Also deletes the files that no template uses any more.
async fn put_template(
    context: &Context,
    lease: &Lease,
    catalogue: &Catalogue,
    stored: &TemplateRecord,
    folders: BTreeMap<String, Bundle>,
) -> Result<()> {
    let name = &stored.template.name;
    let others = catalogue.templates.values().filter(|it| it.template.name != *name);
    let needed: BTreeSet<_> = others.chain([stored]).flat_map(|it| it.folders.values()).collect();
    let unused = context.store.keys(SPACE, FILES).await?.into_iter();
    let unused = unused.filter(|it| !needed.contains(&Digest::from(it.as_str())));
    let mut batch: Vec<_> = unused.map(|key| Write::Delete { kind: FILES, key }).collect();
    for bundle in folders.values() {
        batch.push(put_files(&bundle.digest(), bundle)?);
    }
    batch.push(put(TEMPLATE, name.clone(), Some(stored))?);
    Ok(context.store.write(lease, batch).await?)
}

pub(super) async fn spec_of(
    context: &Context,
    stored: &TemplateRecord,
    text: Option<&str>,
) -> Result<SpecFile> {
    let (source, mut folders) = (stored.source(), BTreeMap::new());
    for (name, digest) in &stored.folders {
        folders.insert(name.clone(), load_files(context.store(), SPACE, digest).await?);
    }
    SpecFile::posted(text.map(|it| Source::new(source.name(), it)).unwrap_or(source), folders)
}

/// Checks values against a spec, converts them to their types, and seals the secret ones.
pub async fn accept_values(context: &Context, source: &Source, values: &Values) -> Result<Data> {
    let arml::Checked { spec, diagnostics } = arml::check(source, values);
    let spec = spec.ok_or(Error::Invalid(diagnostics))?;
    let mut accepted = spec.values().clone();
    for (name, text) in spec.unsealed() {
        let sealed =
            secrets::catalogue_vault(context).await?.seal(text.as_str().unwrap_or_default())?;
        accepted.insert(name.clone(), secret::marker(&sealed));
    }
    Ok(accepted)
}

pub(super) async fn lock_catalogue(context: &Context) -> Result<(Lease, Arc<Catalogue>)> {
    let lease = context.wait_for_lease(SPACE).await?;
    kinds::refuse_unknown_catalogue_kinds(context).await?;
    Ok((lease, context.catalogue().await?))
}
