# shellcheck shell=sh disable=SC2154 # the scripts in this folder share their variables
# The keeper: a process that starts the service, and starts it again when it exits or the machine has rebooted.
#
# The keeper has no state of its own. It can be ended at any time, and the next keeper follows the running service. With
# systemd the keeper is a unit, and the service is a separate scope.

start_keeper() {
    if has_systemd; then
        systemctl start "ancor-$ANCOR_INSTANCE.service"
    else
        detach sh "$root/agent" keep </dev/null
    fi
}

install_unit() {
    has_systemd || return 0
    name=ancor-$ANCOR_INSTANCE
    unit="[Unit]
Description=The service of the instance $ANCOR_INSTANCE
Wants=network-online.target
After=network-online.target remote-fs.target ancor-volumes.service ancor-firewall.service docker.service
StartLimitIntervalSec=0
[Service]
ExecStart=/bin/sh $root/agent keep
ExecStop=/bin/sh $root/agent halt-if-kept
Restart=on-failure
KillMode=process
IgnoreSIGPIPE=no
TasksMax=infinity
TimeoutStopSec=$((grace + 30))
[Install]
WantedBy=multi-user.target"
    file=/etc/systemd/system/$name.service
    if [ "$(cat "$file" 2>/dev/null)" != "$unit" ]; then
        (umask 022 && echo "$unit" >"$file") && sync "$file" && systemctl daemon-reload || return
    fi
    [ -L "/etc/systemd/system/multi-user.target.wants/$name.service" ] || systemctl --quiet --no-reload enable "$name.service"
}

# The files are synced, so that a loss of power just afterwards does not undo either change.
keep_running() {
    [ ! -e "$root/serving" ] && [ ! -e "$root/demoted" ] || return 0
    : >"$root/serving"
    discard drained
    sync "$root/service" "$root/variables" "$root/env" "$ANCOR_DATA" "$root" 2>/dev/null
    return 0
}

stay_down() {
    [ "$verb" = drain ] || discard drained
    [ -e "$root/serving" ] || return 0
    rm "$root/serving" && sync "$root" || exit "$FAILED"
}

# If both the log writer and the service are gone, so is whatever `configure` started or wrote to /run.
notice_reboot() {
    ! is_alive logger && ! is_running && [ -e "$root/logger" ] || return 0
    touch "$root/unconfigured"
    discard launch
    put pid ''
}

# cover.sh mounts a placeholder named `ancor-no-volume` at the path of a missing volume.
# A volume that is used where its host stores it has no mount.
is_mounted() {
    if [ -n "${ANCOR_MACHINE-}" ] && [ "$1" = "${1#"${root%/*}"/volumes/}" ]; then
        case $(findmnt -no SOURCE "$1" | tail -n 1) in '' | ancor-no-volume) ;; *) return 0 ;; esac
    elif [ -d "$1" ]; then
        return 0
    fi
    obstacle="no volume is mounted at $1"
    return 1
}

# Sets `obstacle` if the service must not start. A `static` host keeps its rules next to the instance's folder.
may_start() {
    each_volume is_mounted || return
    obstacle="the firewall is not loaded"
    [ -z "${ANCOR_MACHINE-}" ] || [ ! -e "${root%/*}/firewall" ] || nft list table inet ancor >/dev/null 2>&1
}

# A service that is not in service yet is started once, so that its change fails at once if it exits.
is_wanted() {
    [ -e "$root/serving" ] || [ -e "$root/launch" ]
}

keep() {
    claim keeper || return 0
    notice_reboot
    open_log
    if is_running; then
        supervise follow_service
    fi
    logged='' pause=1
    while is_wanted && restore_variables; do
        if ! may_start; then
            [ "$logged" = "$obstacle" ] || log "the service cannot start, because $obstacle"
            logged=$obstacle
            sleep 1
        elif [ -e "$root/unconfigured" ] && ! configure_again && [ -z "$run" ]; then
            # The hook may need an import that is still starting.
            sleep $pause
            pause=$((pause < 30 ? pause * 2 : 60))
        elif [ -z "$run" ]; then
            break
        elif is_wanted; then
            # The files of the last `configure` are still there, so the service starts even if the hook has just failed.
            discard unconfigured
            supervise launch_service
        fi
    done
    put keeper ''
}

configure_again() {
    log "the machine has started again, so \`configure\` runs before the service"
    read -r generation <"$root/generation"
    ANCOR_REASON=change sh "$root/agent" reconfigure "$generation" "$configure_seconds" "$configure" && return
    log "\`configure\` has failed"
    return 1
}

# supervise FUNCTION: calls a function that returns when the service has exited. It then records why, ends the rest of
# the service's processes, and waits before the next start.
supervise() {
    discard too-large
    [ -z "$memory" ] || { watch_memory & }
    began=$(date +%s)
    "$1"
    status=$?
    [ -z "$memory" ] || kill $!
    # The folder of a `local` instance moves with ANCOR_HOME.
    root=$(pwd -P)
    touch "$root/crashed"
    read_exits
    reason=$(describe_exit "$1" "$status") last_start=$(date +%s)
    short_runs=$((last_start - began < STABLE_SECONDS ? short_runs + 1 : 1))
    tenths=$((short_runs > 9 ? 300 : 1 << (short_runs - 1)))
    [ ! -e "$root/serving" ] || restarts=$((restarts + 1)) last_start=$((last_start + tenths / 10))
    write_exits
    log "the service $reason"
    discard launch
    # Whatever took the service out of service also ends its other processes, with the full grace period.
    [ -e "$root/serving" ] || return 0
    end_processes "$SERVICE_MARK" 1
    sleep "$((tenths / 10)).$((tenths % 10))"
    [ ! -e "$root/serving" ] || log "restart $restarts"
}

describe_exit() {
    if was_out_of_memory "$2"; then
        echo "exceeded its memory limit of $memory_text"
    elif [ "$1" = follow_service ]; then
        echo exited
    elif [ "$2" -gt 128 ] && [ "$2" -lt 160 ]; then
        echo "was ended by SIG$(kill -l "$2")"
    else
        echo "exited with status $2"
    fi
}

# Waits for a service that is not this process's child. If agent version 1 started it, it writes to the log file itself.
follow_service() {
    polls=0
    while is_running; do
        sleep 0.5
        [ $((polls += 1)) -lt 10 ] && continue
        polls=0
        [ "$(wc -c <"$root/log")" -le $((LOG_BYTES + 65536)) ] || rotate_log
    done
}

launch_service() {
    set --
    if has_systemd; then
        systemctl stop "ancor-$ANCOR_INSTANCE.scope"
        systemctl reset-failed "ancor-$ANCOR_INSTANCE.scope"
        # With `Before`, a shutdown stops the keeper first, so that the keeper does not restart the service.
        set -- systemd-run --quiet --scope --collect --unit "ancor-$ANCOR_INSTANCE" \
            -p "Before=ancor-$ANCOR_INSTANCE.service" -p "TimeoutStopSec=$grace"
        [ -z "$memory" ] || set -- "$@" -p "MemoryMax=$memory" -p MemorySwapMax=0
        [ -z "$cpu_percent" ] || set -- "$@" -p "CPUQuota=$cpu_percent%"
    fi
    (set_mark "$SERVICE_MARK"; exec setsid "$@" sh "$root/agent" launch </dev/null >&7 2>&7 7>&-)
}

# Replaces this shell with the service.
# shellcheck disable=SC3045 # dash, bash and BusyBox all have these options of `ulimit`
launch() {
    if [ -e "$root/launch" ]; then cp -p "$root/env" "$root/env.started"; else export ANCOR_REASON=change; fi
    export ANCOR_PID=$$
    cd "$root/work" || exit
    if [ -n "$files" ]; then
        ulimit -n "$files" 2>/dev/null || { ulimit -n "$(ulimit -H -n)" && echo "[ancor] at most $(ulimit -n) files can be open here"; }
    elif [ -n "${ANCOR_MACHINE-}" ]; then
        ulimit -S -n "$hook_files" 2>/dev/null
    fi
    set -- /bin/sh -c "$run"
    if [ -n "$user" ]; then
        # The service may open /dev/stderr.
        [ ! -p /dev/stderr ] || chown "$user" /dev/stderr
        set_user_variables
        # The file `env` of a confined instance changes the user itself.
        [ -n "$is_confined" ] || set -- "$(command -v setpriv)" --reuid "$user" --regid "$(id -g "$user")" --init-groups "$@"
    fi
    record_process pid
    discard launch
    exec sh -c "$WITH_ENV" "$root/env" "$@"
}

set_user_variables() {
    HOME=$(getent passwd "$user" | cut -d: -f6)
    export HOME USER="$user" LOGNAME="$user"
}

# Starts the service, unless it already runs with the current variables.
start_service() {
    read_exits
    short_runs=0 reason=''
    write_exits
    install_unit && give_files_to_user || exit "$FAILED"
    [ -n "$run" ] || return 0
    if is_running && cmp -s "$root/env" "$root/env.started"; then
        is_alive keeper || start_keeper
        return
    fi
    may_start || { echo "$obstacle" && exit "$FAILED"; }
    stay_down
    end_group keeper
    [ ! -e "$root/env.started" ] || stop_container "$grace"
    [ ! -e "$root/env.started" ] || end_processes "$SERVICE_MARK" "$grace"
    discard crashed
    : >"$root/launch"
    start_keeper || exit "$FAILED"
    await "$seconds" test ! -e "$root/launch" || exit "$TIMED_OUT"
}

# stop_service SECONDS
stop_service() {
    discard launch
    end_group keeper
    interrupt_jobs
    stop_container "$1"
    [ ! -e "$root/container" ] || [ ! -d "$root/jobs" ] || sh "$root/container" end-jobs 9>&-
    end_processes "$SERVICE_MARK $HOOK_MARK" "$1"
}

# stop_container SECONDS. Only the engine knows which signal the image expects.
stop_container() {
    [ ! -e "$root/container" ] || sh "$root/container" stop "$1" 9>&-
}

# Starts whatever is missing of a service that must be running.
revive() {
    [ -e "$root/serving" ] || return 0
    notice_reboot
    open_log
    is_alive keeper && return
    [ -n "$run" ] || [ -e "$root/unconfigured" ] || { put keeper '' && return; }
    start_keeper && await 10 is_kept
}

is_kept() {
    is_alive keeper || { [ -z "$run" ] && [ ! -e "$root/unconfigured" ]; }
}
