//! The reasons why lowering can fail.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;

use crate::name::{ChannelName, RoleName, SiteName, VolumeId};
use crate::requirement::{MAX_INSTANCES, Needs, Size};

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum LowerError {
    #[error("`{role}` cannot have {count} instances: its `min` is {min}. Lower `min` in the spec")]
    BelowMin { role: RoleName, count: u32, min: u32 },
    #[error("`{role}` cannot have {count} instances: its `max` is {max}. Raise `max` in the spec")]
    AboveMax { role: RoleName, count: u32, max: u32 },
    #[error("an environment holds at most {MAX_INSTANCES} instances. Scale down, or lower a `min`")]
    TooMany,
    #[error(
        "`{importer}` needs `{role}`, which would have no instances. Scale `{role}` up or \
         `{importer}` to 0 first, or make the import weak"
    )]
    NeededRoleEmpty { role: RoleName, importer: RoleName },
    #[error("there is no role `{role}`; {help}")]
    UnknownRole { role: RoleName, help: String },
    #[error(
        "the site `{site}` has no free range in {pool} for {instances} instances. Give it a \
         larger `cidr` in ancor.yaml, or remove an environment"
    )]
    NoFreeRange { site: SiteName, pool: Ipv4Net, instances: usize },
    #[error(
        "the range {cidr} is full. An environment's network cannot grow, so deploy this many \
         instances to a new environment. If the environment was created with a wider range, set \
         the site's `cidr` to that range"
    )]
    NetworkFull { cidr: Ipv4Net },
    #[error(
        "the channels of `{role}` need more ports than ancor can assign. Lower a channel's `size`"
    )]
    NoPorts { role: RoleName },
    #[error("there is no site `{0}`. Declare it in ancor.yaml")]
    UnknownSite(SiteName),
    #[error(
        "`{importer}` imports `{role}`, but the site `{from}` has no route to `{to}`. `local` \
         sites reach each other, and so do `docker` sites with the same `cidr` and `internet`, and \
         clouds with public addresses. For any other route, give `{from}` a `reaches: [{to}]` or a \
         `nat` in ancor.yaml"
    )]
    NoRoute { importer: RoleName, role: RoleName, from: SiteName, to: SiteName },
    #[error(
        "`{new}` cannot take over from `{old}`, since both are deployed. Remove `renamed_from`, or \
         first apply a spec without `{new}`"
    )]
    RenameClash { old: RoleName, new: RoleName },
    #[error(
        "`{old}` cannot become `{new}`, since an earlier role of that name has left the volume \
         {id}. Choose another name, or run `ancor volume purge {id}`"
    )]
    NameHasData { old: RoleName, new: RoleName, id: VolumeId },
    #[error(
        "`{role}` cannot turn `tls` on or off for `{channel}`, since members with and without TLS \
         would form two clusters. Restore the setting, or add a role with the new one and copy the \
         data to it"
    )]
    SplitsCluster { role: RoleName, channel: ChannelName },
    #[error(
        "`{0}` is external, so ancor does not scale or replace it. Edit its `members` in the spec"
    )]
    External(RoleName),
    #[error(
        "the promotion of {instance} to master of `{role}` must finish first. Run `ancor \
         environment commit`, or plan a spec that does not change that role's count, site, exports \
         or volumes. If the instance is lost, run `ancor instance replace {instance} --force`"
    )]
    Promoting { role: RoleName, instance: String },
    #[error(
        "the volume {id} of `{role}` has {has}, and cannot shrink to {asked}. Restore its `size`, \
         or give the role a volume with another name"
    )]
    Shrinks { role: RoleName, id: VolumeId, has: Size, asked: Size },
    #[error(
        "`{role}` has data in the volume {id} at the site `{from}`, and a volume cannot move to \
         `{to}`. Keep the role at `{from}`, or give it a `failover` and move it while its master \
         is running. To delete the data and start empty, remove the role and run \
         `ancor volume purge {id}`"
    )]
    DataMoves { role: RoleName, id: VolumeId, from: SiteName, to: SiteName },
    #[error(
        "`{importer}` at `{from}` could reach `{role}` at `{to}` only by its public address, which \
         passes from one instance to another. Import a role that is not public, or give `{from}` a \
         `reaches: [{to}]`"
    )]
    PublicMember { importer: RoleName, role: RoleName, from: SiteName, to: SiteName },
    #[error(
        "the route from `{from}` to `{to}` has changed in ancor.yaml, and `{importer}` uses it. \
         Restore the route, and change it only when no import uses it"
    )]
    RouteChanged { importer: RoleName, from: SiteName, to: SiteName },
    #[error(
        "the site `{site}` has no flavor with what `{role}` needs: {needs}. Lower its `needs`, or \
         allow more `flavors`"
    )]
    NoFlavor { site: SiteName, role: RoleName, needs: Needs },
    #[error(
        "`{role}` runs `{os}`, whose image at `{site}` needs {image}. No flavor there meets both \
         that and the role's `needs`. Add a suitable flavor to the site's `flavors`, or name \
         another image under its `images`"
    )]
    NoFlavorForImage { site: SiteName, role: RoleName, os: String, image: String },
    #[error(
        "the volume {id} is in the zone `{zone}`, which `{site}` no longer offers. Add that zone \
         to the site's `zones` again"
    )]
    NoZone { site: SiteName, id: VolumeId, zone: String },
    #[error(
        "the site `{site}` has no free host for `{role}`{why}. Add one to its `hosts`, or remove \
         an instance"
    )]
    NoHost { site: SiteName, role: RoleName, why: String },
    #[error(
        "the volume {id} is on {host}, which `{site}` does not offer now. Check its `hosts` with \
         `ancor doctor`"
    )]
    HostLost { site: SiteName, id: VolumeId, host: Ipv4Addr },
    #[error(
        "no host of `{site}` has room for {what}: {hosts}. Add a host, lower the `needs`, or remove \
         an instance first. An instance that this change removes keeps its room until it is gone"
    )]
    NoRoom { site: SiteName, what: String, hosts: String },
    #[error(
        "the volume {id} cannot move, so its instance must be on {host}, and that host cannot be \
         drained. Give the role a `failover`, or take the host down with `ancor host reboot`. If \
         the host is drained already, run `ancor host undrain {host}`"
    )]
    VolumeOnDrainedHost { id: VolumeId, host: Ipv4Addr },
    #[error(
        "the volumes {first} and {second} are on different hosts, but their users must be on one. \
         Give one of them another key"
    )]
    VolumesApart { first: VolumeId, second: VolumeId },
    #[error("`{role}` cannot share the volume `{key}`, because {why}")]
    CannotShare { role: RoleName, key: String, why: &'static str },
    #[error(
        "`{role}` has data in the volume {id}, and changing `shared` would give it an empty one. \
         Restore `shared`, or add a volume with another key and copy the data"
    )]
    SharingChanges { role: RoleName, id: VolumeId },
    #[error(
        "{instance} has a stable identity, so it cannot leave its site, zone or network. Undo the \
         change that moves it, or remove `identity` from `{role}` first"
    )]
    StableMoves { role: RoleName, instance: String },
    #[error(
        "a member of `{role}` has to stay on {host}, which `{site}` does not offer now, or which \
         is drained or lacks its `needs` or labels. Check its `hosts` with `ancor doctor`, or remove that instance"
    )]
    StableHost { site: SiteName, role: RoleName, host: Ipv4Addr },
    #[error("the backup {id} cannot be restored into `{role}`: {why}")]
    BackupDoesNotFit { id: String, role: RoleName, why: String },
    #[error(
        "{instance} has failed, so a backup would lack its data. Run `ancor environment repair` first"
    )]
    BackupOfFailed { instance: String },
}
