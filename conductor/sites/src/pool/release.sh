# shellcheck shell=sh
# Returns a host to the pool. Every step can be repeated, and the firewall is removed only once nothing listens behind
# it.

# Fails if a process still listens. It is not killed, since it may not be the instance's, as with a Docker container.
refuse_if_served() {
    # shellcheck disable=SC2046 # one word for each
    listening_on $(guarded_ports) | while read -r protocol port inode address; do
        case $address in ??????7F | *FFFF0000??????7F | 00000000000000000000000001000000) continue ;; esac
        program=$(cat "$(holders "$inode" | head -n 1)/comm" 2>/dev/null) || program=something
        echo "$program still has $protocol port $port, which anyone could reach without the firewall." \
            "Stop it, and have the role's \`terminate\` hook do so"
        exit 1
    done
}

unmount() {
    while is_in_place "$1" "$2" || is_covered "$2"; do
        umount "$2" || { echo "something still uses $2. Have the role's \`terminate\` hook stop it" && return 1; }
    done
    has_systemd && unit=$(mount_unit "$2") || return 0
    rm -f "/etc/systemd/system/$unit.d/ancor.conf"
    rmdir "/etc/systemd/system/$unit.d" 2>/dev/null || true
}

# remove_lines FILE SED_SCRIPT
remove_lines() {
    [ -e "$1" ] || return 0
    kept=$(LC_ALL=C sed -E "$2" "$1")
    replace_file "$1" "$kept"
}

remove_volumes() {
    each_volume unmount -r
    kept=$(whole_fstab)
    replace_file /etc/fstab "$kept"
    remove_lines /etc/fstab '/,x-ancor 0 0$/d'
    if [ -e /etc/systemd/system/ancor-volumes.service ]; then
        systemctl --quiet --no-reload disable --now ancor-volumes.service
        rm /etc/systemd/system/ancor-volumes.service
    fi
}

# remove_settings INSTANCE: removes ancor's settings from files that the host's own programs read.
remove_settings() {
    remove_lines /etc/hosts '/ # ancor$/d'
    # Version 0.1.0 pointed the host's own agent at the master.
    keys='certname|server|serverport|environment|ssldir|usecacheonfailure'
    for file in /etc/puppet/puppet.conf /etc/puppetlabs/puppet/puppet.conf; do
        remove_lines $file "/^certname = $1\$/,/^usecacheonfailure = false\$/{/^($keys) = /d}"
    done
    for file in /etc/facter/facter.conf /etc/puppetlabs/facter/facter.conf; do
        [ "$(cat $file 2>/dev/null)" != 'facts: { blocklist: [EC2, gce, az_metadata, "cloud.provider"] }' ] || rm $file
    done
    [ ! -L /etc/facter/facts.d/ancor.json ] || rm /etc/facter/facts.d/ancor.json
    ! grep -qs 'while ancor installs' /usr/sbin/policy-rc.d || rm /usr/sbin/policy-rc.d
}

# remove_service INSTANCE: removes the agent's unit, which stops the service with its grace period, and its container.
remove_service() {
    rm -f "$BASE/$1/serving"
    if [ -e "/etc/systemd/system/ancor-$1.service" ]; then
        systemctl --quiet --no-reload disable --now "ancor-$1.service"
        rm "/etc/systemd/system/ancor-$1.service"
    fi
    [ ! -e "$BASE/$1/container" ] || sh "$BASE/$1/container" remove 8>&-
}

release() {
    held=$(claimed)
    remove_service "${held#*/}"
    [ ! -s "$BASE/mark" ] || end_processes "$(cat "$BASE/mark")"
    retire_units
    refuse_if_served
    remove_volumes
    close_other_firewalls
    remove_firewall
    remove_settings "${held#*/}"
    ! has_systemd || systemctl daemon-reload
    rm -rf "${BASE:?}/${held#*/}" "$BASE/mark" "$BASE"/units* "$BASE/cover-volumes"
    rm -f "$BASE/claim" "$BASE/tracked"
    rmdir "$BASE" 2>/dev/null || true
}
