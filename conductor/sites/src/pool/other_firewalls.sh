# shellcheck shell=sh
# Opens the instance's ports in ufw and firewalld, because a packet must pass every table. ancor's own table then limits
# those ports to the importers. Each change is recorded in $BASE/opened before it is made.

UFW_PROFILE=/etc/ufw/applications.d/ancor

# Prints "ufw" or "firewalld" for each that is active and has not yet been opened for the instance's ports.
closed_firewalls() {
    # Skip instances of version 0.1.0, whose operator opened the ports and may have chosen to open fewer.
    [ -e "$BASE/tracked" ] && [ -n "$(guarded_ports)" ] || return 0
    {
        ! { command -v ufw >/dev/null && grep -qs '^ENABLED=yes' /etc/ufw/ufw.conf; } || echo ufw
        ! systemctl --quiet is-active firewalld 2>/dev/null || echo firewalld
    } | while read -r kind; do
        grep -qsxF "done $kind $(guarded_ports | paste -s)" "$BASE/opened" || echo "$kind"
    done
}

# Uses a profile, so that adding or deleting the rule does not affect an operator's rule for the same port.
open_ufw() {
    echo ufw >>"$BASE/opened"
    replace_file $UFW_PROFILE "[ancor]
title=ancor
description=The ports of the instance that ancor runs here
ports=$(guarded_ports | tr - : | paste -sd '|')"
    ufw app update ancor
    ufw allow ancor
}

# Adds single ports. A new service would need a reload, which drops the operator's non-permanent rules.
open_firewalld() {
    zones=$(firewall-cmd --get-default-zone)
    zones="$zones $(firewall-cmd --get-active-zones | awk '/^[^ ]/ && $1 != "block" && $1 != "drop" { print $1 }')"
    for zone in $(echo "$zones" | tr ' ' '\n' | sort -u); do
        for port in $(guarded_ports); do
            for permanent in --permanent ''; do
                ! firewall-cmd -q $permanent --zone "$zone" --query-port "$port" || continue
                echo "firewalld $zone $port $permanent" >>"$BASE/opened"
                firewall-cmd $permanent --zone "$zone" --add-port "$port"
            done
        done
    done
}

open_other_firewalls() {
    for kind in $(closed_firewalls); do
        "open_$kind"
        echo "done $kind $(guarded_ports | paste -s)" >>"$BASE/opened"
    done
}

# The ports of a shared host have changed, so ufw's profile must be written again and firewalld may have too many.
close_unused_ports() {
    guarded=$(guarded_ports)
    sed -i '/^done /d' "$BASE/opened"
    systemctl --quiet is-active firewalld 2>/dev/null || return 0
    grep '^firewalld ' "$BASE/opened" | while read -r _ zone port permanent; do
        echo "$guarded" | grep -qxF "$port" ||
            firewall-cmd -q ${permanent:+"$permanent"} --zone "$zone" --remove-port "$port" </dev/null
    done
}

close_other_firewalls() {
    [ -e "$BASE/opened" ] || return 0
    while read -r kind zone port permanent; do
        if [ "$kind" = ufw ] && [ -e $UFW_PROFILE ]; then
            ! command -v ufw >/dev/null || ufw delete allow ancor
            rm $UFW_PROFILE
        elif [ "$kind" = firewalld ] && systemctl --quiet is-active firewalld; then
            firewall-cmd ${permanent:+"$permanent"} --zone "$zone" --remove-port "$port"
        elif [ "$kind" = firewalld ] && [ -n "$permanent" ] && command -v firewall-offline-cmd >/dev/null; then
            firewall-offline-cmd --zone "$zone" --remove-port "$port"
        fi </dev/null
    done <"$BASE/opened"
    rm "$BASE/opened"
}

# blocking_tables PORT: prints each table that drops by default and has no rule that could admit the port. A rule that
# this function does not understand is assumed to admit the port.
blocking_tables() {
    nft --stateless list ruleset 2>/dev/null | awk -v port="${1%%[-/]*}" -v protocol="${1#*/}" '
        function could_admit(rule,    count, items, ends) {
            if (rule ~ /iif(name)? "lo"|icmp|^[ \t]*ip6 /) return 0
            if (rule ~ /ct state/ && rule !~ /new|!=/) return 0
            if (!match(rule, /(tcp|udp) dport ([0-9-]+|[{][0-9, -]+[}]) /)) return 1
            if (substr(rule, RSTART, 3) != protocol) return 0
            for (count = split(substr(rule, RSTART + 10, RLENGTH - 10), items, /[{}, ]+/); count; count--) {
                if (split(items[count], ends, "-") == 1) ends[2] = ends[1]
                if (items[count] != "" && ends[1] + 0 <= port + 0 && port + 0 <= ends[2] + 0) return 1
            }
            return 0
        }
        { sub(/ comment ".*/, "") }
        $1 == "table" { table = $2 " " $3; drops = 0; admits = $2 !~ /^(ip|inet)$/ || $3 ~ /^(ancor|firewalld)$/; next }
        $1 == "chain" { hook = ""; if ($2 ~ /^ufw-/) admits = 1; next }
        $1 == "type" && $3 == "hook" { hook = $4; if (hook == "input" && /policy drop/) drops = 1; next }
        hook == "input" && /^[ \t]*(counter )?(drop|reject( with .*)?)$/ { drops = 1 }
        (hook == "input" || hook == "") && /accept|vmap|queue/ && could_admit($0) { admits = 1 }
        /^}/ && drops && !admits { print table }'
}

# ancor does not change nftables rules that the operator wrote, so it can only report them.
refuse_if_blocked() {
    for port in $(ports_with accept); do
        table=$(blocking_tables "$port" | head -n 1)
        [ -n "$table" ] || continue
        echo "the host's own nftables table \`$table\` drops what comes to $port, so nothing could reach the instance." \
            "Admit that port there, and ancor's table will narrow it to the importers"
        exit 1
    done
}
