//! Allocates floating IPs, and associates them with servers.

use std::net::Ipv4Addr;

use super::{Address, CloudProvider, Outcome, Server, ensure};

impl CloudProvider {
    /// Lists the floating IPs. If two have the same planned address, the one in use comes first.
    pub(super) async fn addresses(&self) -> Outcome<Vec<Address>> {
        let (mut all, reserved) = (self.cloud.addresses().await?, self.reserved.lock().await);
        let mut unlisted = self.unlisted.lock().await;
        unlisted.retain(|new| all.iter().all(|it| it.id != new.id));
        all.extend(unlisted.iter().cloned());
        all.sort_by_key(|it| (!reserved.contains(&it.address), it.port.is_none()));
        Ok(all)
    }

    pub(super) async fn ensure_address(&self, planned: Ipv4Addr) -> Outcome<Address> {
        let find =
            || async { Ok(self.addresses().await?.into_iter().find(|it| it.planned == planned)) };
        let allocate = || async {
            let address = self.cloud.allocate(planned).await?;
            self.unlisted.lock().await.push(address.clone());
            Ok(address)
        };
        ensure(find, allocate).await
    }

    pub(super) async fn release(&self, address: &Address) -> Outcome<()> {
        self.unlisted.lock().await.retain(|it| it.id != address.id);
        self.cloud.release(address).await
    }

    /// Gives a server the floating IP for `planned` in place of any other, and returns that IP.
    pub(super) async fn assign_floating_ip(
        &self,
        planned: Ipv4Addr,
        server: &Server,
    ) -> Outcome<Ipv4Addr> {
        let all = self.addresses().await?;
        let address = match all.iter().find(|it| it.planned == planned) {
            Some(address) => address.clone(),
            None => self.ensure_address(planned).await?,
        };
        if address.port != server.port {
            for other in all.iter().filter(|it| it.port.is_some() && it.port == server.port) {
                self.cloud.associate(other, None).await?;
            }
            self.cloud.associate(&address, server.port.as_deref()).await?;
        }
        Ok(address.address)
    }
}
