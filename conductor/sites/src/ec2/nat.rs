//! Routes a private subnet to the internet, through a NAT gateway in its zone's public subnet.

use std::net::Ipv4Addr;

use serde_json::{Value, json};

use super::network::{Subnet, ignore_conflict};
use super::{Ec2, Ec2Error};
use crate::cloud::json::{items, text};
use crate::cloud::{Backoff, Fault, Outcome, ensure};

/// The prefix of the names of a private subnet and of its NAT resources.
pub(super) const PRIVATE: &str = "private-";

impl Ec2 {
    /// Each zone has its own gateway, so that the loss of one zone does not cut off the others.
    pub(super) async fn ensure_nat(
        &self,
        name: &str,
        private: &Subnet,
        public: &Subnet,
    ) -> Outcome<()> {
        let gateway = self.ensure_gateway(name, public).await?;
        let find = || self.find("DescribeRouteTables", "routeTableSet", name);
        let create = || async {
            let table = json!({ "VpcId": self.vpc().await? });
            let mut created = self.create("CreateRouteTable", "route-table", name, table).await?;
            Ok(created["routeTable"].take())
        };
        let table = ensure(find, create).await?;
        let id = &table["routeTableId"];
        if items(&table["routeSet"]).iter().all(|it| it["natGatewayId"] != gateway) {
            let route = json!({
                "RouteTableId": id, "DestinationCidrBlock": "0.0.0.0/0", "NatGatewayId": gateway,
            });
            match self.api.call("CreateRoute", &route).await {
                // The existing route points to a gateway that has been deleted.
                Err(Fault::Conflict(_)) => self.api.call("ReplaceRoute", &route).await?,
                outcome => outcome?,
            };
        }
        if items(&table["associationSet"]).iter().all(|it| it["subnetId"] != private.id) {
            let association = json!({ "RouteTableId": id, "SubnetId": private.id });
            ignore_conflict(self.api.call("AssociateRouteTable", &association).await)?;
        }
        Ok(())
    }

    /// Returns the NAT gateway's id once the gateway is available.
    async fn ensure_gateway(&self, name: &str, public: &Subnet) -> Outcome<String> {
        let find = || self.find("DescribeAddresses", "addressesSet", name);
        let allocate =
            || self.create("AllocateAddress", "elastic-ip", name, json!({ "Domain": "vpc" }));
        let elastic_ip = ensure(find, allocate).await?;
        // Lowering never assigns this address, which follows the jump host's.
        let address = Ipv4Addr::from(u32::from(public.cidr.network()) + 11);
        let is_live = |it: &Value| it["state"] == "pending" || it["state"] == "available";
        let find = || async { Ok(self.gateways(Some(name)).await?.into_iter().find(is_live)) };
        let create = || async {
            let gateway = json!({
                "SubnetId": public.id, "AllocationId": elastic_ip["allocationId"],
                "PrivateIpAddress": address,
            });
            let mut created = self.create("CreateNatGateway", "natgateway", name, gateway).await?;
            Ok(created["natGateway"].take())
        };
        let id = text(&ensure(find, create).await?["natGatewayId"]);
        let mut backoff = Backoff::new();
        loop {
            match self.gateways(Some(name)).await?.iter().find(|it| it["natGatewayId"] == id) {
                Some(it) if it["state"] == "available" => return Ok(id),
                Some(it) if !is_live(it) => {
                    let reason = text(&it["failureMessage"]);
                    return Err(Ec2Error::NatGatewayFailed { id, reason }.into());
                }
                _ => backoff.poll(Ec2Error::NatGatewayPending { id: id.clone() }).await?,
            }
        }
    }

    /// EC2 lists a deleted gateway for another hour.
    async fn gateways(&self, name: Option<&str>) -> Outcome<Vec<Value>> {
        self.owned("DescribeNatGateways", "natGatewaySet", name).await
    }

    /// Removes all NAT resources. An Elastic IP can be released only after its gateway is gone.
    pub(super) async fn remove_nat(&self) -> Outcome<()> {
        for table in self.owned("DescribeRouteTables", "routeTableSet", None).await? {
            for association in items(&table["associationSet"]) {
                let id = &association["routeTableAssociationId"];
                self.delete("DisassociateRouteTable", json!({ "AssociationId": id })).await?;
            }
            self.delete("DeleteRouteTable", json!({ "RouteTableId": table["routeTableId"] }))
                .await?;
        }
        let mut backoff = Backoff::new();
        loop {
            let mut left = self.gateways(None).await?;
            left.retain(|it| it["state"] != "deleted" && it["state"] != "failed");
            if left.is_empty() {
                break;
            }
            for gateway in left.iter().filter(|it| it["state"] != "deleting") {
                self.delete("DeleteNatGateway", json!({ "NatGatewayId": gateway["natGatewayId"] }))
                    .await?;
            }
            backoff.poll(Ec2Error::NatGatewayDeleting).await?;
        }
        for address in self.owned("DescribeAddresses", "addressesSet", None).await? {
            if super::tag(&address, super::NAME).starts_with(PRIVATE) {
                self.delete("ReleaseAddress", json!({ "AllocationId": address["allocationId"] }))
                    .await?;
            }
        }
        Ok(())
    }
}
