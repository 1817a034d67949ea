# shellcheck shell=sh
# Keeps the instance's nftables table loaded. Its rules are in $BASE/firewall.

FIREWALL_UNIT=/etc/systemd/system/ancor-firewall.service
FIREWALL_DROP_IN=/etc/systemd/system/nftables.service.d/ancor.conf

# ports_with VERDICT: prints each port that has a rule with that verdict, like 80/tcp or 5000-5009/udp.
ports_with() {
    [ -e "$BASE/firewall" ] || return 0
    sed -nE "s/.*(tcp|udp) dport ([0-9-]+) $1.*/\2\/\1/p" "$BASE/firewall" | sort -u
}

guarded_ports() {
    ports_with reject
}

# The first unit loads the rules at boot, before any service starts. nftables.service flushes every table when it
# starts, reloads or stops, so the drop-in loads ancor's table again after each of those.
install_firewall_units() {
    has_systemd || return 0
    load="$(command -v nft) -f $BASE/firewall"
    replace_file $FIREWALL_UNIT "[Unit]
Description=The firewall of the instance that ancor runs here
DefaultDependencies=no
After=local-fs.target
Before=sysinit.target network.target
[Service]
Type=oneshot
ExecStart=$load
[Install]
WantedBy=multi-user.target"
    mkdir -p "${FIREWALL_DROP_IN%/*}"
    replace_file $FIREWALL_DROP_IN "[Service]
ExecStartPost=-$load
ExecReload=-$load
ExecStopPost=-$load"
    [ -L "/etc/systemd/system/multi-user.target.wants/${FIREWALL_UNIT##*/}" ] ||
        systemctl --quiet --no-reload enable "${FIREWALL_UNIT##*/}"
    systemctl cat nftables.service >/dev/null 2>&1 || return 0
    systemctl show -p ExecStopPost nftables.service | grep -qF "$BASE/firewall" || systemctl daemon-reload
}

# Reads the rules from its input.
load_firewall() {
    cat >"$BASE/firewall.new"
    install_firewall_units
    if ! nft -f "$BASE/firewall.new" 2>/dev/null; then
        # Older kernels cannot reject a packet before routing it, so drop it instead.
        sed -i '/hook prerouting/,/^ *}$/s/ reject.*/ drop/' "$BASE/firewall.new"
        nft -f "$BASE/firewall.new"
    fi
    sync "$BASE/firewall.new"
    mv "$BASE/firewall.new" "$BASE/firewall"
    nft list table inet ancor >"$BASE/firewall.listed"
}

remove_firewall() {
    if [ -e $FIREWALL_UNIT ]; then
        systemctl --quiet --no-reload disable "${FIREWALL_UNIT##*/}"
        rm -f $FIREWALL_DROP_IN $FIREWALL_UNIT
        rmdir "${FIREWALL_DROP_IN%/*}" 2>/dev/null || true
    fi
    rm -f "$BASE"/firewall*
    ! nft list table inet ancor >/dev/null 2>&1 || nft delete table inet ancor
}
