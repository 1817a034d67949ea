//! The metrics that Prometheus scrapes.

use std::time::Instant;

use ancor_conductor::reconcile::DecisionKind;
use ancor_conductor::state::Context;
use ancor_conductor::state::job_runs::JobState;
use ancor_conductor::{Result, jobs, notify, query};
use axum::extract::{MatchedPath, Request};
use axum::http::Method;
use axum::middleware::Next;
use axum::response::Response;
use jiff::Timestamp;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::text::word;

type Labels = Vec<(&'static str, String)>;

/// Counts this server's activity. Metrics about environments are read from the store at each
/// scrape.
pub(super) struct Metrics {
    requests: Family<Labels, Counter>,
    seconds: Family<Labels, Histogram, fn() -> Histogram>,
    changes: Family<Labels, Counter>,
    takeovers: Counter,
    decisions: Family<Labels, Counter>,
}

impl Default for Metrics {
    fn default() -> Self {
        let (requests, changes, takeovers, decisions) = Default::default();
        let buckets: fn() -> _ = || Histogram::new(exponential_buckets(0.001, 4.0, 8));
        let seconds = Family::new_with_constructor(buckets);
        Self { requests, seconds, changes, takeovers, decisions }
    }
}

impl Metrics {
    /// Labels hold only route patterns and known methods, so that a client cannot add series.
    pub async fn measure(&self, request: Request, next: Next) -> Response {
        let route = request.extensions().get::<MatchedPath>().map_or("none", MatchedPath::as_str);
        let is_known =
            matches!(*request.method(), Method::GET | Method::POST | Method::PUT | Method::DELETE);
        let method = if is_known { request.method().as_str() } else { "other" };
        let (mut labels, began) = (Labels::with_capacity(3), Instant::now());
        labels.extend([("method", method.into()), ("route", route.into())]);
        let response = next.run(request).await;
        self.seconds.get_or_create(&labels).observe(began.elapsed().as_secs_f64());
        labels.push(("status", response.status().as_str().into()));
        self.requests.get_or_create(&labels).inc();
        response
    }

    pub fn count_change(&self, outcome: &str) {
        self.changes.get_or_create(&vec![("outcome", outcome.into())]).inc();
    }

    pub fn count_decision(&self, kind: DecisionKind) {
        self.decisions.get_or_create(&vec![("kind", word(kind))]).inc();
    }

    pub fn count_takeover(&self) {
        self.takeovers.inc();
    }

    pub async fn render(&self, context: &Context) -> Result<String> {
        let [states, instances, health, supervision] = <[Family<Labels, Gauge>; 4]>::default();
        let [backup_ages, backup_failures, job_failures] = <[Family<Labels, Gauge>; 3]>::default();
        for read_model in query::load_read_models(context, None).await? {
            let environment = ("environment", read_model.name().to_owned());
            let labels = |state: &str| vec![environment.clone(), ("state", state.to_owned())];
            let state = read_model.summary().state;
            for it in ["empty", "planned", "changing", "unfinished", "deployed", "removed"] {
                states.get_or_create(&labels(it)).set((it == state).into());
            }
            let now = query::show_supervision(context, read_model.name()).await?;
            supervision.get_or_create(&labels("watched")).set(now.watched.into());
            supervision.get_or_create(&labels("paused")).set(now.paused.into());
            supervision.get_or_create(&labels("braked")).set(now.brake.is_some().into());
            for (role, last) in read_model.last_backups(context).await? {
                let labels = vec![environment.clone(), ("role", role.to_string())];
                backup_failures.get_or_create(&labels).set(last.error.is_some().into());
                if let Some(at) = last.created_at {
                    backup_ages
                        .get_or_create(&labels)
                        .set(Timestamp::now().duration_since(at).as_secs());
                }
            }
            for job in jobs::stored_rows(context, &read_model).await? {
                let last = job.runs.iter().rfind(|it| it.state != JobState::Running);
                let has_failed = last.is_some_and(|it| it.has_failed());
                job_failures
                    .get_or_create(&vec![environment.clone(), ("name", job.name)])
                    .set(has_failed.into());
            }
            for row in query::list_instances(context, &read_model, None).await? {
                let labels =
                    |last| vec![environment.clone(), ("role", row.facts.role.to_string()), last];
                instances.get_or_create(&labels(("stage", word(row.facts.stage)))).inc();
                health.get_or_create(&labels(("health", word(row.facts.health)))).inc();
            }
        }
        let waiting = ConstGauge::new(notify::notifications_waiting(context).await? as i64);
        let (decisions, seconds) = (self.decisions.clone(), self.seconds.clone());
        let mut registry = Registry::with_prefix("ancor");
        registry.register("environment_state", "1 for the state that an environment is in", states);
        registry.register("instances", "Instances, the planned ones too", instances);
        registry.register("instance_health", "Instances, by their last check", health);
        registry.register("supervision", "1 for each state of supervision that holds", supervision);
        registry.register(
            "backup_age_seconds",
            "The age of a role's last good backup",
            backup_ages,
        );
        registry.register(
            "backup_failed",
            "1 if a role's latest backup has failed",
            backup_failures,
        );
        registry.register(
            "job_failed",
            "1 if a job's latest run that has ended did not succeed",
            job_failures,
        );
        registry.register("notifications_waiting", "Notifications not yet delivered", waiting);
        registry.register("decisions", "Decisions of this server's supervisor", decisions);
        registry.register("changes", "Changes that this server has run", self.changes.clone());
        registry.register("takeovers", "Changes taken over from others", self.takeovers.clone());
        registry.register("http_requests", "Requests answered", self.requests.clone());
        registry.register("http_request_duration_seconds", "Time to a response's headers", seconds);
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = prometheus_client::encoding::text::encode(&mut text, &registry);
        Ok(text)
    }
}
