#!/bin/sh
# The commands that the `static` provider runs on a host. The other scripts in this folder define their functions.
# OWNER is an environment's id and name, and PORTS are like 80/tcp or 5000-5009/udp.
#
#   survey                                  prints the host's capacity, ports, volumes and claim
#   claim OWNER INSTANCE MARK PORTS...      claims the host for an instance, unless the host or a port is in use
#   firewall OWNER INSTANCE [new]           loads rules from stdin. With `new`, fails if another firewall blocks a port
#   release OWNER INSTANCE                  removes the instance, and leaves only its volumes
#   purge OWNER VOLUME                      deletes a volume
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

case $verb in
survey)
    echo "cpu $(nproc)"
    while read -r key size _; do [ "$key" != MemTotal: ] || echo "memory $size"; done </proc/meminfo
    df -Pk /var/lib | while read -r _ size _; do echo "disk $size"; done | tail -n 1
    listening | while read -r _ port _; do echo "port $port"; done
    for controller in memory cpu; do
        ! has_systemd || ! can_limit $controller || echo "limit $controller"
    done
    for folder in "$BASE"/volumes/*/*; do
        [ ! -d "$folder" ] || echo "volume ${folder#"$BASE"/volumes/}"
    done
    claim=$(claimed)
    [ -n "$claim" ] || exit 0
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
        listening_on "$@" | while read -r protocol port _; do
            echo "something on it has $protocol port $port already, and the firewall would cut that off"
            exit 1
        done
        mkdir -p $BASE
        # This file marks a host whose changes are recorded. Version 0.1.0 recorded none.
        : >$BASE/tracked
        ln -sT "$owner/$name" $BASE/claim
    fi
    echo "$mark" >$BASE/mark
    # The instance's data may contain secrets, and the host may have other users.
    [ -d "$BASE/$name" ] || mkdir -m 700 "$BASE/$name"
    ;;
firewall)
    [ "$(claimed)" = "$owner/$name" ] || exit 0
    load_firewall
    open_other_firewalls
    [ "${4-}" != new ] || refuse_if_blocked
    ;;
release)
    [ "$(claimed)" != "$owner/$name" ] || release
    ;;
purge)
    rm -rf "$BASE/volumes/$owner/$name" "$BASE/volumes/$owner/$name.new"
    rmdir "$BASE/volumes/$owner" $BASE/volumes $BASE 2>/dev/null || true
    ;;
esac
