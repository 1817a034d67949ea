//! Tests the EC2 provider against moto. The tests share one moto server, and each has its own
//! region.

use std::io::Write;
use std::process::Stdio;

use serde_json::{Value, json};

use super::proxy::{Proxy, answer};
use super::{Census, PAIR, assert_exact, declare, field, free_range, remove_all};
use crate::support::lab::{self, Lab};
use crate::support::registry::Registry;
use crate::support::{CHECKOUT, Home, assert_has, failed, provided, succeeded};

/// The python3 that has moto and boto3.
fn python() -> String {
    provided::python_tool("moto", "python3")
}

pub struct Region {
    name: &'static str,
    url: String,
}

impl Region {
    pub fn new(name: &'static str) -> Self {
        Self::at(name, &lab::shared("moto"))
    }

    fn at(name: &'static str, lab: &Value) -> Self {
        let region = Self { name, url: lab["url"].as_str().unwrap().into() };
        region.boto("ec2.register_image(Name='lab-1', RootDeviceName='/dev/xvda')");
        region
    }

    pub fn site(&self) -> Value {
        json!({ "provider": "ec2", "region": self.name, "images": { "debian-12": "lab-*" } })
    }

    pub fn admit(&self, home: &mut Home) {
        for (name, value) in [
            ("AWS_ENDPOINT_URL", &self.url[..]),
            ("AWS_ACCESS_KEY_ID", "test"),
            ("AWS_SECRET_ACCESS_KEY", "test"),
        ] {
            home.set(name, value);
        }
    }

    pub fn home(&self, site: &Value) -> Home {
        let mut home = Home::new();
        self.admit(&mut home);
        declare(&home, site);
        home
    }

    /// Runs boto3 code and returns the value that the code assigns to `printed`. By default, that
    /// is a census of the region's resources.
    pub fn boto(&self, code: &str) -> Value {
        let mut scratch = Home::new();
        self.admit(&mut scratch);
        let mut python = scratch.program(&python());
        python.arg(format!("{CHECKOUT}/tests/labs/census.py")).env("AWS_DEFAULT_REGION", self.name);
        let mut child = python
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        child.stdin.take().unwrap().write_all(code.as_bytes()).unwrap();
        serde_json::from_str(&succeeded(child.wait_with_output().unwrap())).unwrap()
    }

    pub fn census(&self) -> Census {
        serde_json::from_value(self.boto("")).unwrap()
    }
}

#[test]
#[ignore = "needs Docker and moto"]
fn it_conforms_in_an_existing_vpc() {
    super::conforms("clouds::ec2::it_conforms_in_an_existing_vpc", home_with_guests);
}

/// Creates a home whose servers really boot, in a VPC that this machine can reach.
fn home_with_guests() -> Home {
    let (region, cidr) = (Region::new("eu-west-1"), free_range());
    let made = region.boto(&format!(
        "printed = {{'existing': ec2.create_vpc(CidrBlock='{cidr}')['Vpc']['VpcId']}}
ec2.create_subnet(VpcId=printed['existing'], CidrBlock='{cidr}')"
    ));
    let mut site = region.site();
    site["network"] = made;
    region.home(&site)
}

#[test]
#[ignore = "needs Docker and moto"]
fn a_server_runs_an_image_with_its_data_on_a_disk() {
    let mut home = home_with_guests();
    let registry = Registry::start(&mut home);
    registry.push_scratch(&home, "tiny:1", &[], &[]);
    // The lab creates the network, in which this machine has the first address, for the first server.
    let client = "roles:\n  client: { implementations: { it: { configure: 'true' } } }";
    home.up(client);
    let client_address = home.instances("client")[0].0["ip_address"].as_str().unwrap().to_owned();
    let gateway = format!("{}.1", client_address.rsplit_once('.').unwrap().0);
    registry.listen_on(&gateway, false);
    home.up(&format!(
        "{}
  site:
    exports: {{ http: {{ type: single_port, protocol: tcp, container_port: 80 }} }}
    volumes: {{ pages: {{ path: /www, size: 1GiB }} }}
    implementations:
      it: {{ image: '{gateway}:{}/tiny:1', command: [httpd, -f, -h, /www], stop_signal: KILL }}",
        client.replace("{ impl", "{ imports: { site: http }, impl"),
        registry.port
    ));
    let write = "/busybox cp /ancor/data.json /www/index.html";
    let old = home.instances("site").remove(0);
    home.ok(&format!("instance exec {} -- {write}", old.name()));
    home.ok("instance replace_all site --allow-downtime");
    let url = format!("http://{}/", home.instances("site")[0].address("http"));
    let fetch =
        format!("python3 -c 'import urllib.request as it; print(it.urlopen(\"{url}\").read())'");
    assert_has(&succeeded(home.exec(&home.instances("client")[0], &fetch)), &[old.name()]);
}

#[test]
#[ignore = "needs moto"]
fn the_shop_has_exactly_its_resources_and_leaves_none() {
    let region = Region::new("eu-west-2");
    let mut site = region.site();
    (site["tags"], site["zones"]) =
        (json!({ "team": "web & <more>" }), json!(["eu-west-2b", "eu-west-2c"]));
    let mut home = region.home(&site);
    // moto paginates only if a request has a page size, so the proxy adds one.
    let proxy = Proxy::start(&mut home, "127.0.0.1");
    proxy.page_by(5);
    let before = super::the_shop_is_scaled_and_replaced(&home, &|| region.census());
    assert!(proxy.requests().iter().any(|it| it.contains("NextToken=")), "nothing was paged");
    let rows = |role| Vec::from_iter(home.instances(role).into_iter().map(|it| it.0));
    let zones = field(&rows("webapp"), "zone");
    assert!(zones[0] == "eu-west-2b" && zones[2] == "eu-west-2c");
    assert_eq!(field(&rows("worker"), "zone"), ["eu-west-2b"; 2]);
    super::a_runner_that_has_lost_its_state_is_refused(&region.home(&site));

    let (worker, master) =
        (home.instances("worker").remove(0), home.instances("db_master").remove(0));
    let volume = master.0["volumes"]["data"].as_str().unwrap();
    let tagged = region.boto(&format!(
        "named = lambda it, key='ancor:name': [{{'Name': 'tag:' + key, 'Values': [it]}}]
printed = {{'count': len(ec2.describe_security_groups(Filters=named('web & <more>', 'team'))['SecurityGroups'])}}
ec2.terminate_instances(InstanceIds=[ec2.describe_instances(Filters=named('{}'))['Reservations'][0]['Instances'][0]['InstanceId']])
disk = ec2.describe_volumes(Filters=named('{volume}'))['Volumes'][0]
ec2.detach_volume(VolumeId=disk['VolumeId'], InstanceId=disk['Attachments'][0]['InstanceId'], Device='/dev/sdf')
group = ec2.describe_security_groups(Filters=named('webapp'))['SecurityGroups'][0]
ec2.authorize_security_group_ingress(GroupId=group['GroupId'], IpProtocol='tcp', FromPort=22, ToPort=22, CidrIp='0.0.0.0/0')
tags = [it for it in group['Tags'] if it['Key'] != 'ancor:name'] + [{{'Key': 'ancor:name', 'Value': 'odd'}}]
ec2.create_security_group(GroupName='odd', Description='odd', VpcId=group['VpcId'], TagSpecifications=[{{'ResourceType': 'security-group', 'Tags': tags}}])",
        worker.name()
    ));
    assert_eq!(tagged["count"], 6);
    assert_eq!(
        home.drift(),
        [
            format!("missing {}", worker.name()),
            "rules webapp".into(),
            format!("detached {volume}"),
            "stray odd".into()
        ]
    );

    home.ok("environment commit");
    assert_eq!(home.drift(), [format!("missing {}", worker.name()), format!("detached {volume}")]);

    home.ok("down --yes");
    assert_exact(&home, &before, region.census());
    remove_all(&home);
    assert_eq!(region.census(), before);
}

#[test]
#[ignore = "needs moto"]
fn faults_and_kills_leave_no_duplicate_and_no_orphan() {
    let region = Region::new("eu-west-3");
    let mut home = region.home(&region.site());
    let proxy = Proxy::start(&mut home, "127.0.0.1");
    super::faults_and_kills_leave_no_duplicate_and_no_orphan(&home, &proxy, &|| region.census());
}

/// moto has no quotas and no failures, so the proxy gives the answers that AWS documents.
#[test]
#[ignore = "needs moto"]
fn refusals_name_their_cause() {
    let region = Region::new("eu-north-1");
    let (mut home, before) = (region.home(&region.site()), region.census());
    let proxy = Proxy::start(&mut home, "127.0.0.1");
    home.write("spec.yaml", PAIR);
    for text in ["soon", "1ms"] {
        let output = home.command("up spec.yaml --yes").env("ANCOR_MAX_BACKOFF", text).output();
        assert_has(
            &failed(output.unwrap()),
            &[&format!("ANCOR_MAX_BACKOFF is `{text}`"), "like `1s`"],
        );
    }
    proxy.rewrite(|request, send| match request.contains("L-1216C47A") {
        true => answer("200 OK", r#"{"Quota": {"Value": 3.0}}"#),
        false => send(),
    });
    assert_has(
        &home.fails("up spec.yaml --yes"),
        &["4 of `Running On-Demand Standard instances (vCPUs)`, of which 3 of 3 are left"],
    );
    assert_eq!(region.census(), before);

    proxy.rewrite(|request, send| match request.contains("RunInstances") {
        true => answer("500 Server Error", "<Response><Errors><Error><Code>InsufficientInstanceCapacity</Code><Message>None left</Message></Error></Errors></Response>"),
        false => send(),
    });
    assert_has(
        &home.fails("up spec.yaml --yes --retries 0"),
        &["None left (InsufficientInstanceCapacity)"],
    );

    proxy.rewrite(|request, send| {
        let reply = send();
        let failure = "<name>shutting-down</name></instanceState><stateReason><code>Server.InternalError</code><message>It broke</message></stateReason>";
        match reply.split_once("\r\n\r\n").filter(|_| request.contains("DescribeInstances")) {
            Some((_, body)) => answer("200 OK", &body.replace("stateReason>", "unused>").replace("<name>running</name></instanceState>", failure)),
            None => reply,
        }
    });
    assert_has(&home.fails("environment commit --retries 0"), &["did not start: It broke"]);
    proxy.rewrite(|_, send| send());
    home.ok("environment commit");
    assert_exact(&home, &before, region.census());
}

/// With authentication enabled, moto verifies each signature with botocore. That setting affects
/// the whole server, so this test starts its own.
#[test]
#[ignore = "needs moto"]
fn requests_are_signed_with_the_keys_of_a_profile_or_a_process() {
    let lab = Lab::start(&python(), &["moto"]);
    let region = Region::at("us-east-2", &lab.facts);
    let key = region.boto(&format!(
        "iam.create_user(UserName='ci')
policy = {{'Version': '2012-10-17', 'Statement': [{{'Effect': 'Allow', 'Action': 'ec2:*', 'Resource': '*'}}]}}
iam.put_user_policy(UserName='ci', PolicyName='all', PolicyDocument=json.dumps(policy))
key = iam.create_access_key(UserName='ci')['AccessKey']
printed = {{'Version': 1, 'AccessKeyId': key['AccessKeyId'], 'SecretAccessKey': key['SecretAccessKey']}}
import urllib.request as web; web.urlopen(web.Request('{}/moto-api/reset-auth', b'0', {{'Content-Type': 'text/plain'}}))",
        region.url
    ));
    let mut site = region.site();
    let home = region.home(&site);
    home.write("spec.yaml", PAIR);
    home.write("key.json", &key.to_string());
    home.write("aws", "[profile process]\ns3 =\n  region = nowhere\ncredential_process = cat key.json\n[profile role]\nrole_arn = x");
    let stored = |name, secret| {
        format!(
            "[{name}]\naws_access_key_id = {}\naws_secret_access_key={secret}\n",
            key["AccessKeyId"].as_str().unwrap()
        )
    };
    home.write(
        "aws-keys",
        &(stored("stored", key["SecretAccessKey"].as_str().unwrap()) + &stored("wrong", "secret")),
    );
    for (profile, refusal) in [
        ("stored", ""),
        ("process", ""),
        ("wrong", "AuthFailure"),
        ("role", "export-credentials"),
        ("absent", "no AWS profile"),
    ] {
        site["profile"] = profile.into();
        declare(&home, &site);
        let output = home.command("up spec.yaml --dry-run").output().unwrap();
        assert_eq!(output.status.success(), refusal.is_empty(), "{profile}: {output:?}");
        assert_has(&String::from_utf8_lossy(&output.stderr), &[refusal]);
    }
}
