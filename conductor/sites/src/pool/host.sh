#!/bin/sh
# The commands that the `static` provider runs on a host. The other scripts in this folder define their functions.
# OWNER is an environment's id and name, and PORTS are like 80-80/tcp or 5000-5009/udp.
#
#   survey                                  prints the host's capacity, ports, volumes and claims
#   claim OWNER INSTANCE MARK PORTS...      claims the host for an instance, unless the host or a port is in use
#   share OWNER INSTANCE ...                claims a part of the host. `add_tenant` lists the other arguments
#   volume OWNER INSTANCE ID FOLDER USED [GROUP GID]   prepares a volume's folder. With the last two, it also creates it
#   firewall OWNER INSTANCE NEW PEERS       loads rules from stdin. With NEW, fails if another firewall blocks a port
#   peers OWNER - PEERS                     updates the addresses of the site's hosts
#   release OWNER INSTANCE                  removes the instance, and leaves only its volumes
#   purge OWNER VOLUME GROUP                deletes a volume
set -eu

BASE=/var/lib/ancor
verb=$1 owner=${2-} name=${3-}

# The claim is a symlink, because creating a symlink fails atomically if one exists.
claimed() {
    readlink $BASE/claim || true
}

say_if_mounted() {
    ! is_in_place "$1" "$2" || echo "mounted ${1##*/}"
}

# can_limit CONTROLLER: whether systemd can use the controller, in either version of cgroups.
can_limit() {
    [ -w "/sys/fs/cgroup/$1/tasks" ] || { [ -w /sys/fs/cgroup ] && grep -qsw "$1" /sys/fs/cgroup/cgroup.controllers; }
}

refuse_if_listening() {
    listening_on "$@" | while read -r protocol port _; do
        echo "something on it has $protocol port $port already, and the firewall would cut that off"
        exit 1
    done
}

[ "$verb" = survey ] || ! command -v flock >/dev/null || lock_host
case $verb in
survey)
    echo "cpu $(nproc)"
    while read -r key size _; do [ "$key" != MemTotal: ] || echo "memory $size"; done </proc/meminfo
    df -Pk /var/lib | while read -r _ size _; do echo "disk $size"; done | tail -n 1
    listening | while read -r protocol port _; do echo "port $port/$protocol"; done
    for controller in memory cpu; do
        ! has_systemd || ! can_limit $controller || echo "limit $controller"
    done
    list_volumes
    claim=$(claimed)
    [ -n "$claim" ] || exit 0
    if [ "$claim" = "$SHARED" ]; then
        each_tenant describe_tenant
        grep -sH . "$BASE"/peers/* | sed 's|.*/|peers |'
        ! nft list table inet ancor >/dev/null 2>&1 || echo "firewall intact"
        closed_firewalls | sed 's/^/closed /'
        exit 0
    fi
    echo "claim $claim"
    each_volume say_if_mounted
    listed=$(nft list table inet ancor 2>/dev/null) || listed=none
    [ "$listed" != "$(cat $BASE/firewall.listed 2>/dev/null)" ] || echo "firewall intact"
    closed_firewalls | sed 's/^/closed /'
    grep -qs 'hook prerouting' $BASE/firewall || echo "outdated firewall"
    if has_systemd && grep -qs ',x-ancor 0 0$' /etc/fstab && [ ! -e $BASE/cover-volumes ]; then
        echo "outdated volumes"
    fi
    ;;
claim)
    mark=$4
    if [ "$(claimed)" != "$owner/$name" ]; then
        # If the same environment holds the claim, it removed the old instance by force. Clean up after that one.
        case $(claimed) in "$owner"/?*) release ;; esac
        [ -z "$(claimed)" ] || { echo "it has another instance: $(claimed)" && exit 1; }
        shift 4
        refuse_if_listening "$@"
        mkdir -p $BASE
        # This file marks a host whose changes are recorded. Version 0.1.0 recorded none.
        : >$BASE/tracked
        ln -sT "$owner/$name" $BASE/claim
    fi
    echo "$mark" >$BASE/mark
    # The instance's data may contain secrets, and the host may have other users.
    [ -d "$BASE/$name" ] || mkdir -m 700 "$BASE/$name"
    ;;
share)
    shift 3
    add_tenant "$@"
    ;;
volume)
    place_volume "$4" "$5" "$6"
    [ $# -lt 8 ] || create_volume "$5" "$7" "$8"
    ;;
firewall)
    if is_tenant; then
        set_peers "$5"
        load_tenant_firewall
        # A package may have enabled a unit, which would serve with no firewall after a reboot.
        [ -z "$4" ] || { retire_units && rm -f $BASE/units; }
    elif [ "$(claimed)" = "$owner/$name" ]; then
        load_firewall
        open_other_firewalls
    else
        exit 0
    fi
    [ -z "$4" ] || refuse_if_blocked
    ;;
peers)
    [ ! -e "$BASE/peers/$owner" ] || { set_peers "$4" && load_shared_firewall; }
    ;;
release)
    if is_tenant; then remove_tenant; elif [ "$(claimed)" = "$owner/$name" ]; then release; fi
    ;;
purge)
    purge_volume "$name" "$4"
    ;;
esac
