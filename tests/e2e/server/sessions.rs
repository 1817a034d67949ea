//! Tests access to the dashboard's pages and forms, with plain HTTP requests instead of a browser.

use super::deployed;
use crate::support::server::{Answer, Api, Server};
use crate::support::{Home, assert_has, rig};

/// The routes, grouped by the scope that they need. A form's fields follow a `?`.
const ROUTES: [(&str, &str); 20] = [
    ("read", "GET /environments/production"),
    ("read", "GET /environments/production/steps"),
    ("read", "GET /environments/production/history"),
    ("read", "GET /environments/production/roles/back"),
    ("read", "GET /environments/production/instances/INSTANCE"),
    ("read", "GET /hosts"),
    ("request", "GET /templates"),
    ("request", "GET /templates/etcd"),
    ("request", "GET /requests"),
    ("request", "POST /templates/etcd?label=mine"),
    ("operate", "GET /environments/production/spec"),
    ("operate", "POST /environments/production/spec?text=roles"),
    ("operate", "POST /environments/production/plan?action=remove"),
    ("operate", "POST /environments/production/commit?action=remove&fingerprint=stale"),
    ("operate", "POST /environments/production/control?action=pause"),
    ("operate", "POST /environments?name=another"),
    ("operate", "GET /publish"),
    ("operate", "GET /publish?name=etcd"),
    ("operate", "POST /publish?publish=on&name=new&description=new&text=roles: {a: {}}"),
    ("operate", "POST /templates/blog/withdraw?"),
];

struct Visitor {
    api: Api,
    cookie: String,
}

impl Visitor {
    fn sign_in(api: &Api) -> Self {
        let mut this = Self { api: api.with(None), cookie: String::new() };
        let answer = this.visit(&format!("POST /sign-in?token={}", api.token.as_ref().unwrap()));
        let cookie = answer.headers["set-cookie"].to_str().unwrap();
        assert!(
            cookie.contains("HttpOnly; SameSite=Lax")
                && !cookie.contains(api.token.as_ref().unwrap())
        );
        this.cookie = cookie.split(';').next().unwrap().into();
        this
    }

    fn visit(&self, route: &str) -> Answer {
        self.visit_with(route, &[("origin", &self.api.url)])
    }

    fn visit_with(&self, route: &str, headers: &[(&str, &str)]) -> Answer {
        let (route, body) =
            route.split_once('?').filter(|_| route.starts_with("POST")).unwrap_or((route, ""));
        let request = self.api.request(route).header("cookie", &self.cookie).body(body.to_owned());
        Answer::to(headers.iter().fold(request, |request, it| request.header(it.0, it.1)))
    }

    /// Submits the plan form with `fields`, and returns the request that commits the resulting
    /// plan.
    fn reviewed(&self, fields: &str) -> String {
        let page = self.visit(&format!("POST /environments/production/plan?{fields}")).text;
        let (_, rest) =
            page.split_once(r#"name="fingerprint" value=""#).unwrap_or_else(|| panic!("{page}"));
        format!(
            "POST /environments/production/commit?{fields}&fingerprint={}",
            rest.split('"').next().unwrap()
        )
    }
}

#[test]
fn every_page_and_form_needs_its_scope_and_every_form_its_own_origin() {
    let (home, server) = deployed("");
    let instance = home.instances("back").remove(0);
    let routes = ROUTES.map(|(need, route)| (need, route.replace("INSTANCE", instance.name())));
    let visitors = ["hiera", "plan", "read", "request", "operate"]
        .map(|it| (it, Visitor::sign_in(&server.api.granted(&[it], None))));
    let elsewhere = Visitor::sign_in(&server.api.granted(&["operate"], Some("other")));
    let stranger = Visitor { api: server.api.clone(), cookie: "ancor_session=0".into() };
    let (operator, before) = (&visitors[4].1, home.ok("state export"));

    for (need, route) in &routes {
        assert_has(stranger.visit(route).headers["location"].to_str().unwrap(), &["/sign-in"]);
        assert_eq!(elsewhere.visit(route).status, 403, "{route}");
        for (scope, visitor) in visitors.iter().filter(|it| ![*need, "operate"].contains(&it.0)) {
            assert_eq!(visitor.visit(route).status, 403, "{scope}: {route}");
        }
        let same_site = [("origin", server.api.url.as_str()), ("sec-fetch-site", "same-site")];
        for headers in
            [&[][..], &[("origin", "null")], &[("origin", "http://127.0.0.1:1")], &same_site]
        {
            let answer = operator.visit_with(route, headers);
            assert_eq!(
                answer.status,
                if route.starts_with("POST") { 403 } else { 200 },
                "{route}: {}",
                answer.text
            );
        }
    }
    assert_eq!(operator.visit("GET /v1/environments").status, 401);
    assert_eq!(home.ok("state export"), before);

    for (need, route) in &routes {
        let answer = visitors.iter().find(|it| it.0 == *need).unwrap().1.visit(route);
        assert!(
            answer.status == 200
                || !answer.headers["location"].to_str().unwrap().contains("sign-in"),
            "{route}"
        );
    }
    assert_eq!(
        (home.list("environment").len(), home.json("template show new")["version"].as_u64()),
        (2, Some(1))
    );
    let page = visitors[2].1.visit(&routes[4].1).text;
    assert!(page.contains("<code>hiera</code> scope") && !page.contains("dep_roles"));
    assert_has(&operator.visit(&routes[4].1).text, &["dep_roles"]);
}

#[test]
fn a_session_is_known_to_every_server_and_ends_with_signing_out_or_with_its_token() {
    let home = Home::new();
    let [one, two] = [(); 2].map(|()| Server::start(&home, "--no-supervisor"));
    let api = one.api.granted(&["read"], None);
    let [leaving, staying] =
        [(); 2].map(|()| Visitor { api: two.api.with(None), ..Visitor::sign_in(&api) });
    let statuses = || [&leaving, &staying].map(|it| it.visit("GET /").status);
    assert_eq!(statuses(), [200, 200]);
    leaving.visit("POST /sign-out");
    assert_eq!(statuses(), [303, 200]);
    home.ok("token revoke read");
    assert_eq!(statuses(), [303, 303]);

    for (next, led_to) in [
        ("/requests?a%3Db", "/requests?a=b"),
        ("//example.org", "/"),
        ("/\\example.org", "/"),
        ("/%09/example.org", "/"),
    ] {
        let answer = leaving
            .visit(&format!("POST /sign-in?token={}&next={next}", one.api.token.as_ref().unwrap()));
        assert_eq!(answer.headers["location"], led_to);
    }
}

#[test]
fn only_the_plan_that_was_reviewed_is_committed() {
    let (home, server) = deployed("");
    let operator = Visitor::sign_in(&server.api);
    let commit = operator.reviewed("action=scale&role=back&count=3");
    home.ok("role scale back 4");
    assert_has(
        &operator.visit(&commit).text,
        &["no longer the one that was reviewed", "1 to remove"],
    );
    assert_eq!(home.instances("back").len(), 4);
    assert_eq!(operator.visit(&operator.reviewed("action=scale&role=back&count=3")).status, 303);
    server.api.await_state("deployed");
    assert_eq!(home.instances("back").len(), 3);

    // A spec in the dashboard's editor can use the deployed spec's files and the role library's
    // files.
    home.write("mine/file", "");
    let with = |files: &str| {
        format!(
            "{}\n  {files}: {{ implementations: {{ it: {{ files: {files}, configure: ls }} }} }}",
            rig::SPEC.trim_end()
        )
    };
    for spec in [with("mine"), with("race")] {
        home.up(&spec);
        let text = String::from_iter(form_urlencoded::byte_serialize(
            spec.replace('\n', "\r\n").as_bytes(),
        ));
        let page = operator
            .visit(&format!("POST /environments/production/plan?action=apply&text={text}"))
            .text;
        assert_has(&page, &["No instance needs to change"]);
    }
    home.write("spec.yaml", rig::SPEC);
    home.ok("environment plan spec.yaml");
    assert_has(&operator.visit("GET /environments/production/roles/race").text, &["1 leaving"]);
}

#[test]
fn the_page_of_hosts_shows_a_host_that_does_not_answer_and_keeps_its_labels_as_text() {
    let home = Home::new();
    let host = "{ address: 127.0.0.1, port: 1, labels: { disk: '<b>' } }";
    home.write(
        "home/ancor.yaml",
        &format!("sites: {{ rack: {{ provider: static, hosts: [{host}] }} }}"),
    );
    let server = Server::start(&home, "--no-supervisor");
    let page = Visitor::sign_in(&server.api).visit("GET /hosts").text;
    assert_has(&page, &["127.0.0.1", "unreachable", "disk: &lt;b&gt;", r#"href="/hosts""#]);
}
