//! Tests the dashboard pages on which an operator views and changes an environment.

use serde_json::json;

use super::chromium::{Browser, ENTER};
use super::served;
use crate::support::{assert_has, supervised};

const IS_SOUND: &str = "document.querySelector('#lines') && !document.querySelector('.error')";

/// Commits the plan that the page shows, and waits until the environment is deployed.
fn commit(browser: &Browser, plan: &str) {
    browser.sees(plan);
    browser.press("Commit");
    browser
        .waits("location.pathname.endsWith('/steps') && document.querySelector('#state.deployed')");
}

#[test]
#[ignore = "needs Chromium"]
fn an_operator_fixes_a_spec_reviews_commits_and_sees_the_new_instance_turn_healthy() {
    let (home, server) = served();
    let browser = Browser::new(&server.api.url);
    browser.open("/");
    browser.fill("#token", "wrong");
    browser.keys(ENTER);
    browser.sees("That token is wrong");
    browser.audit("sign-in");
    browser.fill("#token", server.api.token.as_ref().unwrap());
    browser.keys(ENTER);
    browser.sees("Nothing is deployed");
    browser.audit("overview-empty");

    let hook = "configure: while test -e $HOME/hold; do sleep 0.1; done";
    supervised::guestbook(
        &home,
        &["min: 3", "scale: { metric: memory, target: 90 }", "max: 6"],
        hook,
    );
    browser.click("production");
    browser.sees("5 healthy");
    browser.press("Spec");
    browser.waits(IS_SOUND);
    let line =
        home.read("quickstart.yaml").lines().position(|it| it.contains("min: 3")).unwrap() + 1;
    browser.eval("(it => { it.focus(); const at = it.value.indexOf('min: 3'); it.setSelectionRange(at, at + 6) })(document.getElementById('text'))");
    browser.keys("mni: 4");
    browser.has(&format!("#lines li:nth-child({line}).error"));
    browser.press("Review the plan");
    browser.sees("There is no plan until");
    assert_has(&browser.text(), &["did you mean min"]);
    browser.audit("spec");
    browser.press(&format!("Line {line}"));
    browser.keys("\u{e017}\u{e017}\u{e017}min");
    browser.waits(IS_SOUND);

    browser.press("Review the plan");
    browser.sees("1 to add, 1 to reconfigure, 0 to remove");
    browser.audit("plan");
    assert_eq!(home.instances("app").len(), 3);
    home.write("hold", "");
    browser.press("Commit");
    browser.has(".lane .step.configure.in_progress");
    browser.audit("steps-running");
    let new = home.instances("app").pop().unwrap();
    let chip = format!("#instance-{}", new.0["id"].as_str().unwrap());
    browser.press("Topology");
    browser.has(&format!("{chip}.starting"));
    browser.audit("environment-changing");
    browser.eval(&format!("document.querySelector('{chip}').focus()"));
    std::fs::remove_file(home.path("hold")).unwrap();
    // The chip must update in place. A page reload would make it lose the focus.
    browser.has(&format!("{chip}.healthy:focus"));
    browser.sees("6 healthy");
    browser.audit("environment");

    browser.keys(ENTER);
    browser.sees("Firewall");
    browser.sees("] configure (");
    let balancer = home.instances("balancer").remove(0);
    let admitted = format!("balancer: {}", balancer.0["ip_address"].as_str().unwrap());
    assert_has(&browser.text(), &[&admitted, "healthy", "\"dep_roles\""]);
    browser.audit("instance");
    browser.press("app");
    browser.has(".chart .line.target");
    browser.audit("role");
    browser.press("Steps");
    browser.sees("steps done");
    browser.audit("steps");
}

#[test]
#[ignore = "needs Chromium"]
fn every_action_shows_its_plan_first_and_a_failure_shows_the_way_on() {
    let (home, server) = served();
    let browser = Browser::signed_in(&server.api);
    browser.fill("#name", "production");
    browser.keys(ENTER);
    browser.sees("No mistake found");
    for (tab, text, name) in [
        ("Topology", "Nothing runs here", "environment"),
        ("Steps", "No steps yet", "steps"),
        ("History", "No change has", "history"),
    ] {
        browser.click(tab);
        browser.sees(text);
        browser.audit(&format!("{name}-empty"));
    }
    let edit = |keys: &str| {
        browser.click("Spec");
        let role = format!(
            "roles: {{ web: {{ implementations: {{ it: {{ stateful: true, run: exec sleep 600, {keys} }} }} }} }}"
        );
        browser.fill("#text", &role);
        browser.click("Review the plan");
    };
    edit("configure: ls");
    commit(&browser, "1 to add");

    browser.open("/environments/production/roles/web");
    browser.fill("#count", "2");
    browser.keys(ENTER);
    commit(&browser, "Scale web to 2");
    let old = home.instances("web");
    browser.click(old[1].name());
    browser.click("Replace…");
    browser.sees("--allow-data-loss");
    browser.audit("plan-refused");
    browser.click("A stateful instance may lose its data (--allow-data-loss)");
    browser.click("Plan again");
    commit(&browser, "Data is lost on");
    assert!(
        home.instances("web")[0].name() == old[0].name()
            && home.instances("web")[1].name() != old[1].name()
    );

    edit("configure: 'echo no disk; false'");
    browser.click("A stateful instance may lose its data (--allow-data-loss)");
    browser.click("Plan again");
    browser.click("Commit");
    browser.has("#state.unfinished");
    browser.sees("failed at its configure step");
    browser.audit("steps-failed");
    browser.click("Topology");
    browser.sees("1 failed");
    browser.audit("environment-failed");
    browser.click("Roll back…");
    commit(&browser, "1 to remove");

    browser.click("Topology");
    browser.click("Pause the supervisor");
    browser.sees("Resume the supervisor");
    supervised::kill(&home, &old[0]);
    browser.sees("1 failed");
    browser.click("Repair…");
    commit(&browser, old[0].name());
    home.ok("status");
    browser.click("History");
    browser.sees("Events");
    assert_has(&browser.text(), &["scale", "replace", "rollback", "repair", "failed"]);
    browser.audit("history");

    browser.click("Topology");
    browser.click("Remove…");
    browser.sees("2 to remove");
    browser.press("Commit");
    browser.sees("Nothing is deployed");
    assert_eq!(browser.console(), [""; 0]);
    drop(server);
    browser.sees("The server does not answer");
}

#[test]
#[ignore = "needs Chromium"]
fn a_thousand_instances_stay_readable_in_few_roles_or_in_many() {
    let (home, server) = served();
    let role = |min: usize, imports: serde_json::Value| {
        let exports = json!({ "http": { "type": "single_port", "protocol": "tcp" } });
        json!({ "min": min, "exports": exports, "imports": imports, "implementations": { "it": { "run": "exec sleep 600", "reload": "true" } } })
    };
    let few = json!({ "roles": { "front": role(9, json!({ "app": "http" })), "app": role(990, json!({ "db": "http" })), "db": role(1, json!({})) } });
    let mut many = json!({});
    for cell in 0..100 {
        let (app, db) = (format!("app{cell}"), format!("db{cell}"));
        (many["roles"][&app], many["roles"][&db]) =
            (role(8, json!({ &db: "http" })), role(2, json!({})));
        many["goals"][format!("cell{cell}")] = json!({ "roles": [app, db] });
    }
    let browser = Browser::signed_in(&server.api);
    for (name, spec) in [("few", few), ("many", many)] {
        home.write("spec.yaml", &spec.to_string());
        home.ok(&format!("-e {name} environment plan spec.yaml"));
        browser.open(&format!("/environments/{name}"));
        browser.sees("1000 planned");
        browser.audit(&format!("thousand-in-{name}"));
        assert_eq!(browser.eval("document.body.scrollHeight < 1100 && document.querySelectorAll('.picture .box').length > 1"), true);
    }
    browser.click("cell7");
    browser.has("#box-app7");
    browser.click("All roles");
    browser.sees("Page 1 of 4");
    browser.open("/environments/few/roles/app");
    browser.click("Next");
    browser.sees("Page 2 of 20");
    browser.audit("thousand-role");

    home.ok("init ecommerce .");
    let mut shop: serde_json::Value = serde_yaml::from_str(&home.read("ecommerce.yaml")).unwrap();
    for role in shop["roles"].as_object_mut().unwrap().values_mut() {
        role["implementations"] = json!({ "it": { "run": "exec sleep 600", "reload": "true" } });
        role.as_object_mut().unwrap().retain(|key, _| key != "failover" && key != "volumes");
    }
    home.write("spec.yaml", &shop.to_string().replace("\"number\":80,", ""));
    home.ok("-e shop environment plan spec.yaml");
    browser.open("/environments/shop");
    browser.audit("shop");
}
