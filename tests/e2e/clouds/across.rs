//! Tests one environment that spans OpenStack and EC2.

use serde_json::json;

use super::ec2::Region;
use super::openstack::Project;
use super::{PAIR, remove_all, sorted};
use crate::support::{Home, assert_has};

mod extended {
    use super::*;

    #[test]
    #[ignore = "needs Docker and moto"]
    fn an_importer_gets_an_address_that_it_can_reach_and_is_the_only_one_admitted() {
        let (project, region, mut home) =
            (Project::new("across"), Region::new("eu-central-1"), Home::new());
        project.admit(&mut home);
        region.admit(&mut home);
        home.write(
            "home/ancor.yaml",
            &json!({ "sites": { "cloud": project.site(), "aws": region.site() } }).to_string(),
        );
        let before = (project.census(), region.census());
        let spec = |front: &str, back: &str| {
            PAIR.replace("front: {", &format!("front: {{ sites: {front},"))
                .replace("back: { exports", &format!("back: {{ sites: {back}, exports"))
        };

        for (front, back) in [("aws", "cloud"), ("cloud", "cloud")] {
            home.up(&spec(front, back));
            let (importer, member) =
                (home.instances("front").remove(0), home.instances("back").remove(0));
            let given = home.json(&format!(
                "hiera {} imports.back.{}.ip_address",
                importer.name(),
                member.name()
            ));
            let (given, own) = (given.as_str().unwrap(), member.0["ip_address"].as_str().unwrap());
            let (there, here) = (region.census(), project.census());
            let admitted = sorted(
                here["rules"]
                    .iter()
                    .filter_map(|it| it.strip_prefix("back ")?.split([' ', '/']).nth(1)),
            );
            if front == back {
                assert_eq!(
                    (given, admitted),
                    (own, vec![importer.0["ip_address"].as_str().unwrap().into()])
                );
                assert!(here["addresses"].len() == 1 && there == before.1);
            } else {
                assert_eq!(here["addresses"], [format!("{given} {own}")]);
                // The firewall admits two addresses of the importer: its floating IP, and the
                // public address that it uses until the floating IP is attached.
                assert_eq!(
                    admitted,
                    sorted(there["addresses"].iter().filter_map(|it| it.split(' ').next()))
                );
                assert!(
                    admitted.len() == 2
                        && admitted.contains(&importer.0["public_ip"].as_str().unwrap().into())
                );
            }
            assert_eq!(home.drift(), [""; 0]);
        }

        let on_docker = spec("docker", "cloud").replace(
            "http }, implementations: *baked",
            "http }, implementations: { it: { run: x } }",
        );
        home.write("spec.yaml", &on_docker);
        assert_has(
            &home.fails("environment plan spec.yaml"),
            &["the site `docker` has no route to `cloud`"],
        );
        remove_all(&home);
        assert_eq!((project.census(), region.census()), before);
    }
}
