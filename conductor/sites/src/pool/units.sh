# shellcheck shell=sh
# Tracks which systemd units belong to the instance, so that only those are stopped when it is removed. A unit belongs
# to the instance if its state changes while ancor installs packages or runs a hook.
#
#   $BASE/units            "own UNIT" for a unit that was enabled or started, and "stopped UNIT" if a hook stopped it
#   $BASE/units.before     the units that were enabled when the work began. It is a file so that it survives a reboot
#   $BASE/disabled-units   the units that a release has disabled. This file outlives the instance

has_systemd() {
    [ -d /run/systemd/system ]
}

enabled_units() {
    for link in /etc/systemd/system/*.wants/* /etc/systemd/system/*.requires/*; do
        [ ! -L "$link" ] || printf '%s\n' "${link##*/}"
    done
    for link in /etc/rc2.d/S??*; do
        [ ! -L "$link" ] || printf '%s\n' "${link#/etc/rc2.d/S??}.service"
    done
}

active_units() {
    systemctl list-units --plain --no-legend --full --state=active --type=service,socket,timer,path | cut -d' ' -f1
}

# without LINES: prints the input lines that are not in LINES. If LINES is empty, listing failed, so it prints nothing.
without() {
    [ -z "$1" ] || grep -vxF -e "$1" -e '' || true
}

begin_watch() {
    has_systemd || return 0
    [ -e "$BASE/units.before" ] || replace_file "$BASE/units.before" "$(enabled_units)"
}

end_watch() {
    before=$(cat "$BASE/units.before" 2>/dev/null) || return 0
    enabled_units | without "$before" | sed 's/^/own /' >>"$BASE/units"
    rm -f "$BASE/units.before"
}

# A package enables its unit only when first installed, so re-enable a disabled unit when a later instance starts it.
note_started() {
    active_units | without "$1" | while read -r unit; do
        [ "$(systemctl is-enabled -- "$unit")" = disabled ] || continue
        printf 'own %s\n' "$unit" >>"$BASE/units"
        ! grep -qsxF -- "$unit" "$BASE/disabled-units" || systemctl --quiet --no-reload enable -- "$unit"
    done
}

# watch_hook HOOK COMMAND...: runs the command, and exits with its status whatever else fails.
watch_hook() {
    hook=$1
    shift
    has_systemd || exec "$@"
    { begin_watch; active=$(active_units); } </dev/null >/dev/null 2>&1
    "$@"
    status=$?
    {
        end_watch
        note_started "$active"
        case $hook in
        drain | terminate) printf '%s\n' "$active" | without "$(active_units)" | sed 's/^/stopped /' >>"$BASE/units" ;;
        esac
    } </dev/null >/dev/null 2>&1
    exit $status
}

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

# These units keep the host reachable and safe, so they are never stopped, whoever enabled them.
is_vital() {
    case $1 in
    ssh* | systemd-* | dbus* | [Nn]etwork* | nftables.* | ufw.* | firewalld.* | ancor-*) ;;
    *.service | *.socket | *.timer | *.path) return 1 ;;
    esac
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
    [ -e "$BASE/tracked" ] || infer_units | sed 's/^/own /' >>"$BASE/units"
    [ -e "$BASE/units" ] || return 0
    # Stop sockets and timers first, because they would start their services again.
    { grep -v '\.service$' "$BASE/units" || true; grep '\.service$' "$BASE/units"; } | awk '!seen[$0]++' |
        while read -r kind unit; do
            is_vital "$unit" || retire_unit "$kind" "$unit" </dev/null
        done
}
