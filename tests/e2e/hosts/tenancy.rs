//! Tests an instance on a host that has its own firewall, services and fstab, and that reboots.

use std::net::TcpStream;

use super::Rack;
use crate::support::provided::is_extended;
use crate::support::{assert_has, eventually};

pub const OPEN: u16 = 8001;
pub const SHUT: u16 = 8002;

/// The machine that runs the test imports one of the two channels. The role starts one systemd unit
/// from a package, and two units of its own that write to its volume. It has no `terminate` hook.
const SPEC: &str = r#"
roles:
  web:
    exports:
      open: { type: single_port, protocol: tcp, number: 8001 }
      shut: { type: single_port, protocol: tcp, number: 8002 }
    volumes: { data: { path: /srv/the data, size: 1MiB } }
    implementations:
      it:
        packages: [redis-server, socat]
        configure: |
          set -e
          cat >/etc/systemd/system/site@.service <<END
          [Service]
          ExecStartPre=touch "/srv/the data/started"
          ExecStart=socat TCP-LISTEN:%i,fork,reuseaddr PIPE
          [Install]
          WantedBy=multi-user.target
          END
          systemctl enable --now site@8001 site@8002
          systemctl start redis-server
  client:
    external: { members: [{ certname: tester, address: TESTER }] }
    imports: { web: open }"#;

/// The host's own fstab. Its last line deliberately has no newline.
pub const FSTAB: &str = "# Ours.\ntmpfs /mnt tmpfs size=1m 0 0";

/// A script that sets up an apt mirror which is unreachable until the second `apt-get update`.
const LATE_MIRROR: &str = r#"
echo 'deb [trusted=yes] http://127.0.0.1:8000 ./' >/etc/apt/sources.list
cat >/mirror <<END
[ -e /asked ] || exec touch /asked
systemd-run -q -u mirror python3 -m http.server -b 127.0.0.1 -d /srv/archive 8000
until grep -q ':1F40 0*:0000 0A' /proc/net/tcp; do sleep 0.1; done
END
echo 'APT::Update::Pre-Invoke { "sh /mirror"; }; Acquire::Retries "0"; Acquire::http::Proxy "DIRECT";' >/etc/apt/apt.conf.d/zz"#;

pub struct Tenancy {
    pub rack: Rack,
    pub host: String,
}

#[test]
#[ignore = "needs Docker"]
fn a_host_keeps_its_instance_guarded_and_is_given_back_as_it_was() {
    let it = Tenancy::new();
    it.on("apt-get -qq update; apt-get -qq install -y nftables ufw");
    it.a_late_mirror_is_awaited_and_a_firewall_that_drops_the_importers_is_refused();
    it.ufw_admits_the_importers();
    it.add_a_service_of_the_hosts_own();
    it.a_port_that_is_translated_is_guarded();
    it.nftables_service_leaves_the_ports_guarded();
    if is_extended() {
        it.firewalld_admits_the_importers_once_it_is_turned_on();
    }
    it.a_volume_that_is_not_mounted_fails_the_check();
    it.no_service_starts_without_its_volume();
    it.the_next_instance_comes_back_after_a_reboot();
    it.the_firewall_stays_while_something_has_a_port();
    it.is_given_back();
    assert!(!it.on("ufw show added; ls /etc/ufw/applications.d").contains("ancor"));
    if is_extended() {
        assert_eq!(
            it.on("firewall-cmd --list-ports; firewall-cmd --permanent --list-ports").trim(),
            ""
        );
    }
}

impl Tenancy {
    pub fn new() -> Self {
        let rack = Rack::new(1);
        let tester = format!("{}.1", rack.lab.fact("start"));
        rack.home.write("spec.yaml", &SPEC.replace("TESTER", &tester));
        let it = Self { host: rack.addresses().remove(0), rack };
        it.on(&format!("printf '{FSTAB}' >/etc/fstab; chmod 640 /etc/fstab"));
        it
    }

    #[track_caller]
    pub fn on(&self, line: &str) -> String {
        self.rack.on(&self.host, line)
    }

    /// Whether a connection to the port succeeds. The host's own firewalls reject packets instead
    /// of dropping them, so no attempt has to time out.
    pub fn admits(&self, port: u16) -> bool {
        TcpStream::connect((self.host.as_str(), port)).is_ok()
    }

    #[track_caller]
    pub fn assert_guarded(&self) {
        eventually(|| self.on("ss -Hltn sport = :8001 or sport = :8002").lines().count() == 2);
        assert_eq!([OPEN, SHUT].map(|it| self.admits(it)), [true, false]);
    }

    fn a_late_mirror_is_awaited_and_a_firewall_that_drops_the_importers_is_refused(&self) {
        self.on(LATE_MIRROR);
        let rules = "iif lo accept; ct state established,related accept; tcp dport { 22, 8002-8009 } accept";
        self.on(&format!("nft 'table inet theirs {{ chain in {{ type filter hook input priority 0; policy drop; {rules}; }}; }}'"));
        let said = self.rack.home.fails("up spec.yaml --yes");
        self.on("nft insert rule inet theirs in tcp dport 8001 accept");
        assert_has(&said, &["table `inet theirs` drops what comes to 8001/tcp"]);
        assert!(!said.contains("could not install"), "{said}");
    }

    fn ufw_admits_the_importers(&self) {
        self.on("ufw default reject; ufw logging off; ufw allow 22/tcp; ufw --force enable");
        self.rack.home.ok("environment commit");
        self.on("nft delete table inet theirs");
        let admits = [OPEN, SHUT].map(|it| self.admits(it));
        self.on("ufw disable");
        assert_eq!(admits, [true, false]);
        assert!(self.on("cat /etc/fstab").starts_with(&format!("{FSTAB}\n")));
    }

    pub fn add_a_service_of_the_hosts_own(&self) {
        let unit = "[Service]\nExecStart=socat TCP-LISTEN:9000,fork,reuseaddr PIPE\n[Install]\nWantedBy=multi-user.target";
        self.on(&format!(
            "echo '{unit}' >/etc/systemd/system/theirs.service; systemctl enable --now theirs"
        ));
        eventually(|| self.admits(9000));
    }

    /// Docker publishes ports through NAT like this, so a packet reaches the `input` chain with a
    /// different port number.
    pub fn a_port_that_is_translated_is_guarded(&self) {
        let chain = "type nat hook prerouting priority dstnat; tcp dport { 8001, 8002, 8003 } redirect to :9000";
        self.on(&format!("nft 'table ip engine {{ chain published {{ {chain}; }}; }}'"));
        let admits = [OPEN, SHUT, 8003].map(|it| self.admits(it));
        self.on("nft delete table ip engine");
        assert_eq!(admits, [true, false, true]);
    }

    pub fn nftables_service_leaves_the_ports_guarded(&self) {
        for verb in ["start", "reload", "restart", "stop"] {
            self.on(&format!("systemctl {verb} nftables"));
            self.assert_guarded();
        }
        assert_eq!(self.rack.home.drift(), [""; 0]);
    }

    fn firewalld_admits_the_importers_once_it_is_turned_on(&self) {
        let home = &self.rack.home;
        self.on("rm /etc/apt/apt.conf.d/zz; apt-get -qq install -y firewalld; systemctl start dbus firewalld");
        self.on("firewall-cmd --add-service ssh");
        assert!(!self.admits(OPEN));
        assert_eq!(home.drift(), [format!("rules {}", home.instances("web")[0].name())]);
        home.ok("environment repair");
        self.assert_guarded();
        self.on("firewall-cmd --reload");
        self.assert_guarded();
    }

    fn a_volume_that_is_not_mounted_fails_the_check(&self) {
        self.on("umount '/srv/the data'");
        let drift = self.rack.home.command("environment drift").output().unwrap().stdout;
        assert_has(
            &String::from_utf8_lossy(&drift),
            &["the volume at /srv/the data is not mounted"],
        );
    }

    fn no_service_starts_without_its_volume(&self) {
        self.on("mv /var/lib/ancor/volumes /lost");
        self.rack.reboot(&self.host);
        let written = "mkdir /root/disk; mount --bind / /root/disk; find /root/disk/srv /var/lib/ancor -name started";
        let written = self.on(written);
        self.on(
            "umount /root/disk; rm -rf /var/lib/ancor/volumes; mv /lost /var/lib/ancor/volumes",
        );
        assert_eq!(written, "");
    }

    /// The package is already installed, so Debian's install scripts do not enable its unit again.
    fn the_next_instance_comes_back_after_a_reboot(&self) {
        self.rack.home.ok("instance replace_all web --allow-downtime");
        self.rack.reboot(&self.host);
        self.assert_guarded();
        assert_eq!(self.on("systemctl is-active redis-server"), "active\n");
        assert_eq!(self.rack.home.drift(), [""; 0]);
    }

    fn the_firewall_stays_while_something_has_a_port(&self) {
        self.on("systemctl stop site@8002; systemd-run -q -u squatter socat TCP-LISTEN:8002,fork,reuseaddr PIPE");
        self.assert_guarded();
        assert_has(&self.rack.home.fails("down --yes"), &["socat still has tcp port 8002"]);
        assert!(!self.admits(SHUT));
    }

    pub fn is_given_back(&self) {
        self.on("systemctl stop squatter || true");
        self.rack.home.ok("down --yes");
        assert_eq!(self.on("cat /etc/fstab; stat -c %a /etc/fstab"), format!("{FSTAB}\n640\n"));
        assert_eq!(
            self.on("find /etc/systemd -name '*ancor*'; nft list tables | grep ancor || true"),
            ""
        );
        self.rack.reboot(&self.host);
        let states = "systemctl is-active site@8001 site@8002 redis-server theirs || true";
        assert_eq!(self.on(states), "inactive\ninactive\ninactive\nactive\n");
    }
}
