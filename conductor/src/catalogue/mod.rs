//! The catalogue: operators publish templates, and users request environments from them.

mod error;
mod fulfilment;
mod requests;
mod templates;

pub use fulfilment::{due_requests, fulfil};
pub use requests::{act_on_request, create_request, list_requests, show_request};
pub use templates::{list_templates, publish, show_template, template_spec, withdraw_template};
