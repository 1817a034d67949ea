//! Listing secrets and certificates.

use ancor_conductor::Result;
use ancor_conductor::state::credentials::Credential;

use crate::api::{Caller, List, Operation, Path, Slug};

pub struct ListSecrets;

impl Operation for ListSecrets {
    const ROUTE: &str = "GET /v1/environments/{slug}/secrets";
    const ABOUT: &str = "List secrets and certificates, without their values";
    type Input = Path<Slug>;
    type Reply = List<Credential>;

    async fn run(caller: &Caller, Path(Slug { slug }): Self::Input) -> Result<Vec<Credential>> {
        Ok(caller.read_model(&slug).await?.credentials())
    }
}
