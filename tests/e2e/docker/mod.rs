//! The `docker` site with real Puppet, on networks that have no route out.

mod blog;
mod puppet;
mod site;

use std::process::Command;
use std::sync::OnceLock;

use crate::support::{CHECKOUT, Home, succeeded};

fn docker(line: &str) -> String {
    succeeded(Command::new("docker").args(line.split(' ')).output().unwrap())
}

/// A home whose `docker` site has no internet, asks no registry, and has these further keys.
fn home_with(keys: &str) -> Home {
    let home = Home::new();
    let site = format!("provider: docker, internet: false, base_image: mmdebstrap, {keys}");
    home.write(
        "home/ancor.yaml",
        &format!("default_site: docker\nsites: {{ docker: {{ {site} }} }}"),
    );
    home
}

/// The filter for the containers and networks of a home's environment.
fn own(home: &Home) -> String {
    format!(
        "--filter label=ancor.environment={}",
        home.list("environment")[0]["id"].as_str().unwrap()
    )
}

/// The blog's image, which `ancor` builds if the engine lacks it. Every test shares it.
fn image() -> &'static str {
    static IMAGE: OnceLock<String> = OnceLock::new();
    IMAGE.get_or_init(|| {
        let home = home_with("");
        let blog = std::fs::read_to_string(format!("{CHECKOUT}/arml-examples/blog.yaml")).unwrap();
        let mut spec: serde_json::Value = serde_yaml::from_str(&blog).unwrap();
        for role in spec["roles"].as_object_mut().unwrap().values_mut() {
            role["min"] = 0.into();
        }
        spec["roles"]["probe"] =
            serde_json::json!({ "implementations": { "it": { "configure": "true" } } });
        home.up(&spec.to_string());
        docker(&format!("ps {} --format {{{{.Image}}}}", own(&home))).trim().into()
    })
}

fn home_on_shared_image(keys: &str) -> Home {
    home_with(&format!("image: '{}', {keys}", image()))
}
