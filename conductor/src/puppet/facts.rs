//! The facts with which a preview compiles an instance's catalog.

use serde_json::{Value, json};

/// The facts that an instance has reported, or that another instance of its role has.
pub(crate) struct Reported<'a> {
    pub facts: &'a Value,
    pub is_own: bool,
}

/// The name, family, release, code name and Puppet version of each well-known `os`.
const SYSTEMS: [(&str, [&str; 5]); 5] = [
    ("debian-11", ["Debian", "Debian", "11", "bullseye", "5.5.22"]),
    ("debian-12", ["Debian", "Debian", "12", "bookworm", "7.23.0"]),
    ("debian-13", ["Debian", "Debian", "13", "trixie", "8.10.0"]),
    ("ubuntu-22.04", ["Ubuntu", "Debian", "22.04", "jammy", "5.5.22"]),
    ("ubuntu-24.04", ["Ubuntu", "Debian", "24.04", "noble", "8.4.0"]),
];

/// The fact `ancor`. `own` is the `ancor` key of the instance's data.
pub(crate) fn ancor_fact(own: &Value) -> Value {
    let keys = ["role", "environment", "instance", "index", "site", "zone"];
    keys.into_iter().map(|key| (key, own[key].clone())).collect()
}

/// Returns `None` if nothing is reported and the `os` is not well known.
pub(crate) fn for_preview(own: &Value, os: &str, reported: Option<Reported>) -> Option<Value> {
    let mut facts = match &reported {
        Some(it) => it.facts.clone(),
        None => of_image(SYSTEMS.iter().find(|it| it.0 == os)?.1),
    };
    if !reported.is_some_and(|it| it.is_own) {
        let (name, address) = (&own["instance"], &own["ip_address"]);
        for (key, legacy, value) in
            [("hostname", "hostname", name), ("fqdn", "fqdn", name), ("ip", "ipaddress", address)]
        {
            (facts["networking"][key], facts[legacy]) = (value.clone(), value.clone());
        }
    }
    (facts["ancor"], facts["clientcert"]) = (ancor_fact(own), own["instance"].clone());
    Some(facts)
}

/// The facts of a small machine that has just been installed.
fn of_image([name, family, release, codename, puppet]: [&str; 5]) -> Value {
    let version = json!({ "full": release, "major": release });
    let memory = json!({ "total": "2.00 GiB", "total_bytes": 2_u64 << 30 });
    let structured = json!({
        "os": {
            "name": name, "family": family, "release": version,
            "architecture": "amd64", "hardware": "x86_64", "selinux": { "enabled": false },
            "distro": { "id": name, "codename": codename, "release": version },
        },
        "networking": { "primary": "eth0", "interfaces": { "eth0": {}, "lo": { "ip": "127.0.0.1" } } },
        "processors": { "count": 2, "physicalcount": 1 },
        "memory": { "system": memory },
        "identity": { "user": "root", "group": "root", "uid": 0, "gid": 0, "privileged": true },
        "kernel": "Linux", "kernelversion": "6.1.0", "kernelmajversion": "6.1", "kernelrelease": "6.1.0",
        "is_virtual": true, "virtual": "kvm", "timezone": "UTC", "mountpoints": {},
        "path": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
        "puppetversion": puppet, "clientversion": puppet, "facterversion": "4.3.0",
        // The module stdlib adds these, and many other modules rely on them.
        "service_provider": "systemd", "package_provider": "apt", "root_home": "/root",
        "puppet_vardir": "/var/cache/puppet", "is_pe": false,
    });
    let legacy = json!({
        "osfamily": family, "operatingsystem": name, "lsbdistid": name, "lsbdistcodename": codename,
        "operatingsystemrelease": release, "operatingsystemmajrelease": release,
        "lsbdistrelease": release, "lsbmajdistrelease": release,
        "architecture": "amd64", "hardwaremodel": "x86_64", "selinux": false, "id": "root",
        "processorcount": 2, "memorysize": "2.00 GiB", "memorysize_mb": 2048,
        "interfaces": "eth0,lo", "ipaddress_lo": "127.0.0.1",
    });
    let entries = |it: Value| it.as_object().cloned().unwrap_or_default();
    entries(structured).into_iter().chain(entries(legacy)).collect()
}
