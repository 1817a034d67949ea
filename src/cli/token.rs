//! `ancor token`: creating, listing and revoking API tokens.

use ancor_conductor::Result;
use ancor_conductor::state::token::{Grant, Scope};
use clap::Subcommand;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};

use super::output;
use super::session::{Cli, Status, done};
use crate::api::operations::tokens::{CreateToken, ListTokens, RevokeToken, TokenId, TokenRequest};
use crate::api::{Json, Path};
use crate::text::{joined, time, word};

#[derive(Subcommand)]
pub enum TokenCommand {
    /// Create a token and print it. It cannot be shown again
    Create {
        /// A name that identifies the token in lists and in the server's log
        name: String,
        /// What the token allows. With -e, the token is restricted to that environment
        #[arg(long = "scope", required = true, value_name = "SCOPE")]
        #[arg(value_delimiter = ',', value_parser = scope())]
        scopes: Vec<Scope>,
    },
    /// List the tokens that are not revoked
    List,
    /// Revoke a token, at once and on every server
    Revoke {
        /// The token's name or id
        token: String,
    },
}

fn scope() -> impl TypedValueParser<Value = Scope> {
    let scopes = [
        ("hiera", "Look up instances' data, and post Puppet's reports"),
        ("read", "List and watch"),
        ("plan", "Check specs and write plan files"),
        ("request", "Request environments from templates, and see those requests"),
        ("operate", "Everything, which includes running code"),
    ];
    PossibleValuesParser::new(scopes.map(|(name, help)| PossibleValue::new(name).help(help)))
        .try_map(|name| serde_json::from_value(name.into()))
}

impl Cli {
    /// `only` is the environment given with `-e`, to which a new token is restricted.
    pub async fn token(&self, command: TokenCommand, only: Option<String>) -> Result<Status> {
        match command {
            TokenCommand::Create { name, scopes } => {
                let reach = only.clone().unwrap_or("all environments".into());
                let request =
                    TokenRequest { name, scopes: scopes.into_iter().collect(), environment: only };
                let new = self.call::<CreateToken>(Json(request)).await?;
                let notice = format!("Created the token {}, for {reach}.", new.facts.id);
                output::eprint(format_args!("{notice} It is not shown again."));
                done(self.json, &new, new.token.clone())
            }
            TokenCommand::List => {
                let header = ["ID", "NAME", "SCOPES", "ENVIRONMENT", "CREATED"];
                output::rows(self.json, &self.call::<ListTokens>(()).await?, header, |it| {
                    let Grant { name, scopes, environment } = it.grant.clone();
                    let environment = environment.unwrap_or("all".into());
                    let scopes = joined(scopes.iter().map(word));
                    [it.id.clone(), name, scopes, environment, time(it.created_at)]
                });
                Ok(0)
            }
            TokenCommand::Revoke { token } => {
                let revoked = self.call::<RevokeToken>(Path(TokenId(token))).await?;
                let text = format!("Revoked {} ({}).", revoked.grant.name, revoked.id);
                done(self.json, revoked, text)
            }
        }
    }
}
