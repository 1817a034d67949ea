//! Tests EC2's options, networks and delayed answers. Where moto lacks a call or a behaviour, the
//! proxy gives the answer that AWS documents.

use std::collections::BTreeSet;
use std::sync::Mutex;

use serde_json::json;

use super::ec2::Region;
use super::proxy::{Proxy, answer, edited};
use super::{PAIR, assert_exact, declare, remove_all};
use crate::manual::iam_policy;
use crate::support::{assert_has, eventually};

fn refusal(status: &str, code: &str, message: &str) -> String {
    answer(
        status,
        &format!(
            "<Response><Errors><Error><Code>{code}</Code><Message>{message}</Message></Error></Errors></Response>"
        ),
    )
}

fn parameter<'a>(request: &'a str, name: &str) -> Option<&'a str> {
    request
        .rsplit("\r\n")
        .next()?
        .split('&')
        .find_map(|it| it.strip_prefix(name)?.strip_prefix('='))
}

fn calls<'a>(requests: &'a [String], action: &str) -> Vec<&'a String> {
    requests.iter().filter(|it| parameter(it, "Action") == Some(action)).collect()
}

#[test]
#[ignore = "needs moto"]
fn a_site_with_every_option_gets_it_and_leaves_nothing() {
    let region = Region::new("ap-southeast-1");
    let made = region.boto(
        "iam.create_instance_profile(InstanceProfileName='uploads')
printed = {it: ec2.register_image(Name=it, RootDeviceName='/dev/xvda')['ImageId'] for it in ['x86_64', 'arm64']}",
    );
    let mut site = json!({
        "provider": "ec2", "region": "ap-southeast-1", "flavors": ["t4g.small"], "private_subnets": true,
        "instance_profile": { "back": "uploads" }, "anti_affinity": { "back": "hard" }, "kms_key": "alias/aws/ebs",
        "extra_rules": [{ "ports": "9100-9101", "from": ["10.1.0.0/16"], "roles": "back" }],
    });
    let (mut home, before) = (region.home(&site), region.census());
    let (proxy, images) = (Proxy::start(&mut home, "127.0.0.1"), made.clone());
    proxy.rewrite(move |request, send| match parameter(request, "Action").unwrap_or_default() {
        "DescribeImages"
            if request.contains("debian-13-arm64-%2A")
                && request.contains("Owner.1=136693071363") =>
        {
            let item = |it| {
                format!(
                    "<item><imageId>{}</imageId><architecture>{it}</architecture></item>",
                    images[it].as_str().unwrap()
                )
            };
            answer(
                "200 OK",
                &format!(
                    "<R><imagesSet>{}</imagesSet></R>",
                    ["x86_64", "arm64"].map(item).concat()
                ),
            )
        }
        action if action.contains("PlacementGroup") => {
            answer("200 OK", "<R><return>true</return></R>")
        }
        _ => send(),
    });
    home.up(&PAIR.replace("{ user_data:", "{ os: debian-13, user_data:"));

    let requests = proxy.requests();
    let boot = |role: &str| {
        *calls(&requests, "RunInstances")
            .iter()
            .find(|it| it.contains(&format!("Value={role}-")))
            .unwrap()
    };
    let group = parameter(calls(&requests, "CreatePlacementGroup")[0], "GroupName");
    for (name, front, back) in [
        ("ImageId", made["arm64"].as_str(), made["arm64"].as_str()),
        ("BlockDeviceMapping.1.Ebs.Encrypted", Some("true"), Some("true")),
        ("BlockDeviceMapping.1.Ebs.KmsKeyId", Some("alias%2Faws%2Febs"), Some("alias%2Faws%2Febs")),
        ("NetworkInterface.1.AssociatePublicIpAddress", Some("true"), None),
        ("IamInstanceProfile.Name", None, Some("uploads")),
        ("Placement.GroupName", None, group),
    ] {
        assert_eq!(["front", "back"].map(|it| parameter(boot(it), name)), [front, back], "{name}");
    }
    let [front, back] =
        ["front", "back"].map(|it| parameter(boot(it), "NetworkInterface.1.SubnetId").unwrap());
    let way_out = region.boto(&format!(
        "table = ec2.describe_route_tables(Filters=[{{'Name': 'association.subnet-id', 'Values': ['{back}']}}])['RouteTables'][0]
gateways = [it['NatGatewayId'] for it in table['Routes'] if it['DestinationCidrBlock'] == '0.0.0.0/0']
printed = {{'in': ec2.describe_nat_gateways(NatGatewayIds=gateways)['NatGateways'][0]['SubnetId']}}"
    ));
    assert_eq!(way_out["in"], front);
    home.ok("commit");
    assert!(region.census()["rules"].contains(&"back 9100 10.1.0.0/16".into()));
    assert_eq!(home.drift(), [""; 0]);

    site["images"] = json!({ "debian-13": made["x86_64"] });
    declare(&home, &site);
    assert_eq!(home.drift().iter().filter(|it| it.starts_with("outdated ")).count(), 2);
    remove_all(&home);
    assert_eq!(region.census(), before);
    let all = [requests, proxy.requests()].concat();
    let actions = all.iter().filter_map(|it| Some(format!("ec2:{}", parameter(it, "Action")?)));
    assert_eq!(&actions.collect::<BTreeSet<_>>() - &iam_policy(), [].into());
}

#[test]
#[ignore = "needs moto"]
fn the_provider_waits_for_new_resources_to_appear_and_tries_another_zone() {
    let region = Region::new("ap-southeast-2");
    let (mut home, before) = (region.home(&region.site()), region.census());
    let proxy = Proxy::start(&mut home, "127.0.0.1");
    // The remaining number of each fault: EC2 does not know a new security group yet, a listing
    // omits an instance, and the response to `CreateVolume` is lost.
    let left = Mutex::new([10, 0, 1]);
    proxy.rewrite(move |request, send| {
        let takes = |nth: usize| {
            let count = &mut left.lock().unwrap()[nth];
            std::mem::replace(count, u32::saturating_sub(*count, 1)) > 0
        };
        // The first zone has the first eighth of the network.
        let third = parameter(request, "NetworkInterface.1.PrivateIpAddress")
            .and_then(|it| it.split('.').nth(2));
        let is_in_first_zone = third.is_some_and(|it| it.parse::<u8>().unwrap() < 32);
        match parameter(request, "Action").unwrap_or_default() {
            "AuthorizeSecurityGroupIngress" if takes(0) => {
                let group = parameter(request, "GroupId").unwrap();
                refusal(
                    "400 Bad Request",
                    "InvalidGroup.NotFound",
                    &format!("The security group '{group}' does not exist"),
                )
            }
            "RunInstances" if is_in_first_zone && !request.contains("Value=back-") => {
                refusal("500 Server Error", "InsufficientInstanceCapacity", "None left")
            }
            "RunInstances" if request.contains("Value=back-") => {
                (left.lock().unwrap()[1] = 16, send()).1
            }
            "DescribeInstances" if request.contains("Value.1=back-") && takes(1) => {
                answer("200 OK", "<R><reservationSet/></R>")
            }
            "CreateVolume" if takes(2) => String::new(),
            // Of these three addresses, only the last counts against the quota of two.
            "DescribeAddresses" if !request.contains("Filter") => {
                let kinds = [
                    "<publicIpv4Pool>ipv4pool-ec2-1</publicIpv4Pool>",
                    "<serviceManaged>alb</serviceManaged>",
                    "<publicIpv4Pool>amazon</publicIpv4Pool>",
                ];
                answer(
                    "200 OK",
                    &format!(
                        "<R><addressesSet>{}</addressesSet></R>",
                        kinds.map(|it| format!("<item>{it}</item>")).concat()
                    ),
                )
            }
            _ if request.contains("L-0263D0A3") => answer("200 OK", r#"{"Quota": {"Value": 2.0}}"#),
            _ => send(),
        }
    });
    home.write("spec.yaml", &PAIR.replace("is_public: true", "is_public: true, min: 2"));
    assert_has(
        &home.fails("up spec.yaml --yes"),
        &["2 of `EC2-VPC Elastic IPs`, of which 1 of 2 are left"],
    );
    home.up(PAIR);
    assert_exact(&home, &before, region.census());
    assert_eq!(
        ["back", "front"].map(|it| home.instances(it)[0].0["zone"].clone()),
        ["ap-southeast-2a", "ap-southeast-2b"]
    );
    let requests = proxy.requests();
    let tokens = Vec::from_iter(
        calls(&requests, "CreateVolume")
            .into_iter()
            .map(|it| parameter(it, "ClientToken").unwrap()),
    );
    assert!(tokens.len() == 2 && tokens[0] == tokens[1], "{tokens:?}");
    assert_eq!(
        calls(&requests, "RunInstances").iter().filter(|it| it.contains("Value=back-")).count(),
        1
    );

    // The jump host also falls back to the second zone. This region has no real guests, so the test
    // kills the change before ancor logs in.
    home.write(
        "spec.yaml",
        &format!("{PAIR}\n  shell: {{ implementations: {{ it: {{ configure: 'true' }} }} }}"),
    );
    let (mut change, mut asked) = (home.spawn("up spec.yaml --yes"), Vec::new());
    eventually(|| {
        asked.extend(proxy.requests());
        let boots =
            calls(&asked, "RunInstances").into_iter().filter(|it| it.contains("Value=jump.ancor"));
        boots
            .filter_map(|it| parameter(it, "NetworkInterface.1.PrivateIpAddress"))
            .any(|it| it.ends_with(".32.10"))
    });
    change.kill().and_then(|()| change.wait()).unwrap();
    assert!(
        region.census()["rules"]
            .iter()
            .any(|it| it.starts_with("shell 22 ") && it.ends_with(".32.10/32"))
    );
}

#[test]
#[ignore = "needs moto"]
fn in_an_existing_vpc_an_instance_gets_a_way_out_or_is_refused() {
    let region = Region::new("ap-northeast-2");
    let network = region.boto(
        "printed = {'existing': ec2.create_vpc(CidrBlock='10.9.0.0/24')['Vpc']['VpcId']}
ec2.create_subnet(VpcId=printed['existing'], CidrBlock='10.9.0.0/24')",
    );
    let mut home =
        region.home(&json!({ "provider": "ec2", "region": "ap-northeast-2", "network": network }));
    let proxy = Proxy::start(&mut home, "127.0.0.1");
    home.write(
        "spec.yaml",
        "roles: { a: { implementations: { it: { run: nginx, packages: [nginx] } } } }",
    );
    assert_has(&home.fails("plan spec.yaml"), &["`a` needs packages", "no route out"]);

    let mut site = region.site();
    site["network"] = network;
    declare(&home, &site);
    let asks_for_address = |version: u32| {
        home.up(&format!("roles: {{ a: {{ version: {version}, rollout: {{ watch: 0s }}, implementations: {{ it: {{ user_data: '#!/bin/sh' }} }} }} }}"));
        calls(&proxy.requests(), "RunInstances")[0].contains("AssociatePublicIpAddress=true")
    };
    assert!(!asks_for_address(1));
    proxy.rewrite(|request, send| match parameter(request, "Action") {
        Some("DescribeRouteTables") => {
            edited(send, |it| it.replace("<gatewayId>local<", "<gatewayId>igw-1<"))
        }
        _ => send(),
    });
    assert!(asks_for_address(2));
}
