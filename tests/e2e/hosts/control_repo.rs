//! Tests a control repository on hosts that have no Puppet at first.

mod extended {
    use super::super::Rack;
    use crate::puppet::control_repo::{self, Deployment};
    use crate::puppet::master;

    fn rack() -> Rack {
        let mut rack = Rack::new(4);
        rack.home.set("ANCOR_PUPPET", "puppet");
        rack
    }

    #[test]
    #[ignore = "needs Docker"]
    fn a_control_repository_deploys_and_changes_in_place_on_hosts() {
        let Rack { home, .. } = &rack();
        control_repo::check_out(home);
        control_repo::encrypt_secrets(home);
        let deployment = Deployment::new(home, &|| {});
        deployment.an_instance_has_no_key_and_no_secret_of_another_role();
        deployment.an_edit_of_a_comment_runs_nothing();
        deployment.an_edit_that_restarts_apache_fails_no_request();
        deployment.a_rollback_restores_the_former_code();
    }

    #[test]
    #[ignore = "needs Docker"]
    fn a_master_serves_the_control_repository_to_hosts() {
        let rack = rack();
        master::serves_the_control_repository(&rack.home, rack.lab.fact("network"), |puppet| {
            rack.declare(&rack.home, |sites| sites["rack"]["puppet"] = puppet);
        });
        for address in rack.addresses() {
            assert_eq!(rack.on(&address, "ls /etc/facter/facts.d 2>&-; true"), "");
        }
    }
}
