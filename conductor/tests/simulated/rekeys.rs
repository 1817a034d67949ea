//! Crashes a rekey just before and just after each write to the store, and races changes with it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use ancor_compiler::name::Digest;
use ancor_conductor::Result;
use ancor_conductor::change::{self, Change, Edit, Request, StageOptions};
use ancor_conductor::config::{Config, Key, KeySource};
use ancor_conductor::executor::Controls;
use ancor_conductor::source::Library;
use ancor_conductor::state::Context;
use ancor_conductor::state::rekey::{Rekeyed, rekey};
use ancor_store::{Record, Store, Write};
use regex_lite::Regex;
use tempfile::TempDir;

use crate::cloud::Cloud;
use crate::spec;

const OLD: &str = "the old key, of at least 32 characters";
const NEW: &str = "the new key, of at least 32 characters";

const SPEC: &str = "
parameters: { token: { type: string, secret: true } }
goals: { all: { roles: [app, db] } }
roles:
  app:
    min: 2
    exports: { peer: { type: single_port, protocol: tcp } }
    imports: { db: sql, app: peer }
    data: { token: { param: token } }
    implementations: { it: { run: app, reload: hup } }
  db:
    data: { token: { param: token } }
    exports: { sql: { type: single_port, protocol: tcp, secrets: [password] } }
    implementations: { it: { run: db, reload: hup } }
";

struct Machine {
    cloud: Cloud,
    home: TempDir,
}

type Records = BTreeMap<String, Vec<Record>>;

impl Machine {
    fn on(cloud: Cloud) -> Self {
        let home = tempfile::tempdir().unwrap();
        fs::write(home.path().join("secret.key"), OLD).unwrap();
        fs::write(home.path().join("new"), NEW).unwrap();
        Self { cloud, home }
    }

    /// `first` has a history. `second` has a pending plan that renames a role and replaces
    /// every instance, so that its steps name a configuration that no record has.
    async fn deployed() -> Self {
        let this = Self::on(Cloud::default());
        let context = this.context(None);
        for (name, token) in [("first", "one"), ("first", "two"), ("second", "one")] {
            run(stage(&context, name, SPEC, token).await.unwrap()).await.unwrap();
        }
        let renamed = SPEC.replace("app, db", "app, base").replace("{ db: sql", "{ base: sql");
        let renamed = renamed.replace("  db:\n", "  base:\n    renamed_from: db\n");
        let renamed = renamed.replace("run: app", "run: app2").replace("run: db", "run: db2");
        stage(&context, "second", &renamed, "one").await.unwrap().save().await.unwrap();
        this
    }

    /// Uses the key in the home folder, unless `key` is given.
    fn context(&self, key: Option<&str>) -> Context {
        let given = |it: &str| KeySource::Given(Key::new(it.as_bytes(), "a variable").unwrap());
        let config = Config { key: key.map_or(KeySource::Home, given), ..Config::default() };
        let (store, connector) = (Box::new(self.cloud.clone()), Box::new(self.cloud.clone()));
        Context::new(self.home.path().into(), config, Library::default(), store, connector)
    }

    async fn rekey(&self, key: Option<&str>) -> Result<Rekeyed> {
        Box::pin(rekey(&self.context(key), &self.home.path().join("new"), None)).await
    }

    /// Returns false if the rekey ended before that moment.
    async fn crash_rekey(&self, key: Option<&str>, moment: usize) -> bool {
        let now = self.cloud.state().moments;
        self.cloud.state().crash_at = Some(now + moment);
        let has_crashed = tokio::select! {
            biased;
            () = self.cloud.crash.notified() => true,
            outcome = self.rekey(key) => outcome.map(|_| false).unwrap(),
        };
        self.cloud.state().crash_at = None;
        has_crashed
    }

    async fn records(&self) -> Records {
        let mut all = Records::new();
        for space in self.cloud.stamps().await.unwrap().keys() {
            let kinds = self.cloud.kinds(space).await.unwrap();
            let kinds: Vec<_> = kinds.iter().map(String::as_str).collect();
            all.insert(space.clone(), self.cloud.read(space, &kinds).await.unwrap());
        }
        all
    }

    /// What is wrong with a store that had the records `before` until a rekey began.
    async fn problems(&self, before: &Records) -> Vec<String> {
        let (context, now, mut found) = (self.context(None), self.records().await, Vec::new());
        for name in ["first", "second"] {
            let (old, new) = (sealed_texts(&before[name]), sealed_texts(&now[name]));
            if old.len() != new.len() || (old != new && !old.is_disjoint(&new)) {
                found.push(format!("{name} has two keys"));
            }
            for (key, sealed) in context.environment(name).await.unwrap().secrets.iter() {
                if key.split_once(':').is_some_and(|it| it.1 != Digest::of_parts([sealed]).as_str())
                {
                    found.push(format!("{key} marks another value"));
                }
            }
            match stage(&context, name, SPEC, if name == "first" { "two" } else { "one" }).await {
                Ok(change) if change.report().steps.is_empty() => {}
                Ok(_) => found.push(format!("{name} has steps")),
                Err(error) => found.push(format!("{name}: {error}")),
            }
        }
        found
    }
}

fn sealed_texts(records: &[Record]) -> BTreeSet<String> {
    let sealed = Regex::new(r#"sealed:[^"]+"#).unwrap();
    let texts = Vec::from_iter(records.iter().map(|it| String::from_utf8_lossy(&it.value)));
    texts.iter().flat_map(|it| sealed.find_iter(it)).map(|it| it.as_str().into()).collect()
}

async fn stage<'a>(
    context: &'a Context,
    name: &str,
    text: &str,
    token: &str,
) -> Result<Change<'a>> {
    let file = spec(text);
    let edit = Edit { values: [("token".into(), token.into())].into(), ..Edit::of(&file) };
    let mut options = StageOptions::default();
    options.waivers.any_downtime = true;
    Box::pin(change::stage(context, name, Request::Spec(edit), &options)).await
}

async fn run(change: Change<'_>) -> Result<()> {
    let halt = tokio::sync::watch::channel(false).1;
    let controls =
        Controls { parallelism: None, retries: 0, observer: &|_| {}, halt, controller: None };
    Box::pin(change.run(&controls)).await.map(drop)
}

#[tokio::test(start_paused = true)]
async fn after_a_crash_at_any_write_everything_works_and_a_second_run_finishes() {
    let start = Machine::deployed().await;
    let before = start.records().await;
    let whole = Machine::on(start.cloud.copy());
    assert_eq!(whole.rekey(None).await.unwrap().environments, ["first", "second"]);
    let after = whole.records().await;
    assert!(sealed_texts(&before["first"]).is_disjoint(&sealed_texts(&after["first"])));

    for moment in 0.. {
        let machine = Machine::on(start.cloud.copy());
        if !machine.crash_rekey(None, moment).await {
            assert!(moment >= 8, "only {moment} moments");
            break;
        }
        assert_eq!(machine.problems(&before).await, [""; 0], "at {moment}");
        if let Err(error) = machine.rekey(None).await {
            assert!(error.to_string().contains("already has the key"), "at {moment}: {error}");
        }
        assert!(machine.records().await == after, "at {moment}");
        let files = fs::read_dir(machine.home.path()).unwrap().map(|it| it.unwrap().path());
        let files = files.filter(|it| it.to_str().unwrap().contains("secret.key"));
        let files = BTreeSet::from_iter(files).into_iter();
        assert_eq!(Vec::from_iter(files.map(|it| fs::read_to_string(it).unwrap())), [NEW, OLD]);

        // Once it has begun, the new key alone can finish it.
        let machine = Machine::on(start.cloud.copy());
        machine.crash_rekey(Some(OLD), moment).await;
        let _ = machine.rekey(Some(NEW)).await;
        assert!(machine.records().await == *if moment == 0 { &before } else { &after });
    }

    let context = whole.context(None);
    let options = StageOptions::default();
    let pending = change::stage(&context, "second", Request::Commit, &options).await.unwrap();
    assert!(!pending.report().steps.is_empty());
    run(pending).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn the_check_notices_a_record_that_a_rekey_has_missed() {
    let start = Machine::deployed().await;
    let before = start.records().await;
    start.rekey(None).await.unwrap();
    for (kinds, problem) in [(&["spec"][..], "two keys"), (&["wiring", "instance"], "has steps")] {
        let machine = Machine::on(start.cloud.copy());
        fs::write(machine.home.path().join("secret.key"), NEW).unwrap();
        let missed = before["first"].iter().filter(|it| kinds.contains(&it.kind.as_str()));
        let missed = missed.cloned().map(Write::Put).collect();
        machine.cloud.write_unleased("first", missed).await.unwrap();
        let found = machine.problems(&before).await;
        assert!(found.iter().any(|it| it.contains(problem)), "{found:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn no_change_stores_a_secret_under_the_old_key() {
    let machine = Machine::deployed().await;
    let (stale, before) = (machine.context(Some(OLD)), machine.records().await);
    let refusal = async |name| stage(&stale, name, SPEC, "new").await.err().unwrap().to_string();
    let running = stage(&stale, "second", SPEC, "new").await.unwrap();
    assert_eq!(machine.rekey(None).await.unwrap_err().code(), "locked");
    assert!(machine.records().await == before);
    drop(running);

    // These environments are not stored yet, so the rekey cannot wait for their leases.
    let to_run = stage(&stale, "third", SPEC, "one").await.unwrap();
    let to_save = stage(&stale, "fourth", SPEC, "one").await.unwrap();
    assert!(machine.crash_rekey(None, 1).await);
    assert!(refusal("fifth").await.contains("finish it with `ancor state rekey"));
    machine.rekey(None).await.unwrap();
    let after = machine.records().await;
    for error in [run(to_run).await.unwrap_err(), to_save.save().await.unwrap_err()] {
        assert!(error.to_string().contains("has given the store another key"), "{error}");
    }
    assert!(refusal("first").await.contains("does not open the secrets of `first`"));
    assert!(refusal("fifth").await.contains("another key, which is not in a variable"));
    assert!(machine.records().await == after);
}
