//! Finds drift: how Docker's containers and volumes differ from what the model expects.

use std::collections::{BTreeMap, HashMap};

use bollard::models::ContainerSummaryStateEnum as State;
use bollard::query_parameters::ListVolumesOptions;
use futures_util::future::join_all;

use super::error::failed;
use super::{Docker, ENVIRONMENT_LABEL, SITE_LABEL};
use crate::error::{Error, Result};
use crate::layout::{Drift, DriftKind, Layout, SiteInstance};

/// Loads the rules, and saves nft's listing of them for `COMPARE` and for the next boot.
pub(super) const LOAD: &str = "nft -f - && nft list table inet ancor >/etc/ancor-firewall.new &&
    sync /etc/ancor-firewall.new && mv /etc/ancor-firewall.new /etc/ancor-firewall";
/// Prints `differs`, because the status alone could also mean that the container has just died.
const COMPARE: &str = r#"[ "$(nft list table inet ancor)" = "$(cat /etc/ancor-firewall)" ] ||
    { echo differs >&2; exit 1; }"#;

impl Docker {
    pub(super) async fn find_drift(&self, layout: &Layout) -> Result<Vec<Drift>> {
        let label = format!("{ENVIRONMENT_LABEL}={}", self.environment_id);
        let is_here = |labels: &HashMap<String, String>| {
            labels.get(SITE_LABEL).is_none_or(|it| it == self.site.name.as_str())
        };
        let prefix = format!("{}-", self.prefix);
        let short =
            |name: &str| name.trim_start_matches('/').trim_start_matches(&prefix).to_owned();
        let mut containers = self.containers("label", &label).await?;
        containers.retain(|it| it.labels.as_ref().is_some_and(is_here));
        let states: BTreeMap<_, _> = containers
            .iter()
            .filter_map(|it| Some((short(it.names.as_ref()?.first()?), it.state)))
            .collect();

        let of_instance = async |it: &SiteInstance| {
            let name = &it.placement.name;
            let (kind, detail) = match states.get(name) {
                None => (DriftKind::Missing, "its container is gone".into()),
                Some(Some(State::RUNNING)) => {
                    let exec = self.exec(&it.placement);
                    match exec.run_script("check the firewall", COMPARE, "").await.err()? {
                        Error::Hook { output, .. } if output.ends_with("differs") => {
                            (DriftKind::Rules, "its nftables table has changed".into())
                        }
                        error => (DriftKind::Unreachable, error.to_string()),
                    }
                }
                Some(_) => (DriftKind::Stopped, "its container is not running".into()),
            };
            Some(layout.drift(kind, name, detail))
        };
        let mut found = Vec::new();
        for batch in layout.running().collect::<Vec<_>>().chunks(8) {
            let checks: Vec<_> = batch.iter().copied().map(of_instance).collect();
            found.extend(join_all(checks).await.into_iter().flatten());
        }
        for name in states.keys().filter(|name| !layout.has_instance(name)) {
            let detail = "the container belongs to no instance";
            found.push(layout.drift(DriftKind::Stray, name, detail));
        }

        let options = ListVolumesOptions { filters: Some([("label".into(), vec![label])].into()) };
        let listed =
            self.engine.list_volumes(Some(options)).await.map_err(failed("list volumes"))?;
        let volumes = listed.volumes.iter().flatten().filter(|it| is_here(&it.labels));
        let volumes: Vec<_> = volumes.map(|it| short(&it.name)).collect();
        found.extend(layout.compare_volumes(&volumes.iter().map(String::as_str).collect()));
        Ok(found)
    }
}
