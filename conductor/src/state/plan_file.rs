//! A plan file holds a plan and everything needed to run it. It is a tar archive of `plan.json`,
//! the bundles under `files/`, and a `digest` of both.

use std::collections::BTreeMap;

use ancor_compiler::bundle::{Bundle, File};
use ancor_compiler::name::Digest;
use ancor_sites::files;
use serde::{Deserialize, Serialize};

use super::lossless::{self, ReadError};
use super::{Header, Pending, StateError};
use crate::source::filtered;
use crate::{Error, Result};

pub(crate) const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize, Clone)]
pub struct PlanFile {
    pub(crate) format: u32,
    pub(crate) environment: String,
    /// Lets a first plan create the environment that it was planned for.
    pub(crate) header: Header,
    /// The environment's blueprint at planning time.
    pub(crate) basis: Option<Digest>,
    pub(crate) pending: Pending,
    #[serde(skip)]
    pub(crate) bundles: BTreeMap<Digest, Bundle>,
}

impl PlanFile {
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let write = || {
            let mut archive = Bundle::default();
            archive.insert("plan.json", File::new(serde_json::to_vec(self)?));
            for (digest, bundle) in &self.bundles {
                archive.overlay(bundle.inside(&format!("files/{digest}")));
            }
            archive.insert("digest", File::new(archive.digest().as_str()));
            files::to_tar(&archive)
        };
        write().map_err(Error::io("pack", "the plan"))
    }

    pub fn from_bytes(name: &str, bytes: &[u8]) -> Result<Self> {
        let damaged = || StateError::InvalidPlanFile { file: name.into() };
        let archive = files::from_tar(bytes).map_err(|_| damaged())?;
        let content = filtered(&archive, |path| path != "digest");
        let digest = content.digest();
        let is_intact =
            archive.get("digest").is_some_and(|it| *it.bytes == *digest.as_str().as_bytes());
        let json = content.get("plan.json").filter(|_| is_intact).ok_or_else(damaged)?;
        let plan: Self = lossless::from_slice(&json.bytes).map_err(|cause| match cause {
            ReadError::UnknownField(_) => StateError::NewerPlanFile { file: name.into(), cause },
            ReadError::Json(_) => damaged(),
        })?;
        if plan.format != FORMAT {
            return Err(damaged().into());
        }
        let bundle = |digest: &Digest| (digest.clone(), content.folder(&format!("files/{digest}")));
        Ok(Self { bundles: plan.pending.revision.files().map(bundle).collect(), ..plan })
    }
}
