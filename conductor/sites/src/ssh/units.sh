# shellcheck shell=sh
# Tracks which systemd units belong to the instance, so that only those are stopped when it is removed, or
# kept from starting at boot while it is out of service. A unit belongs
# to the instance if its state changes while ancor installs packages or runs a hook.
#
#   $BASE/units            "own UNIT" for a unit that was enabled or started, and "stopped UNIT" if a hook stopped it
#   $BASE/units.before     the units that were enabled when the work began. It is a file so that it survives a reboot
#   $BASE/disabled-units   the units that a release has disabled. This file outlives the instance

HOOK_HAS_RUN=/run/ancor-hook-has-run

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

# These units keep the host reachable and safe, so they are never stopped, whoever enabled them.
is_vital() {
    case $1 in
    ssh* | systemd-* | dbus* | [Nn]etwork* | nftables.* | ufw.* | firewalld.* | ancor-*) ;;
    *.service | *.socket | *.timer | *.path) return 1 ;;
    esac
}

# Keeps the instance's units from starting at boot unless the agent's file `serving` exists. Once a hook has run since
# the boot, they can start again, because `configure` may need that. Hooks run in the instance's root folder.
hold_units() {
    sed -n 's/^own //p' "$BASE/units" | while read -r unit; do
        is_vital "$unit" && continue
        mkdir -p "/etc/systemd/system/$unit.d" && replace_file "/etc/systemd/system/$unit.d/ancor-serving.conf" "[Unit]
ConditionPathExists=|$PWD/serving
ConditionPathExists=|$HOOK_HAS_RUN"
    done
}

# watch_hook HOOK COMMAND...: runs the command, and exits with its status whatever else fails.
watch_hook() {
    hook=$1
    shift
    has_systemd || exec "$@"
    {
        touch $HOOK_HAS_RUN
        case $hook in drain | terminate | stop | demote) hold_units ;; esac
        begin_watch
        active=$(active_units)
    } </dev/null >/dev/null 2>&1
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
