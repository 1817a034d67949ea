"""Starts something to test against, prints a line of JSON about it, and removes it when input ends.

    lab.py hosts COUNT PUBLIC_KEY   hosts with sshd. An address on its input reinstalls that one
    lab.py openstack                the control plane. Projects named guests* get real guests
    lab.py moto                     EC2, as moto has it. The region eu-west-1 gets real guests

Neither cloud runs a server, so a loop here does what a hypervisor would: it gives each server a
container at its address, which boots with its user data and gets its disks. Every network has no
route out.
"""

import contextlib
import json
import logging
import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
OWN = f"ancor-lab-{os.getpid()}-{random.getrandbits(24):06x}"
LABEL = f"--label=ancor.lab={OWN}"


def docker(*words, check=True):
    done = subprocess.run(
        ["docker", *words], stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if check and done.returncode:
        raise RuntimeError(f"docker {words[:2]}: {done.stderr}")
    return done.stdout.strip()


def image(name):
    return subprocess.check_output(
        [HERE / "image", name], stdin=subprocess.DEVNULL, text=True
    ).strip()


def network(cidr):
    name = f"{OWN}-{cidr.replace('/', '-')}"
    if not docker("network", "ls", "-q", f"--filter=name={name}"):
        docker("network", "create", "--internal", LABEL, f"--subnet={cidr}", name)
    return name


def free_network():
    """In a range that is reserved for tests. Returns its name, and the start of its addresses."""
    for third in random.sample(range(256), 256):
        with contextlib.suppress(RuntimeError):
            return network(f"198.19.{third}.0/24"), f"198.19.{third}"
    raise RuntimeError("no range is free")


def run_guest(guest, name, host, on, address, *words, user_data=""):
    powers = [
        "--cap-add=SYS_ADMIN",
        "--cap-add=NET_ADMIN",
        "--cap-add=SYS_PTRACE",
        "--cgroupns=private",
    ]
    powers += [
        "--security-opt=apparmor=unconfined",
        # An engine in the guest needs pivot_root and keyrings.
        "--security-opt=seccomp=unconfined",
        "--device-cgroup-rule=b 7:* rmw",
        "--device-cgroup-rule=c 10:237 rmw",
    ]
    mounts = ["--tmpfs=/run", f"--volume={HERE}:/labs:ro", f"--volume={OWN}:/disks"]
    # An engine cannot keep its images on the overlay file system of the container that it runs in.
    mounts += ["--volume=/var/lib/containers", "--volume=/var/lib/docker"]
    place = [
        f"--name={name}",
        f"--hostname={host}",
        f"--network={on}",
        f"--ip={address}",
        f"--env=USER_DATA={user_data}",
    ]
    # A host's systemd exits when it is asked to reboot.
    powers += ["--restart=unless-stopped"] if words[0] == "host" else []
    docker("run", "--detach", LABEL, *powers, *mounts, *place, guest, "/labs/guest", *words)


def say(value):
    print(json.dumps(value), flush=True)


def hosts(count, key):
    guest, (on, start) = image("guest"), free_network()
    names = {f"{start}.{11 + nth}": f"{OWN}-host{nth}" for nth in range(int(count))}

    def install(addresses):
        for address in addresses:
            docker("rm", "--force", "--volumes", names[address], check=False)
            run_guest(
                guest, names[address], names[address].rpartition("-")[2], on, address, "host", key
            )
        for address in addresses:
            wait = "until systemctl -q is-active ssh; do sleep 0.2; done"
            docker("exec", names[address], "timeout", "900", "sh", "-c", wait)

    install(names)
    say({"network": on, "start": start, "containers": names})
    for line in sys.stdin:
        install([line.strip()])
        say("reinstalled")


class Hypervisor:
    """Keeps a container for each server: {id, name, address, cidr, user_data, disks, floating}."""

    def __init__(self, public=None):
        self.image, self.public, self.running = image("guest"), public, {}
        self.lock = threading.Lock()

    def follow(self, snapshots):
        def loop():
            for servers in snapshots:
                with self.lock:
                    self.settle({it["id"]: it for it in servers})

        threading.Thread(target=loop, daemon=True).start()
        try:
            sys.stdin.read()
        finally:
            self.lock.acquire(timeout=60)

    def settle(self, wanted):
        for id, had in list(self.running.items()):
            if id not in wanted:
                docker("rm", "--force", "--volumes", f"{OWN}-{id}")
                del self.running[id]
            elif had["floating"] not in (None, wanted[id]["floating"]):
                docker("network", "disconnect", self.public, f"{OWN}-{id}")
                had["floating"] = None
        for id, it in wanted.items():
            name = f"{OWN}-{id}"
            if id not in self.running:
                on = network(it["cidr"])
                run_guest(
                    self.image,
                    name,
                    it["name"],
                    on,
                    it["address"],
                    "cloud",
                    user_data=it["user_data"],
                )
                self.running[id] = {"floating": None, "disks": {}}
            had = self.running[id]
            if it["floating"] != had["floating"]:
                docker("network", "connect", f"--ip={it['floating']}", self.public, name)
            for link, size in it["disks"].items():
                if had["disks"].get(link) != size:
                    docker("exec", name, "truncate", f"--size={size}G", f"/disks/{link}")
                    docker("exec", name, "/labs/guest", "attach", f"/disks/{link}", link)
            self.running[id] = it


SERVERS = """
select json_object('id', i.uuid, 'name', i.display_name, 'address', a.ip_address, 'cidr', s.cidr,
    'user_data', i.user_data,
    'floating', (select floating_ip_address from neutron.floatingips where fixed_port_id = p.id),
    'disks', (select group_concat(concat('virtio-', left(v.id, 20), ' ', v.size))
        from cinder.volumes v join cinder.volume_attachment t on t.volume_id = v.id
        where t.instance_uuid = i.uuid and not t.deleted and t.attach_status = 'attached'))
from nova.instances i join keystone.project k on k.id = i.project_id
    join neutron.ports p on p.device_id = i.uuid
    join neutron.ipallocations a on a.port_id = p.id join neutron.subnets s on s.id = a.subnet_id
where k.name like 'guests%' and i.vm_state = 'active' and not i.deleted; select 'end'"""


def openstack():
    (on, _), (public, start) = free_network(), free_network()
    hypervisor = Hypervisor(public)
    options = [
        f"--name={OWN}",
        "--hostname=lab",
        f"--network={on}",
        "--tmpfs=/state",
        "--tmpfs=/run",
    ]
    options.append(f"--volume={HERE}/openstack:/openstack:ro")
    run = [
        "docker",
        "run",
        "-i",
        LABEL,
        *options,
        image("openstack"),
        "/openstack",
        "serve",
        f"{start}.0/24",
    ]
    plane = subprocess.Popen(run, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    address = plane.stdout.readline().strip()
    if not address:
        raise RuntimeError("OpenStack did not start")
    say({"address": address, "container": OWN, "guests": OWN})

    def snapshots():
        loop = 'while sleep 1; do echo "$0;"; done | mariadb --no-defaults -h 127.0.0.1 -NBrnf'
        watch = ["docker", "exec", OWN, "sh", "-c", loop, SERVERS]
        servers = []
        for line in subprocess.Popen(
            watch, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True
        ).stdout:
            if line == "end\n":
                yield servers
                servers = []
            else:
                it = json.loads(line)
                servers.append(
                    {
                        **it,
                        "disks": dict(
                            disk.split() for disk in (it["disks"] or "").split(",") if disk
                        ),
                    }
                )

    hypervisor.follow(snapshots())


def moto():
    from moto.ec2 import ec2_backends
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
    hypervisor, server = Hypervisor(), ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    say({"url": f"http://127.0.0.1:{server.get_host_and_port()[1]}", "guests": OWN})
    region = ec2_backends["123456789012"]["eu-west-1"]

    def described(it):
        disks = [
            v for v in list(region.volumes.values()) if v.attachment and v.attachment.instance is it
        ]
        return {
            "id": it.id,
            "name": next(tag["value"] for tag in it.get_tags() if tag["key"] == "Name"),
            "address": it.private_ip_address,
            "cidr": region.get_subnet(it.subnet_id).cidr_block,
            "user_data": str(it.user_data),
            "floating": None,
            "disks": {
                f"nvme-EBS_{v.id.replace('-', '')}": v.size
                for v in disks
                if v.attachment.device >= "/dev/sdf" and "sd" in v.attachment.device
            },
        }

    def snapshots():
        while True:
            time.sleep(0.3)
            # An instance that is still being created has no tags yet, so skip this snapshot.
            with contextlib.suppress(StopIteration, RuntimeError):
                servers = [
                    described(it) for it in list(region.all_instances()) if it.state == "running"
                ]
                yield servers

    hypervisor.follow(snapshots())


signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
try:
    {"hosts": hosts, "openstack": openstack, "moto": moto}[sys.argv[1]](*sys.argv[2:])
finally:
    own = f"--filter=label=ancor.lab={OWN}"
    docker("rm", "--force", "--volumes", *docker("ps", "-aq", own).split(), check=False)
    docker("network", "rm", *docker("network", "ls", "-q", own).split(), check=False)
    docker("volume", "rm", OWN, check=False)
