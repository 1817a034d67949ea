#!/bin/sh
# What the `static` provider does on a host, with the functions of the scripts beside this one. OWNER is an
# environment's id and name, and PORTS are like 80/tcp or 5000-5009/udp.
#
#   survey                                  prints what it has, and who has it
#   claim OWNER INSTANCE MARK PORTS...      takes it for an instance, unless it or a port is taken
#   equipped                                notes the units of the packages that have been installed since
#   firewall OWNER INSTANCE [new]           loads the instance's rules from the input. A new one may be refused
#   release OWNER INSTANCE                  ends the instance, and leaves only its volumes
#   purge OWNER VOLUME
set -eu

BASE=/var/lib/ancor
verb=$1 owner=${2-} name=${3-}

# A link, since making one fails if it exists.
claimed() {
    readlink $BASE/claim || true
}

say_if_mounted() {
    ! is_in_place "$1" "$2" || echo "mounted ${1##*/}"
}

case $verb in
survey)
    echo "cpu $(nproc)"
    while read -r key size _; do [ "$key" != MemTotal: ] || echo "memory $size"; done </proc/meminfo
    df -Pk /var/lib | while read -r _ size _; do echo "disk $size"; done | tail -n 1
    listening | while read -r _ port _; do echo "port $port"; done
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
        # The environment has removed that one by force, or it would not have put this one here.
        case $(claimed) in "$owner"/?*) release ;; esac
        [ -z "$(claimed)" ] || { echo "it has another instance: $(claimed)" && exit 1; }
        shift 4
        listening_on "$@" | while read -r protocol port _; do
            echo "something on it has $protocol port $port already, and the firewall would cut that off"
            exit 1
        done
        mkdir -p $BASE
        # Version 0.1.0 kept no track of what it changed, and made no such file.
        : >$BASE/tracked
        ln -sT "$owner/$name" $BASE/claim
    fi
    echo "$mark" >$BASE/mark
    # Its data may have secrets, and the host other users.
    [ -d "$BASE/$name" ] || mkdir -m 700 "$BASE/$name"
    begin_watch
    ;;
equipped) end_watch ;;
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
