//! Tests the OpenStack provider. The tests share one control plane, and each has its own project.

use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Value, json};

use super::proxy::{Proxy, edited};
use super::{Census, SHOP, assert_exact, declare, free_range, guest_of, remove_all, sorted};
use crate::support::lab::{self, inside};
use crate::support::load::get;
use crate::support::{Home, assert_has, eventually, failed, succeeded};

/// Returns a value that the lab reports about itself.
pub fn lab(fact: &str) -> String {
    lab::shared("openstack")[fact].as_str().unwrap().into()
}

pub struct Project(&'static str);

impl Project {
    pub fn new(name: &'static str) -> Self {
        inside(&lab("container"), &format!("/openstack project {name}"));
        Self(name)
    }

    pub fn site(&self) -> Value {
        json!({ "provider": "openstack", "cloud": "lab", "images": { "debian-12": "lab" }, "cidr": free_range() })
    }

    pub fn admit(&self, home: &mut Home) {
        let url = format!("http://{}:5000", lab("address"));
        let auth = json!({ "auth_url": url, "username": self.0, "project_name": self.0, "user_domain_name": "Default" });
        home.write(
            "clouds.yaml",
            &json!({ "clouds": { "lab": { "auth": auth, "region_name": "RegionOne" } } })
                .to_string(),
        );
        home.write("secure.yaml", "clouds: { lab: { auth: { password: lab } } }");
        home.set("OS_CLIENT_CONFIG_FILE", home.path("clouds.yaml").to_str().unwrap());
    }

    pub fn home(&self, site: &Value) -> Home {
        let mut home = Home::new();
        self.admit(&mut home);
        declare(&home, site);
        home
    }

    /// Runs commands with the real OpenStack client, and returns the JSON that they print. The
    /// commands share one process, because the client takes seconds to start.
    pub fn client(&self, lines: &[&str]) -> Vec<Value> {
        let variables = format!(
            "OS_AUTH_URL=http://127.0.0.1:5000/v3 OS_USERNAME={0} OS_PROJECT_NAME={0} OS_PASSWORD=lab \
             OS_USER_DOMAIN_NAME=Default OS_PROJECT_DOMAIN_NAME=Default",
            self.0
        );
        // The client's rule listing stops early when Neutron returns a short page, so the rules are
        // read from their groups.
        let script = r#"
import json, shlex, sys, openstack
from openstackclient.shell import main
for line in sys.stdin:
    if "show ALL" in line:
        print(json.dumps([rule for it in openstack.connect().network.security_groups() for rule in it.security_group_rules]))
    elif main(shlex.split(line)):
        sys.exit(1)"#;
        let printed = inside(
            &lab("container"),
            &format!("{variables} python3 -c '{script}' <<END\n{}\nEND", lines.join("\n")),
        );
        serde_json::Deserializer::from_str(&printed).into_iter().map(Result::unwrap).collect()
    }

    pub fn census(&self) -> Census {
        let kinds = [
            "server list --limit -1",
            "volume list",
            "floating ip list",
            "security group list",
            "security group show ALL",
            "network list --internal",
            "router list",
            "port list --long",
        ];
        let lists =
            self.client(&kinds.map(|it| format!("{it} -f json")).each_ref().map(String::as_str));
        let lists: Vec<_> = lists.iter().map(|it| it.as_array().unwrap()).collect();
        let [servers, volumes, addresses, groups, rules, networks, routers, ports] = lists[..]
        else {
            panic!()
        };
        let text = |it: &Value| {
            it.as_str().unwrap_or_default().trim_start_matches("ancor-production-cloud-").to_owned()
        };
        let names = |rows: &[Value]| {
            sorted(rows.iter().map(|it| text(&it["Name"])).filter(|it| !it.is_empty()))
        };
        let pairs = |rows: &[Value], a, b| {
            sorted(rows.iter().map(|it| format!("{} {}", text(&it[a]), text(&it[b]))))
        };
        let placed = |it: &Value| {
            let address = it["Networks"]
                .as_object()
                .and_then(|it| it.values().next())
                .map_or(&Value::Null, |it| &it[0]);
            format!("{} {}", text(&it["Name"]), text(address))
        };
        let rule = |it: &Value| {
            let group = groups.iter().find(|group| group["ID"] == it["security_group_id"]).unwrap();
            format!(
                "{} {} {}",
                text(&group["Name"]),
                it["port_range_min"],
                text(&it["remote_ip_prefix"])
            )
        };
        let all = [
            ("servers", sorted(servers.iter().map(placed))),
            ("volumes", pairs(volumes, "Name", "Status")),
            ("addresses", pairs(addresses, "Floating IP Address", "Fixed IP Address")),
            ("groups", names(groups)),
            ("rules", sorted(rules.iter().filter(|it| it["direction"] == "ingress").map(rule))),
            ("networks", names(networks)),
            ("routers", names(routers)),
            ("ports", names(ports)),
        ];
        all.into_iter().map(|(kind, names)| (kind.into(), names)).collect()
    }
}

#[test]
#[ignore = "needs Docker"]
fn it_conforms() {
    super::conforms("clouds::openstack::it_conforms", || {
        let project = Project::new("guests-conforming");
        project.home(&project.site())
    });
}

#[test]
#[ignore = "needs Docker"]
fn refusals_name_their_cause_on_an_existing_network_with_an_application_credential() {
    let project = Project::new("existing");
    let made = project.client(&[
        "application credential create ci -f json",
        "network create theirs -f json",
        "subnet create --network theirs --subnet-range 10.9.0.0/24 theirs -f json",
    ]);
    let before = project.census();
    let mut home = Home::new();
    declare(
        &home,
        &json!({ "provider": "openstack", "network": { "existing": "theirs" }, "cidr": "10.9.0.64/26" }),
    );
    home.set("OS_AUTH_URL", &format!("http://{}:5000/v3/", lab("address")));
    home.set("OS_APPLICATION_CREDENTIAL_ID", made[0]["id"].as_str().unwrap());
    home.set("OS_APPLICATION_CREDENTIAL_SECRET", "wrong");
    let up = |home: &Home, keys: &str| {
        home.write("spec.yaml", &format!("roles: {{ a: {{ implementations: {{ it: {{ user_data: '#!/bin/sh', {keys} }} }} }} }}"));
        home.command("up spec.yaml --yes --retries 1").output().unwrap()
    };
    assert_has(&failed(up(&home, "")), &["Keystone gave no token", "OS_ variables"]);
    home.set("OS_APPLICATION_CREDENTIAL_SECRET", made[0]["secret"].as_str().unwrap());
    assert_has(&failed(up(&home, "")), &["no active image `debian-12`", "`images`"]);
    assert_has(&failed(up(&home, "os: lab, needs: { cpu: 64 }")), &["no flavor", "cpu: 64"]);
    assert_has(&failed(up(&home, "os: lab, needs: { disk: 100TiB }")), &["ERROR", "No valid host"]);

    for (needs, flavor) in [("memory: 3GiB", "m1.medium"), ("cpu: 3", "diskless")] {
        succeeded(up(&home, &format!("os: lab, needs: {{ {needs} }}")));
        let it = home.instances("a").remove(0);
        assert!(
            it.0["flavor"] == flavor && it.0["ip_address"].as_str().unwrap().starts_with("10.9.0.")
        );
        assert_eq!(project.census()["servers"].len(), 1);
    }
    home.ok("down --yes");
    eventually(|| project.census() == before);
}

#[test]
#[ignore = "needs Docker"]
fn real_guests_boot_on_our_user_data_and_are_reached_through_the_jump_host() {
    let project = Project::new("guests-serving");
    let mut home = project.home(&project.site());
    let proxy = Proxy::start(&mut home, &lab("address"));
    let spec = r##"
roles:
  web:
    version: 1
    is_public: true
    exports: { http: { type: single_port, protocol: tcp } }
    volumes: { data: { path: /srv/data, size: 1GiB } }
    implementations:
      it: { configure: echo $ANCOR_INSTANCE >>/srv/data/index.html, run: exec python3 -m http.server -d /srv/data $ANCOR_PORT_HTTP }
  baked:
    data: { word: "it's: é" }
    volumes: { data: { path: /srv/data, size: 1GiB } }
    implementations:
      it: { user_data: "#cloud-config\nwrite_files: [{ path: /srv/data/word, content: {{json word}} }]" }"##;
    home.up(spec);
    let (old, immutable, endpoint) =
        (home.instances("web").remove(0), home.instances("baked").remove(0), home.endpoint());
    let page = || get(&endpoint, "/").unwrap();
    eventually(|| std::net::TcpStream::connect(&endpoint).is_ok());
    assert_eq!(page(), format!("{}\n", old.name()));
    assert_has(
        &succeeded(
            home.exec(
                &old,
                "cloud-init schema --config-file /var/lib/cloud/instance/user-data.txt",
            ),
        ),
        &["Valid"],
    );

    let census = project.census();
    let jump = census["servers"].iter().find_map(|it| it.strip_prefix("jump.ancor ")).unwrap();
    let guest = guest_of(&lab("guests"), &old);
    let logins = inside(&guest, "journalctl -u ssh -o cat | grep Accepted");
    assert!(logins.lines().all(|it| it.contains(&format!("from {jump} "))), "{logins}");
    let to_sshd = census["rules"].iter().filter(|it| it.contains(" 22 "));
    assert_eq!(sorted(to_sshd), ["jump.ancor 22 0.0.0.0/0".into(), format!("web 22 {jump}/32")]);

    let written =
        "cloud-init status --wait >/dev/null; findmnt -no FSTYPE /srv/data; cat /srv/data/word";
    assert_eq!(inside(&guest_of(&lab("guests"), &immutable), written), "ext4\nit's: é");
    assert_has(&failed(home.exec(&immutable, "true")), &["has `user_data`"]);

    // Any process can read the host key in the user data, so the host must have replaced that key.
    let in_user_data = "grep -cF \"$(cut -d' ' -f2 /etc/ssh/ssh_host_ed25519_key.pub)\" /var/lib/cloud/instance/user-data.txt";
    assert_eq!(inside(&guest, &format!("{in_user_data} || true")), "0\n");
    let doctor = || String::from_utf8(home.command("doctor").output().unwrap().stdout).unwrap();
    assert_has(&doctor(), &[&format!("logged in to {}", old.name())]);

    // The lab loses a server's system disk when the server stops. So the server keeps running, and
    // the proxy edits Nova's responses to say that it is off.
    let (is_started, name) = (AtomicBool::new(false), old.name().to_owned());
    proxy.rewrite(move |request, send| {
        let is_started = is_started.fetch_or(request.contains("os-start"), Ordering::SeqCst);
        if is_started || !request.contains("/servers/detail") {
            return send();
        }
        edited(send, |body| {
            let mut page: Value = serde_json::from_str(body).unwrap();
            let servers = page["servers"].as_array_mut().unwrap().iter_mut();
            servers.filter(|it| it["name"] == name).for_each(|it| it["status"] = "SHUTOFF".into());
            page.to_string()
        })
    });
    assert_eq!(home.drift(), [format!("stopped {}", old.name())]);
    home.ok("environment repair");
    assert!(home.instances("web")[0].name() == old.name() && home.drift().is_empty());
    inside(&guest, &format!("echo {} >/srv/data/index.html", old.name()));

    let rekey =
        "cd /etc/ssh; mv ssh_host_ed25519_key kept; rm ssh_host_ed25519_key.pub; ssh-keygen -A";
    inside(&guest, &format!("{rekey}; systemctl restart ssh"));
    assert_has(&failed(home.exec(&old, "true")), &["is not the one that is pinned"]);
    assert_has(&doctor(), &["login to production at cloud", "is not the one that is pinned"]);
    inside(
        &guest,
        "cd /etc/ssh; mv kept ssh_host_ed25519_key; rm ssh_host_ed25519_key.pub; systemctl restart ssh",
    );

    let spec = spec.replace("version: 1", "version: 2");
    home.write("spec.yaml", &spec);
    home.ok("up spec.yaml --yes --allow-downtime");
    let new = home.instances("web").remove(0);
    eventually(|| std::net::TcpStream::connect(&endpoint).is_ok());
    assert_eq!(
        (home.endpoint(), page()),
        (endpoint.clone(), format!("{}\n{}\n", old.name(), new.name()))
    );

    // Growing a mounted file system needs SYS_RESOURCE, which not every Docker engine can grant, so
    // the test unmounts the volume first.
    let guest = guest_of(&lab("guests"), &new);
    let device = inside(&guest, "findmnt -no SOURCE /srv/data");
    let device = device.trim();
    inside(&guest, &format!("umount /srv/data && {{ e2fsck -fy {device} || [ $? = 1 ]; }}"));
    assert_eq!(home.drift(), [format!("failed {}", new.name())]);
    inside(&guest, "mount -t tmpfs stand-in /srv/data");
    home.up(&spec.replace("1GiB", "2GiB"));
    // The commands that run at boot mount the disk again.
    inside(&guest, "umount /srv/data && systemctl start ancor-volumes");
    assert_eq!(
        succeeded(home.exec(&new, "df -h --output=size /srv/data | tail -n 1")).trim(),
        "2.0G"
    );
    assert_eq!(home.drift(), [""; 0]);
    remove_all(&home);
    assert_eq!(
        project.census().values().flatten().filter(|it| !it.starts_with("default")).count(),
        0
    );
}

/// The EC2 tests also run these scenarios, which cover logic that both providers share.
mod extended {
    use super::*;
    use crate::clouds;

    #[test]
    #[ignore = "needs Docker"]
    fn the_shop_has_exactly_its_resources_and_leaves_none() {
        let project = Project::new("shop");
        let mut site = project.site();
        site["tags"] = json!({ "team": "web" });
        let mut home = project.home(&site);
        let proxy = Proxy::start(&mut home, &lab("address"));
        // Create a resource that is not ancor's but has a name that ancor uses.
        project.client(&[
            "network create ancor-production-cloud-network -f json",
            "volume create --size 1 theirs -f json",
        ]);
        let untouched = project.census();
        home.write("spec.yaml", SHOP);
        assert_has(
            &home.fails("up spec.yaml --yes"),
            &["11 of `instances`, of which 10 of 10 are left"],
        );
        assert_eq!(project.census(), untouched);

        Project("admin").client(&["quota set --instances 20 shop"]);
        let before = clouds::the_shop_is_scaled_and_replaced(&home, &|| project.census());
        let requests = proxy.requests();
        assert!(requests.iter().any(|it| it.contains("marker=")), "nothing was paged");
        clouds::a_runner_that_has_lost_its_state_is_refused(&project.home(&site));

        let (worker, master, id) = (
            home.instances("worker").remove(0),
            home.instances("db_master").remove(0),
            &home.list("environment")[0]["id"],
        );
        let volume = master.0["volumes"]["data"].as_str().unwrap();
        let tagged = project.client(&[
        "port list --tags team=web -f json",
        &format!("server delete --wait {}", worker.name()),
        &format!("server remove volume {} {volume}", master.name()),
        "security group rule create --protocol tcp --dst-port 22 ancor-production-cloud-webapp -f json",
        &format!("security group create --description 'ancor environment production ({}) at cloud' odd -f json", id.as_str().unwrap()),
    ]);
        assert_eq!(tagged[0].as_array().unwrap().len(), 11);
        let expected = [
            format!("missing {}", worker.name()),
            "rules webapp".into(),
            format!("detached {volume}"),
            "stray odd".into(),
        ];
        eventually(|| home.drift().len() == expected.len());
        proxy.requests();
        assert_eq!(home.drift(), expected);
        assert!(
            proxy.requests().iter().all(|it| it.contains("/auth/tokens")
                || (it.starts_with("GET") && !it.contains("name="))),
            "not bulk reads"
        );

        home.ok("down --yes");
        assert_exact(&home, &before, project.census());
        remove_all(&home);
        assert_eq!(project.census(), untouched);
    }

    #[test]
    #[ignore = "needs Docker"]
    fn faults_and_kills_leave_no_duplicate_and_no_orphan() {
        let project = Project::new("chaos");
        let mut home = project.home(&project.site());
        let proxy = Proxy::start(&mut home, &lab("address"));
        clouds::faults_and_kills_leave_no_duplicate_and_no_orphan(&home, &proxy, &|| {
            project.census()
        });
    }
}
