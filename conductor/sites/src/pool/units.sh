# shellcheck shell=sh
# Finds the systemd units that are the instance's, so that they end with it and no other does. They are
# told from the host's own by what changes while ancor installs packages or runs a hook.
#
#   $BASE/units            "own UNIT" for one that was enabled or started then, and "stopped UNIT" for one that a hook stopped
#   $BASE/units.before     those that were enabled when that work began. It outlasts a reboot in the middle
#   $BASE/disabled-units   those that a release has disabled. It outlasts the instance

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

# without LINES: copies the other lines of its input. An empty list is one that could not be made, and gives nothing.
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

# A package enables its unit only when it is first installed. So a later instance gets that back by starting it.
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

# Version 0.1.0 noted no units. It installed packages after it made the claim and before it enabled the
# firewall's unit. Of those that were enabled later, the instance's are the ones that have its ports.
infer_units() {
    links() { find /etc/systemd/system -path '*.wants/*' -type l -newer "$BASE/claim" "$@" -printf '%f\n'; }
    firewall=/etc/systemd/system/multi-user.target.wants/ancor-firewall.service
    [ ! -L $firewall ] || links ! -newer $firewall
    # shellcheck disable=SC2046 # one word for each
    listening_on $(guarded_ports) | while read -r _ _ inode _; do
        holders "$inode" | while read -r process; do sed 's|.*/||' "$process/cgroup"; done
    done | grep -xF -e "$(links)" || true
}

# The host needs these to be reached and to be safe, whoever has enabled them.
is_vital() {
    case $1 in
    ssh* | systemd-* | dbus* | [Nn]etwork* | nftables.* | ufw.* | firewalld.* | ancor-*) ;;
    *.service | *.socket | *.timer | *.path) return 1 ;;
    esac
}

# retire_unit KIND UNIT: one that a hook stopped, and that runs again, is the host's.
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
    # A socket or a timer would start its service again, so those come first.
    { grep -v '\.service$' "$BASE/units" || true; grep '\.service$' "$BASE/units"; } | awk '!seen[$0]++' |
        while read -r kind unit; do
            is_vital "$unit" || retire_unit "$kind" "$unit" </dev/null
        done
}
