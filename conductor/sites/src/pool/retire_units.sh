# shellcheck shell=sh
# Stops and disables the systemd units of an instance that is removed. units.sh has recorded them.

# Version 0.1.0 recorded no units. It installed packages after claiming the host and before enabling the firewall's
# unit. A unit that was enabled later belongs to the instance only if it listens on the instance's ports.
infer_units() {
    links() { find /etc/systemd/system -path '*.wants/*' -type l -newer "$BASE/claim" "$@" -printf '%f\n'; }
    firewall=/etc/systemd/system/multi-user.target.wants/ancor-firewall.service
    [ ! -L $firewall ] || links ! -newer $firewall
    # shellcheck disable=SC2046 # one word for each
    listening_on $(guarded_ports) | while read -r _ _ inode _; do
        holders "$inode" | while read -r process; do sed 's|.*/||' "$process/cgroup"; done
    done | grep -xF -e "$(links)" || true
}

# retire_unit KIND UNIT: stops and disables a unit. If a hook stopped the unit and it runs again, it is the host's.
retire_unit() {
    case $1:$(systemctl is-active -- "$2" 2>/dev/null) in
    *:inactive | *:failed | *:unknown | *:) ;;
    own:*) systemctl --quiet stop -- "$2" ;;
    *) return 0 ;;
    esac
    # An init script with no unit of its own is `generated`.
    case $(systemctl is-enabled -- "$2" 2>/dev/null) in enabled | generated) ;; *) return 0 ;; esac
    grep -qsxF -- "$2" "$BASE/disabled-units" || printf '%s\n' "$2" >>"$BASE/disabled-units"
    systemctl --quiet --no-reload disable -- "$2"
}

# Stops and disables the instance's units, which would otherwise serve again after a reboot, with no firewall.
retire_units() {
    has_systemd || return 0
    end_watch
    for file in /etc/systemd/system/*.d/ancor-serving.conf; do
        [ ! -e "$file" ] || { rm "$file" && rmdir --ignore-fail-on-non-empty "${file%/*}"; }
    done
    [ -e "$BASE/tracked" ] || infer_units | sed 's/^/own /' >>"$BASE/units"
    [ -e "$BASE/units" ] || return 0
    # Stop sockets and timers first, because they would start their services again.
    { grep -v '\.service$' "$BASE/units" || true; grep '\.service$' "$BASE/units"; } | awk '!seen[$0]++' |
        while read -r kind unit; do
            is_vital "$unit" || retire_unit "$kind" "$unit" </dev/null
        done
}
