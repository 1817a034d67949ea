//! The tokens that give access to a server.

use std::collections::BTreeSet;

use ancor_conductor::Result;
use ancor_conductor::state::token::{self, Grant, NewToken, Scope, Token};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::api::{Caller, Created, Json, List, Operation, Path, Resource};

pub struct ListTokens;

impl Operation for ListTokens {
    const ROUTE: &str = "GET /v1/tokens";
    const ABOUT: &str = "List the tokens that are not revoked";
    type Input = ();
    type Reply = List<Token>;

    async fn run(caller: &Caller, (): Self::Input) -> Result<Vec<Token>> {
        token::list(&caller.context).await
    }
}

// Unknown fields are denied so that a mistyped `environment` cannot create an unrestricted token.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct TokenRequest {
    /// A name that identifies the token in lists and in the server's log.
    pub name: String,
    pub scopes: BTreeSet<Scope>,
    /// Restricts the token to this environment.
    pub environment: Option<String>,
}

pub struct CreateToken;

impl Operation for CreateToken {
    const ROUTE: &str = "POST /v1/tokens";
    const ABOUT: &str = "Create a token\n\n\
        Only this response contains the token's text.";
    type Input = Json<TokenRequest>;
    type Reply = Created<NewToken>;

    async fn run(caller: &Caller, Json(request): Self::Input) -> Result<NewToken> {
        let TokenRequest { name, scopes, environment } = request;
        token::create(&caller.context, Grant { name, scopes, environment }).await
    }
}

impl Resource for NewToken {}

#[derive(Serialize, Deserialize, IntoParams)]
#[into_params(names("id"), parameter_in = Path)]
pub struct TokenId(
    /// The token's id or name.
    pub String,
);

pub struct RevokeToken;

impl Operation for RevokeToken {
    const ROUTE: &str = "DELETE /v1/tokens/{id}";
    const ABOUT: &str = "Revoke a token";
    type Input = Path<TokenId>;
    type Reply = Json<Token>;

    async fn run(caller: &Caller, Path(TokenId(id)): Self::Input) -> Result<Token> {
        token::revoke(&caller.context, &id).await
    }
}
