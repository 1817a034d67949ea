//! Publishing and withdrawing templates.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ancor_compiler::arml::{self, ParameterKind, Values};
use ancor_compiler::bundle::Bundle;
use ancor_compiler::diagnostic::Source;
use ancor_compiler::name::Digest;
use ancor_compiler::requirement::Data;
use ancor_compiler::secret;
use ancor_store::{Lease, Write};
use jiff::Timestamp;

use crate::source::{Assignments, SpecFile};
use crate::state::catalogue::{
    self, Catalogue, Edition, Published, SPACE, TEMPLATE, Template, Terms,
};
use crate::state::context::Conductor;
use crate::state::record::{FILES, load_files, put, put_files};
use crate::stateless::Stateless;
use crate::{Error, Result};

impl Conductor {
    pub async fn templates(&self) -> Result<Vec<Template>> {
        Ok(self.catalogue().await?.offered().map(|it| it.template.clone()).collect())
    }

    pub async fn template(&self, name: &str) -> Result<Template> {
        Ok(self.catalogue().await?.edition(name)?.template.clone())
    }

    /// Its spec with its files, or another text with the same files.
    pub async fn template_spec(&self, name: &str, text: Option<&str>) -> Result<SpecFile> {
        self.spec_of(self.catalogue().await?.edition(name)?, text).await
    }

    /// `values` fix parameters, and add to those that the last version has fixed.
    pub async fn publish(
        &self,
        name: &str,
        file: &SpecFile,
        values: Assignments,
        terms: Terms,
    ) -> Result<Published> {
        catalogue::check_name(name)?;
        let (lease, catalogue) = self.hold_catalogue().await?;
        let known = catalogue.editions.get(name);
        // An example passes on nothing but its number.
        let own = known.filter(|it| it.template.published_at.is_some());
        let mut last = own.cloned().unwrap_or(Edition::blank(name));
        last.template.version = known.map_or(0, |it| it.template.version);
        let values = Values { kept: last.fixed.clone(), given: values, are_optional: true };
        self.check_sites(Stateless::new(file, &values, &self.library)?.spec())?;
        let (source, folders) = (file.source(), file.folders()?);
        let fixed = self.accept_values(source, &values).await?;

        let mut template = last.template.clone();
        template.parameters = catalogue::open_parameters(source, &fixed)?;
        terms.apply(&mut template)?;
        template.site.iter().try_for_each(|it| self.config.site(it).map(drop))?;
        (template.fixed, template.published_at) =
            (fixed.keys().cloned().collect(), Some(Timestamp::now()));
        let digests = folders.iter().map(|(name, it)| (name.clone(), it.digest())).collect();
        let text = source.text().into();
        let mut edition = Edition { template, text, folders: digests, fixed, is_withdrawn: false };
        let is_new = (&edition.text, &edition.folders, &edition.fixed)
            != (&last.text, &last.folders, &last.fixed);
        edition.template.version += u64::from(is_new);
        self.put_edition(&lease, &catalogue, &edition, folders).await?;

        let unbounded = edition.template.parameters.iter();
        let unbounded = unbounded.filter(|it| {
            it.kind == ParameterKind::Integer && it.max.is_none() && it.choices.is_empty()
        });
        let mut notes: Vec<_> = unbounded
            .map(|it| format!("`{}` has no `max`, so a requester can ask for any number", it.name))
            .collect();
        let behind = self.requests(&catalogue::Actor::operator("")).await?;
        let behind = behind.iter().filter(|it| it.template == name && it.offered.is_some());
        let (following, others): (Vec<_>, Vec<_>) = behind.partition(|it| it.is_coming);
        for (what, requests) in
            [("a server rolls it out to", following), ("it is offered to", others)]
        {
            let ids: Vec<_> = requests.iter().map(|it| it.id.as_str()).collect();
            notes.extend((!ids.is_empty()).then(|| format!("{what} {}", ids.join(", "))));
        }
        Ok(Published { template: edition.template, notes })
    }

    /// The environments that were made from it go on.
    pub async fn withdraw_template(&self, name: &str) -> Result<Template> {
        let (lease, catalogue) = self.hold_catalogue().await?;
        let (text, folders) = Default::default();
        let gone =
            Edition { text, folders, is_withdrawn: true, ..catalogue.edition(name)?.clone() };
        self.put_edition(&lease, &catalogue, &gone, BTreeMap::new()).await.map(|()| gone.template)
    }

    /// Also deletes the files that no template has any more.
    async fn put_edition(
        &self,
        lease: &Lease,
        catalogue: &Catalogue,
        edition: &Edition,
        folders: BTreeMap<String, Bundle>,
    ) -> Result<()> {
        let name = &edition.template.name;
        let others = catalogue.editions.values().filter(|it| it.template.name != *name);
        let needed: BTreeSet<_> =
            others.chain([edition]).flat_map(|it| it.folders.values()).collect();
        let unused = self.store.keys(SPACE, FILES).await?.into_iter();
        let unused = unused.filter(|it| !needed.contains(&Digest::from(it.as_str())));
        let mut batch: Vec<_> = unused.map(|key| Write::Delete { kind: FILES, key }).collect();
        for bundle in folders.values() {
            batch.push(put_files(&bundle.digest(), bundle)?);
        }
        batch.push(put(TEMPLATE, name.clone(), Some(edition))?);
        Ok(self.store.write(lease, batch).await?)
    }

    pub(super) async fn spec_of(&self, edition: &Edition, text: Option<&str>) -> Result<SpecFile> {
        let (source, mut folders) = (edition.source(), BTreeMap::new());
        for (name, digest) in &edition.folders {
            folders.insert(name.clone(), load_files(self.store(), SPACE, digest).await?);
        }
        SpecFile::posted(text.map(|it| Source::new(source.name(), it)).unwrap_or(source), folders)
    }

    /// Those that a spec takes, as their types, and with the secret ones sealed.
    pub(super) async fn accept_values(&self, source: &Source, values: &Values) -> Result<Data> {
        let arml::Checked { spec, diagnostics } = arml::check(source, values);
        let spec = spec.ok_or(Error::Invalid(diagnostics))?;
        let mut accepted = spec.values().clone();
        for (name, text) in spec.unsealed() {
            let sealed = self.catalogue_vault().await?.seal(text.as_str().unwrap_or_default())?;
            accepted.insert(name.clone(), secret::marker(&sealed));
        }
        Ok(accepted)
    }

    pub(super) async fn hold_catalogue(&self) -> Result<(Lease, Arc<Catalogue>)> {
        let lease = self.lease_briefly(SPACE).await?;
        self.refuse_unknown_catalogue_kinds().await?;
        Ok((lease, self.catalogue().await?))
    }
}
