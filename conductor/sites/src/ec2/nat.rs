//! The way out of a private subnet: a NAT gateway in its zone's public subnet, and a route table.

use std::net::Ipv4Addr;

use serde_json::{Value, json};

use super::Ec2;
use super::network::{Subnet, done};
use super::query::{Call, items, text};
use crate::cloud::{Backoff, Fault, Outcome, ensure};

/// What the own name of a private subnet starts with, and that of each resource for its way out.
pub(super) const PRIVATE: &str = "private-";

impl Ec2 {
    /// Every part can be repeated. Each zone has a gateway of its own, so losing a zone cuts off no other.
    pub(super) async fn ensure_way_out(
        &self,
        name: &str,
        private: &Subnet,
        public: &Subnet,
    ) -> Outcome<()> {
        let gateway = self.ensure_gateway(name, public).await?;
        let find = || async {
            Ok(self
                .own("DescribeRouteTables", "routeTableSet", Some(name))
                .await?
                .into_iter()
                .next())
        };
        let create = || async {
            let table = json!({ "VpcId": self.vpc().await? });
            Ok(self.create("CreateRouteTable", "route-table", name, table).await?["routeTable"]
                .take())
        };
        let table = ensure(find, create).await?;
        let id = &table["routeTableId"];
        if items(&table["routeSet"]).iter().all(|it| it["natGatewayId"] != gateway) {
            let route = json!({ "RouteTableId": id, "DestinationCidrBlock": "0.0.0.0/0", "NatGatewayId": gateway });
            match self.api.call(Call("CreateRoute", route.clone())).await {
                // It leads to a gateway that has been deleted.
                Err(Fault::Conflict(_)) => self.api.call(Call("ReplaceRoute", route)).await?,
                outcome => outcome?,
            };
        }
        if items(&table["associationSet"]).iter().all(|it| it["subnetId"] != private.id) {
            let association = json!({ "RouteTableId": id, "SubnetId": private.id });
            done(self.api.call(Call("AssociateRouteTable", association)).await)?;
        }
        Ok(())
    }

    /// Returns its id once it is available.
    async fn ensure_gateway(&self, name: &str, public: &Subnet) -> Outcome<String> {
        let find = || async {
            Ok(self.own("DescribeAddresses", "addressesSet", Some(name)).await?.into_iter().next())
        };
        let allocate =
            || self.create("AllocateAddress", "elastic-ip", name, json!({ "Domain": "vpc" }));
        let floating_ips = ensure(find, allocate).await?;
        // Among those at the start of a subnet that lowering leaves alone, and after the jump host's.
        let address = Ipv4Addr::from(u32::from(public.cidr.network()) + 11);
        let is_live = |it: &Value| it["state"] == "pending" || it["state"] == "available";
        let find = || async { Ok(self.gateways(Some(name)).await?.into_iter().find(is_live)) };
        let create = || async {
            let gateway = json!({ "SubnetId": public.id, "AllocationId": floating_ips["allocationId"], "PrivateIpAddress": address });
            Ok(self.create("CreateNatGateway", "natgateway", name, gateway).await?["natGateway"]
                .take())
        };
        let (id, mut backoff) =
            (text(&ensure(find, create).await?["natGatewayId"]), Backoff::new());
        loop {
            match self.gateways(Some(name)).await?.iter().find(|it| it["natGatewayId"] == id) {
                Some(it) if it["state"] == "available" => return Ok(id),
                Some(it) if !is_live(it) => {
                    let why = text(&it["failureMessage"]);
                    return Err(Fault::Refused(format!(
                        "the NAT gateway {id} did not start: {why}"
                    )));
                }
                _ => backoff.poll(|| format!("the NAT gateway {id} is not available yet")).await?,
            }
        }
    }

    /// One that has been deleted is listed for another hour.
    async fn gateways(&self, name: Option<&str>) -> Outcome<Vec<Value>> {
        self.own("DescribeNatGateways", "natGatewaySet", name).await
    }

    /// Removes the way out of every private subnet. The addresses can be released only once the gateways are gone.
    pub(super) async fn remove_ways_out(&self) -> Outcome<()> {
        for table in self.own("DescribeRouteTables", "routeTableSet", None).await? {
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
            backoff.poll(|| "a NAT gateway is still being deleted".into()).await?;
        }
        for address in self.own("DescribeAddresses", "addressesSet", None).await? {
            if super::tag(&address, super::NAME).starts_with(PRIVATE) {
                self.delete("ReleaseAddress", json!({ "AllocationId": address["allocationId"] }))
                    .await?;
            }
        }
        Ok(())
    }
}
