#!/bin/sh
# Process 1 of an instance's container. It starts with NET_ADMIN, and restores the firewall and the public address. It
# then drops that capability, has the agent start the service, and reaps the daemons that hooks start. Docker's own init
# is not used because it would keep all of the container's capabilities. With `init: systemd`, systemd takes over
# instead, and the agent's unit starts the service.

AGENT=/var/lib/ancor/agent

if [ "${1-}" != unprivileged ]; then
    # No service starts without its firewall. The engine restarts the container, with a back-off.
    [ ! -e /etc/ancor-firewall ] || nft -f /etc/ancor-firewall || exit
    if [ -s /etc/ancor-public ]; then
        { read -r address && nft -f -; } </etc/ancor-public && ip address replace "$address/32" dev eth0 &&
            { arping -q -U -c 1 -I eth0 "$address" >/dev/null 2>&1 & }
    fi
    dropped=-net_admin,-net_raw,-sys_admin
    if [ -n "${ANCOR_BOOTS_SYSTEMD-}" ]; then
        if [ -e /sys/fs/cgroup/cgroup.controllers ]; then
            mount -o remount,rw /sys/fs/cgroup
        else
            mount -o remount,rw,bind /sys/fs/cgroup/systemd 2>/dev/null || {
                mount -t tmpfs tmpfs /sys/fs/cgroup && mkdir /sys/fs/cgroup/systemd &&
                    mount -t cgroup -o none,name=systemd cgroup /sys/fs/cgroup/systemd
            }
        fi || exit
        # Without SYS_ADMIN, systemd skips most of a unit's sandbox, but fails a unit that has these settings.
        mkdir -p /run/systemd/system/service.d
        printf '%s\n' '[Service]' BindPaths= BindReadOnlyPaths= TemporaryFileSystem= >/run/systemd/system/service.d/ancor.conf
        exec setpriv --bounding-set $dropped --inh-caps $dropped env -i container=docker /lib/systemd/systemd
    fi
    exec setpriv --bounding-set $dropped --inh-caps $dropped sh "$0" unprivileged
fi

has_service() {
    [ -e ${AGENT%/*}/variables ]
}

trap '! has_service || sh $AGENT halt; exit 0' TERM
! has_service || sh $AGENT revive
while :; do
    sleep 86400 &
    wait
done
