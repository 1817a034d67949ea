# shellcheck shell=sh disable=SC2154 # the scripts in this folder share their variables
# Gives the container its network. On a `docker` site it joins the network of the instance's own container. On a machine
# it gets a network namespace with a link to the machine, which translates the instance's ports. The engines' own
# networks are not used, because their published ports cannot be closed while a container runs.

# These are in a range that is reserved for tests of networks. names.rs uses the part from 198.18.224.0.
GATEWAY=198.18.192.1 CONTAINERS=198.18.192.0/19 UNPLACED=198.18.224.0/19

# Runs a command in the container's network, with the machine's own programs.
in_network() {
    if [ -n "$own_container" ]; then "$@"; else nsenter "--net=$namespace" "$@"; fi
}

# Like `in_network`, but with the right to change the network. The agent lacks that on a `docker` site.
change_network() {
    if [ -n "$own_container" ]; then docker exec --interactive "$own_container" "$@"; else in_network "$@"; fi
}

# Docker can join only another container's network, so an idle container holds the namespace for it.
network_option() {
    if [ -n "$own_container" ]; then
        echo "container:$own_container"
    elif [ "$engine" = docker ]; then
        echo "container:$name-network"
    else
        echo "ns:$namespace"
    fi
}

# The idle container has an empty image, and borrows `sleep` from the machine.
start_idle_container() {
    if ! docker container inspect "$name-network" >/dev/null 2>&1; then
        docker image inspect localhost/ancor-empty >/dev/null 2>&1 || tar -cT /dev/null | docker import - localhost/ancor-empty || return
        set --
        for folder in /bin /lib /lib64 /usr; do [ ! -e $folder ] || set -- "$@" "--volume=$folder:$folder:ro"; done
        docker create "--name=$name-network" "--hostname=$instance" --network=none --log-driver=none --cap-drop=ALL \
            --user=65534 --stop-signal=KILL "$@" localhost/ancor-empty "$(command -v sleep)" infinity || return
    fi
    docker start "$name-network"
}

create_namespace() {
    ip link delete "$interface" 2>/dev/null
    ip netns delete "$name" 2>/dev/null
    if [ "$engine" != docker ]; then
        ip netns add "$name" || return
        # As under Docker, an image's user may listen on any port.
        in_network sh -c 'echo 0 >/proc/sys/net/ipv4/ip_unprivileged_port_start' 2>/dev/null
        return 0
    fi
    start_idle_container >/dev/null && ip netns attach "$name" "$(docker inspect --format '{{.State.Pid}}' "$name-network")"
}

# Sets `inner`, the container's address on the link. No other container of the machine has it.
choose_address() {
    [ -s "$root/address" ] || {
        flock 8
        number=2
        while inner=198.18.$((192 + number / 250)).$((number % 250 + 2)) && grep -qsxF "$inner" "${root%/*}"/*/address; do
            number=$((number + 1))
        done
        echo "$inner" >"$root/address"
    } 8>/run/ancor-addresses.lock
    read -r inner <"$root/address"
}

# Docker and ufw drop forwarded packets that they know nothing of, and firewalld those from outside its zones.
allow_forwarding() {
    [ "$(cat /proc/sys/net/ipv4/ip_forward)" = 1 ] || echo 1 >/proc/sys/net/ipv4/ip_forward || return
    if iptables -w -S FORWARD 2>/dev/null | grep -qx -e '-P FORWARD DROP'; then
        for rule in '-i ancor-+' '-o ancor-+ -m conntrack --ctstate DNAT,ESTABLISHED,RELATED'; do
            # shellcheck disable=SC2086 # several words
            iptables -w -C FORWARD $rule -j ACCEPT 2>/dev/null || iptables -w -I FORWARD $rule -j ACCEPT || return
        done
    fi
    ! systemctl --quiet is-active firewalld 2>/dev/null || firewall-cmd -q --zone trusted --change-interface "$interface"
}

has_network() {
    [ -e "$namespace" ] && in_network ip route show default 2>/dev/null | grep -q . || return
    [ "$engine" != docker ] || [ "$(docker inspect --format '{{.State.Running}}' "$name-network" 2>/dev/null)" = true ]
}

ensure_network() {
    if [ -n "$own_container" ]; then
        change_network ip route replace $UNPLACED dev eth0 </dev/null
    else
        choose_address && allow_forwarding && { has_network || create_link; } && load_translation ''
    fi && load_names
}

# The link has the size of packets that the machine's own link has, since a cloud may allow less than 1500 bytes. The
# machine's end gets no IPv6 address, because the firewall's rules for the container are for IPv4.
create_link() {
    uplink=$(ip -o -4 address show to "$address" | awk '{ print $2; exit }')
    mtu=$(cat "/sys/class/net/${uplink:-none}/mtu" 2>/dev/null) || mtu=1500
    create_namespace &&
        ip link add "$interface" mtu "$mtu" type veth peer name eth0 mtu "$mtu" netns "$name" &&
        { [ ! -e /proc/sys/net/ipv6 ] || ip link set "$interface" addrgenmode none; } &&
        ip address add $GATEWAY peer "$inner" dev "$interface" && ip link set "$interface" up &&
        printf '%s\n' 'link set lo up' "address add $inner peer $GATEWAY dev eth0" 'link set eth0 up' "route add default via $GATEWAY" |
        in_network ip -batch -
}

# load_translation RULES. A neighbour's connection gets the machine's address as its source, as any importer's does.
load_translation() {
    table="ip ancor-$instance.nat"
    mkdir -p "$root/rules"
    echo "table $table
delete table $table
table $table {
chain ports {
$1
}
chain prerouting { type nat hook prerouting priority -101; fib daddr type local jump ports; }
chain output { type nat hook output priority -101; ip daddr != 127.0.0.0/8 fib daddr type local jump ports; }
chain postrouting {
type nat hook postrouting priority 99
ip saddr $inner ip daddr $CONTAINERS snat to $address
ip saddr $inner masquerade
}
chain forward { type filter hook forward priority -4; oifname \"$interface\" ct state new ct status & dnat == 0 drop; }
}" >"$root/translation.new" && mv "$root/translation.new" "$root/rules/translation" && nft -f "$root/rules/translation"
}

# `ports` has a word for each channel: PROTOCOL:PORTS:LISTENING_PORTS.
open_ports() {
    [ -z "$own_container" ] || return 0
    load_translation "$(for channel in $ports; do
        outer=${channel#*:} listening=${channel##*:}
        case $listening in *-*) to=$inner ;; *) to=$inner:$listening ;; esac
        echo "${channel%%:*} dport ${outer%:*} dnat to $to"
    done)"
}

# From now on the machine refuses new connections, so that none is accepted and then reset when the service stops.
close_ports() {
    [ -z "$own_container" ] && [ -e "$root/rules/translation" ] && choose_address && load_translation '' || return 0
    [ ! -e "$root/was-drained" ] || timeout 2 sh "$root/container" idle
    rm -f "$root/was-drained"
}

remove_network() {
    ip link delete "$interface"
    ip netns delete "$name"
    rm -f "$root/rules/translation"
    nft delete table ip "ancor-$instance.nat"
    ! systemctl --quiet is-active firewalld || firewall-cmd -q --zone trusted --remove-interface "$interface"
} 2>/dev/null

# Makes the names of imported roles lead to their members. The container has the file `hosts` mounted, so the file is
# overwritten in place, and it is never shortened, so that no reader finds it empty.
load_names() {
    [ -n "$own_container" ] || [ -e "$namespace" ] || return 0
    own_address=$address
    [ -n "$own_container" ] || read -r own_address <"$root/address"
    change_network nft -f - <"$root/names.nft" || return
    sed "s/^OWN /$own_address /" "$root/names.hosts" >"$root/hosts.new" && touch "$root/hosts" && chmod 644 "$root/hosts" || return
    shorter_by=$(($(wc -c <"$root/hosts") - $(wc -c <"$root/hosts.new")))
    [ $shorter_by -le 0 ] || yes '' | head -c $shorter_by >>"$root/hosts.new"
    dd "if=$root/hosts.new" "of=$root/hosts" bs=1M conv=notrunc status=none
}

# Prints the port of each socket with that state, except on loopback. A port is in hex.
sockets() {
    in_network cat /proc/net/tcp /proc/net/tcp6 2>/dev/null |
        awk -v state="^0[$1]$" '$4 ~ state && $2 !~ /^(0+FFFF0000)?......7F:|^0+01000000:/ { sub(/.*:/, "", $2); print $2 }'
}

# listens all|any PORT...
listens() {
    mode=$1 open=$(sockets A) missing=
    shift
    for port; do
        if echo "$open" | grep -qx "$(printf %04X "$port")"; then
            [ "$mode" = all ] || return 0
        else
            missing="$missing $port"
        fi
    done
    [ -z "$missing" ] || { echo "nothing in the container listens on port$missing, on an address other than loopback" && return 1; }
}

# Whether no client is connected to an exported port. States 1, 3 and 8 are ESTABLISHED, SYN_RECV and CLOSE_WAIT.
is_idle() {
    for port in $(sockets 138 | grep -xF -e "$(sockets A)" | sort -u); do
        for channel in $ports; do
            range=${channel##*:}
            [ "${channel%%:*}" != tcp ] || [ $((0x$port)) -lt "${range%-*}" ] || [ $((0x$port)) -gt "${range#*-}" ] || return 1
        done
    done
}
