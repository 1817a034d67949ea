# shellcheck shell=sh disable=SC2154,SC2034 # the scripts in this folder share their variables
# The agent: the part of ancor that lives on an instance. The conductor joins the scripts in this folder into the file
# `agent` in the instance's root folder, and calls it like this:
#
#   agent VERB GENERATION SECONDS [COMMAND]
#
# Operations take the instance's lock and refuse an older generation of its data, because a hook
# can outlive the conductor that started it. The exit status is 0 or one of those in state.sh.
set -u

root=${0%/*} verb=$1 generation=${2-} seconds=${3-} command=${4-}

require_running() {
    is_running && return
    report_exit
}

report_exit() {
    print_log_end
    read_exits
    [ -z "$reason" ] || [ ! -e "$root/crashed" ] || echo "(it $reason)"
    exit "$NOT_RUNNING"
}

# Replaces the keeper and the log writer with those of this version. COMMAND is `serving` if the model says so.
upgrade() {
    if [ ! -e "$root/agent-version" ]; then
        mark_older_processes
        save_variables
        [ -e "$root/env" ] || : >"$root/env"
        : >"$root/env.started"
        read_exits
        write_exits
        [ "$command" != serving ] || { [ -n "$run" ] && ! is_running; } || keep_running
    fi
    end_group keeper
    end_group logger
    open_log
    install_unit || exit "$FAILED"
    if is_running; then
        start_keeper || exit "$FAILED"
    else
        revive
    fi
    echo "$VERSION" >"$root/agent-version"
}

# The machine calls these verbs, at boot or from the agent's own processes.
case $verb in
keep | launch | revive | halt | halt-if-kept)
    cd "$root" || exit "$FAILED"
    restore_variables
    ;;
esac
case $verb in
launch) launch ;;
keep) keep; exit ;;
write-log) cd "$root" && write_log; exit ;;
rotate-log) rotate_log; exit ;;
halt | halt-if-kept)
    # The machine is shutting down. systemd also calls this when the keeper has ended, and the service must then stay.
    [ "$verb" = halt ] || is_alive keeper || exit 0
    touch "$root/unconfigured"
    stop_service "$grace"
    exit 0
    ;;
revive)
    # COMMAND is `serving` if the model says so and the service has just passed a check. That undoes a drain that was
    # given up. An operation that holds the lock decides for itself what must run.
    set_mark unlimited
    exec 9>"$root/lock"
    flock -n 9 || exit 0
    [ "$command" != serving ] || [ ! -e "$root/drained" ] || keep_running
    revive
    exit
    ;;
esac

{ [ -d "$root/work" ] || mkdir -p "$root/work"; } && cd "$root/work" || exit "$FAILED"
# A hook or a service can itself run ancor, whose processes would otherwise keep that mark.
set_mark unlimited
[ ! -e "$root/kills" ] || touch "$root/visited"
export ANCOR_PID
is_running
exempt=${no_proxy-${NO_PROXY-}}
[ "$verb" = reconfigure ] || bypass_proxy

# A user's own command neither waits for hooks nor holds them up.
if [ "$verb" = exec ]; then
    shift 3
    exec "$@"
fi

# Nor does a job or a backup, which can take hours.
case $verb in
*-job)
    read_service
    unset ANCOR_HAS_RUN
    shift 4
    folder=$root/jobs/$1
    "${verb%-job}_job" "$@"
    exit
    ;;
backup)
    open_log
    log backup
    run_hook
    exit
    ;;
esac

# After a reboot, the keeper may hold the lock for a slow `configure`.
if [ "$verb" = stop ] && [ -e "$root/unconfigured" ]; then
    end_group keeper
fi
exec 9>"$root/lock"
if ! flock -w "$seconds" 9; then
    echo "an earlier hook is still running on the instance"
    exit "$FAILED"
fi
run='' user='' is_confined='' volumes='' grace=0
[ ! -e "$root/service" ] || read_service
# ANCOR_HAS_RUN is for this script only.
has_run=${ANCOR_HAS_RUN-}
unset ANCOR_HAS_RUN
notice_reboot
if [ "$verb" = upgrade ]; then
    # The pipe stays open, so that it keeps its content while the log writer is replaced.
    open_log
    upgrade
    exit
fi

read -r newest 2>/dev/null <"$root/generation" || newest=0
if [ "$generation" -lt "$newest" ]; then
    echo "refusing generation $generation of the data: the instance has $newest"
    exit "$FAILED"
fi
[ "$generation" = "$newest" ] || echo "$generation" >"$root/generation"
open_log
is_running

is_polled || log "$verb ($ANCOR_REASON, generation $generation)"
case $verb in
configure)
    take_files
    bypass_proxy
    save_variables
    discard crashed
    run_configure
    ;;
reconfigure) [ ! -e "$root/serving" ] || run_configure ;;
start) start_service ;;
ready)
    # The keeper restarts a service that exits, but the change that has just configured the service must fail.
    [ -z "$has_run" ] || { [ ! -e "$root/crashed" ] && is_running; } || report_exit
    run_hook
    [ ! -e "$root/outgoing" ] || cmp -s "$root/outgoing" "$root/rules/outgoing" ||
        load_outgoing_rules <"$root/outgoing" || exit "$FAILED"
    keep_running
    [ -z "$has_run" ] || [ ! -e "$root/crashed" ] || report_exit
    ;;
reload)
    [ -z "$has_run" ] || require_running
    run_hook
    ;;
drain)
    [ ! -e "$root/serving" ] || : >"$root/drained"
    stay_down
    [ -z "$has_run" ] || require_running
    run_hook
    ;;
demote)
    : >"$root/demoted"
    stay_down
    run_hook
    ;;
promote)
    # Until the new master is ready, a reboot would configure it as a replica again.
    stay_down
    discard demoted
    run_hook
    ;;
terminate) stay_down; run_hook ;;
stop)
    stay_down
    stop_service "$seconds"
    flush_log
    exit 0
    ;;
*) run_hook ;;
esac
