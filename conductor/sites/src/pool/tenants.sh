# shellcheck shell=sh disable=SC2154 # host.sh sets the variables
# Runs several instances on one host. The host's claim is then $SHARED, and each instance has a folder in $BASE/tenants:
#
#   claim      OWNER, the cores, the bytes of memory, the bytes of disk, and the ports
#   mark       the limit on file locks that its processes have
#   user       its user, unless it runs an image
#   stateful   exists if it has data outside any volume
#   firewall   its nftables table. $BASE/firewall joins all of those, so that they are loaded at boot
#
# $BASE/peers has a file for each environment, with the addresses of its site's hosts.
SHARED=shared/instances

lock_host() {
    exec 8>/run/ancor-host.lock
    flock 8
}

each_tenant() {
    for folder in "$BASE"/tenants/*; do
        ! read -r tenant_claim 2>/dev/null <"$folder/claim" || "$@" "${folder##*/}" "$tenant_claim"
    done
}

is_tenant() {
    read -r holder _ 2>/dev/null <"$BASE/tenants/$name/claim" && [ "$holder" = "$owner" ]
}

describe_tenant() {
    echo "tenant $1 $2"
    [ ! -e "$BASE/tenants/$1/stateful" ] || echo "stateful $1"
    listed=$(nft list table inet "ancor-$1" 2>/dev/null) || return 0
    [ ! -e "$BASE/$1/rules/outgoing" ] || nft list table inet "ancor-$1.out" >/dev/null 2>&1 || return 0
    [ "$listed" != "$(cat "$BASE/tenants/$1/listed" 2>/dev/null)" ] || echo "intact $1"
}

# refuse_if_full ROOM CLAIM. The plan has counted the same, but another environment may have come since.
refuse_if_full() {
    each_tenant echo | awk -v room="$1" -v claim="$2" '
        function overlap(a, b,    x, y) {
            split(a, x, /[-\/]/); split(b, y, /[-\/]/)
            return x[3] == y[3] && x[1] + 0 <= y[2] + 0 && y[1] + 0 <= x[2] + 0
        }
        BEGIN { split(room, has, " "); count = split(claim, new, " "); split("cpu memory disk", resource, " ") }
        {
            for (nth = 1; nth <= 3; nth++) used[nth] += $(nth + 2)
            for (at = 6; at <= NF; at++) for (own = 4; own <= count; own++)
                if (overlap($at, new[own])) problem = $1 " has a port of " new[own] " on it"
        }
        END {
            for (nth = 1; nth <= 3; nth++)
                if (new[nth] && has[nth] && used[nth] + new[nth] > has[nth]) problem = "it has too little " resource[nth] " left"
            if (problem) { print problem ". Plan again"; exit 1 }
        }'
}

# add_tenant MARK USER UID STATEFUL ROOM CPU MEMORY DISK PORTS...
add_tenant() {
    mark=$1 user=$2 uid=$3 stateful=$4 room=$5 tenant=$BASE/tenants/$name
    shift 5
    if ! is_tenant; then
        case $(claimed) in "$owner"/?*) release ;; esac
        case $(claimed) in '' | "$SHARED") ;; *) echo "it has another instance: $(claimed)" && exit 1 ;; esac
        refuse_if_full "$room" "$*"
        (shift 3 && refuse_if_listening "$@")
        mkdir -p "$BASE"
        : >"$BASE/tracked"
        [ -n "$(claimed)" ] || ln -sT $SHARED "$BASE/claim"
        mkdir -p "$tenant"
        echo "$mark" >"$tenant/mark"
        [ -z "$stateful" ] || : >"$tenant/stateful"
        replace_file "$tenant/claim" "$owner $*"
    fi
    [ -d "$BASE/$name" ] || mkdir -m 700 "$BASE/$name"
    [ -n "$user" ] || return 0
    echo "$user" >"$tenant/user"
    getent group "$user" >/dev/null || groupadd --gid "$uid" "$user"
    id -u "$user" >/dev/null 2>&1 ||
        useradd --system --no-log-init --uid "$uid" --gid "$uid" --home-dir "$BASE/$name/work" --shell /usr/sbin/nologin "$user" 2>&1
    chgrp "$user" "$BASE/$name"
    chmod 710 "$BASE/$name"
}

# Prints the host's own table. It refuses a connection that isolation.rs has marked, if that leads to a host of the
# site, or from a container to a neighbour or to the host itself. The host may be the containers' DNS server.
shared_table() {
    peers=$(cat "$BASE"/peers/* | tr ' ' '\n' | sort -u | paste -sd,)
    echo "table inet ancor
delete table inet ancor
table inet ancor {
chain refuse {
meta l4proto { tcp, udp } th dport 53 accept
meta l4proto tcp reject with tcp reset
reject
}
chain marked {
ct original ip daddr { $peers } jump refuse
oifname \"ancor-*\" jump refuse
iifname \"ancor-*\" fib daddr type local jump refuse
}"
    for hook in input forward output; do
        printf 'chain %s {\ntype filter hook %s priority -5\n%s\n}\n' $hook $hook 'ct state new ct mark & 0x10000000 != 0 jump marked'
    done
    echo "}"
}

load_shared_firewall() {
    { shared_table && cat "$BASE"/tenants/*/firewall 2>/dev/null; echo "include \"$BASE/*/rules/*\""; } | load_firewall
    ports=$(guarded_ports | paste -s)
    [ ! -e "$BASE/opened" ] || [ "$(grep '^done ' "$BASE/opened" | tail -n 1 | cut -d' ' -f3-)" = "$ports" ] || close_unused_ports
    open_other_firewalls
}

# set_peers ADDRESSES
set_peers() {
    mkdir -p "$BASE/peers"
    replace_file "$BASE/peers/$owner" "$1"
}

# Reads the instance's table from its input.
load_tenant_firewall() {
    replace_file "$BASE/tenants/$name/firewall" "$(cat)"
    load_shared_firewall
    nft list table inet "ancor-$name" >"$BASE/tenants/$name/listed"
}

# The claim goes last, so that an interrupted removal can be repeated.
remove_tenant() {
    tenant=$BASE/tenants/$name
    remove_service "$name"
    end_processes "$(cat "$tenant/mark")"
    if read -r user 2>/dev/null <"$tenant/user"; then
        ! id -u "$user" >/dev/null 2>&1 || userdel --force "$user"
        ! getent group "$user" >/dev/null || groupdel "$user"
    fi
    rm -rf "${BASE:?}/$name" "$tenant/firewall"
    for table in "ancor-$name" "ancor-$name.out"; do
        ! nft list table inet "$table" >/dev/null 2>&1 || nft delete table inet "$table"
    done
    if [ "$(each_tenant echo | wc -l)" -gt 1 ]; then
        [ ! -e "$BASE/firewall" ] || load_shared_firewall
        rm -r "$tenant"
        each_tenant echo | cut -d' ' -f2 | grep -qxF "$owner" || rm -f "$BASE/peers/$owner"
        ! has_systemd || systemctl daemon-reload
    else
        close_other_firewalls
        remove_firewall
        ! has_systemd || systemctl daemon-reload
        rm -rf "$BASE/tenants" "$BASE/peers" "$BASE"/units*
        rm -f "$BASE/claim" "$BASE/tracked"
        rmdir "$BASE" 2>/dev/null || true
    fi
}
