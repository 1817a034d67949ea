//! Scenarios that must pass on every site, for a system with a balancer in front of app instances.

use ancor_compiler::plan::Action;
use ancor_conductor::change::{self, Request, StageOptions};
use ancor_conductor::config::Config;
use ancor_conductor::executor::Controls;
use ancor_conductor::source::Library;
use ancor_conductor::state::Context;
use serde_json::{Value, json};

use super::load::{Post, during};
use super::{Home, assert_has, block_on, succeeded};

pub struct Tiers<'a> {
    pub home: &'a Home,
    pub balancer: &'static str,
    pub app: &'static str,
    pub clients: &'a [Post],
}

impl Tiers<'_> {
    /// Adds an instance and removes an old one, so the new instance must take over part of the
    /// load.
    pub fn growing_and_shrinking_under_load_fails_no_request(&self) {
        let Tiers { home, balancer, app, clients } = *self;
        let mut expected = home.configures();
        let (old, balancer) = (home.instances(app).remove(0), home.instances(balancer).remove(0));
        let failures = during(&home.endpoint(), clients, || {
            home.ok(&format!("instance add {app}"));
            home.ok(&format!("instance remove {}", old.name()));
        });
        assert_eq!(failures, [""; 0]);

        let new = home.instances(app).pop().unwrap();
        expected.remove(old.name());
        expected.insert(new.name().into(), 1);
        *expected.get_mut(balancer.name()).unwrap() += 2;
        assert_eq!(home.configures(), expected, "only the importer is reconfigured");
        let members = home.json(&format!("hiera {} imports.{app}", balancer.name()));
        assert!(members.get(new.name()).is_some() && members.get(old.name()).is_none());
    }

    /// The control for the previous scenario: destroying a member before it is withdrawn and
    /// drained must make requests fail.
    pub fn shrinking_in_a_broken_order_fails_requests(&self) {
        let Tiers { home, app, clients, .. } = *self;
        home.ok(&format!("instance add {app}"));
        let leaver = home.instances(app).remove(0);
        let broken = async {
            let home = home.path("home");
            let config = Config::find(&home, None)?;
            let context =
                Context::open(&home, config, Library::default(), Default::default()).await?;
            let request = Request::RemoveInstance { name: leaver.name() };
            let mut change =
                change::stage(&context, "production", request, &StageOptions::default()).await?;
            let steps = &mut change.unverified_plan().steps;
            let [configure, drain, destroy] = ["configure", "drain", "destroy"]
                .map(|kind| steps.iter().position(|step| step.action.kind() == kind).unwrap());
            steps[drain].action = Action::Await { role: None };
            steps[drain].after.clear();
            steps[destroy].after.retain(|&earlier| earlier > drain);
            steps[configure].after.push(destroy);
            let halt = tokio::sync::watch::channel(false).1;
            change
                .run(&Controls {
                    parallelism: Some(8),
                    retries: 0,
                    observer: &|_| {},
                    halt,
                    controller: None,
                })
                .await
        };
        let failures = during(&home.endpoint(), clients, || block_on(broken).unwrap());
        assert!(!failures.is_empty(), "the load cannot see a dropped request");
    }

    /// `spoil` is a shell line that makes the balancer's reload fail, and `mend` is one that undoes
    /// it.
    pub fn a_removal_whose_importer_fails_leaves_the_member_running(
        &self,
        spoil: &str,
        mend: &str,
    ) {
        let Tiers { home, balancer, app, clients } = *self;
        home.ok(&format!("instance add {app}"));
        let (leaver, balancer) =
            (home.instances(app).remove(0), home.instances(balancer).remove(0));
        succeeded(home.exec(&balancer, spoil));
        let failures = during(&home.endpoint(), clients, || {
            let error = home.fails(&format!("instance remove {}", leaver.name()));
            assert_has(&error, &[&format!("{} failed at its configure step", balancer.name())]);
            // A retry must fail too, and must not assume that the balancer already has its new
            // list.
            home.fails("environment commit");
        });
        assert_eq!(failures, [""; 0]);
        assert_eq!(home.instances(app)[0].0["stage"], "deploy");
        let connect = format!("bash -c ': </dev/tcp/{}'", leaver.address("http").replace(':', "/"));
        succeeded(home.exec(&balancer, &connect));

        succeeded(home.exec(&balancer, mend));
        home.ok("environment commit");
        assert!(home.instances(app).iter().all(|it| it.name() != leaver.name()));
    }

    pub fn a_second_commit_does_nothing(&self, spec: &str) {
        let home = self.home;
        let state = || (home.configures(), home.list("instance"), home.list("task"));
        let before = state();
        for line in
            ["environment commit", &format!("environment plan {spec}"), "environment commit"]
        {
            let plan: Value = home.json(line);
            assert_eq!((&plan["steps"], &plan["changes"]), (&json!([]), &json!([])));
        }
        assert_eq!(state(), before);
    }
}
