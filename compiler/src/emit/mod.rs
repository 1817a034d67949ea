//! Renders the system model as instance data, Hiera files, templates, `model.json` and pictures.

mod credentials;
mod data;
mod endpoints;
mod helpers;
mod hiera;
mod layout;
mod model;
mod picture;
mod svg;
mod template;

pub use credentials::TLS_FILES;
pub(crate) use data::{MEMBER_KEYS, RESERVED_KEYS};
pub use data::{all_instances, instance_data};
pub use endpoints::{Endpoint, Endpoints, endpoints};
pub use hiera::hiera_for_environment;
pub use layout::{Layout, Route};
pub use model::model_file;
pub use picture::Picture;
pub use svg::TooLarge;
pub(crate) use template::check_template;
pub use template::{
    Folder, NOT_A_TEMPLATE, TemplateError, check_env, render_env, render_user_data,
    render_without_outputs,
};

use crate::bundle::File;

pub fn json_file(value: &serde_json::Value) -> File {
    File::new(format!("{value:#}\n"))
}
