//! Publishing templates, and the requests for environments that are made from them.

mod fulfilment;
mod requests;
mod templates;
