#!/bin/sh
# Runs one lifecycle operation on an instance. ancor copies it to the instance's root folder.
#
#   agent VERB GENERATION SECONDS [COMMAND]
#
# Operations take the instance's lock and refuse an older generation of its data, because a hook
# can outlive the conductor that started it. The exit status is one of those below.
set -u

FAILED=11 TIMED_OUT=12 NOT_RUNNING=13

root=${0%/*} verb=$1 generation=$2 seconds=$3 command=${4-}

log() {
    printf '%s [ancor] %s\n' "$(date -u +%Y-%m-%dT%H:%M:%SZ)" "$*" >>"$root/log"
}

# Sets ANCOR_PID if `run` is alive. The start time tells it from a later process with its number.
is_running() {
    ANCOR_PID=
    { read -r pid started <"$root/pid" && read -r stat <"/proc/$pid/stat"; } 2>/dev/null || return 1
    # shellcheck disable=SC2086 # split into fields
    set -- ${stat##*) }
    [ "$1" != Z ] && [ "${20}" = "$started" ] && ANCOR_PID=$pid
}

require_running() {
    is_running && return
    tail -c 16384 "$root/log" | grep -av '^[^ ]* \[ancor\] '
    exit $NOT_RUNNING
}

# Output goes through a file, and the lock is closed, so that a daemon which the hook starts holds
# neither the conductor's pipe nor the lock.
run_hook() {
    rm -f "$root/status" "$root/output"
    # shellcheck disable=SC2016 # for the inner shell
    timeout "$seconds" sh -c 'sh -c "$1"; echo $? >"$2"' hook "$command" "$root/status" \
        </dev/null >"$root/output" 2>&1 9>&- &
    hook=$!
    wait "$hook"
    status=$?
    tail -c 16384 "$root/output"
    [ "$verb" = ready ] || cat "$root/output" >>"$root/log"
    if [ "$status" = 124 ]; then
        kill -s KILL -- "-$hook" 2>/dev/null
        exit $TIMED_OUT
    fi
    # The hook's own status comes through a file, since it may be 124 too.
    [ "$status" != 0 ] || read -r status <"$root/status" || status=unknown
    if [ "$status" != 0 ]; then
        echo "(exit status $status)"
        exit $FAILED
    fi
}

# Moves this generation's uploaded files into place, each atomically.
take_files() {
    (
        cd "$root/incoming/$generation" &&
            find . -type d -exec sh -c 'cd "$0" && mkdir -p "$@"' "$root" {} + &&
            find . -type f -exec sh -c 'for f; do mv -f "$f" "$0/$f" || exit; done' "$root" {} +
    ) || exit $FAILED
    rm -rf "$root/incoming"
}

start_service() {
    rm -f "$root/pid"
    # shellcheck disable=SC2016 # for the inner shell
    setsid -f sh -c '
        read -r stat </proc/$$/stat
        file=$1 command=$2
        set -- ${stat##*) }
        echo "$$ ${20}" >"$file.new" && mv "$file.new" "$file"
        ANCOR_PID=$$ exec sh -c "$command"' run "$root/pid" "$command" \
        </dev/null >>"$root/log" 2>&1 9>&- || exit $FAILED
    # shellcheck disable=SC2016 # for the inner shell
    timeout "$seconds" sh -c 'until [ -e "$0" ]; do sleep 0.01; done' "$root/pid" || exit $TIMED_OUT
}

# Whether any process of the group that `run` led is alive. Zombies do not count. Nor does a later
# group with its number: on a shared machine, each instance has its own limit on file locks.
group_lives() {
    mark=$(grep 'file locks' /proc/self/limits)
    # shellcheck disable=SC2013 # one number to a line
    for member in $(cat /proc/[0-9]*/stat 2>/dev/null | grep -aE "\) [^Z] [0-9]+ $1 $1 " | cut -d' ' -f1); do
        grep -qsF "$mark" "/proc/$member/limits" && return
    done
    return 1
}

# The group can outlive the process that led it.
stop_service() {
    read -r group _ 2>/dev/null <"$root/pid" && group_lives "$group" || return 0
    kill -s TERM -- "-$group"
    sleep "$seconds" >/dev/null 2>&1 9>&- &
    patience=$!
    while group_lives "$group"; do
        kill -0 "$patience" 2>/dev/null || kill -s KILL -- "-$group"
        sleep 0.02
    done
    kill "$patience" 2>/dev/null
    rm -f "$root/pid"
}

mkdir -p "$root/work" && cd "$root/work" || exit $FAILED
export ANCOR_PID
is_running

# A user's own command neither waits for hooks nor holds them up.
if [ "$verb" = exec ]; then
    shift 3
    exec "$@"
fi

exec 9>"$root/lock"
if ! flock -w "$seconds" 9; then
    echo "an earlier hook is still running on the instance"
    exit $FAILED
fi
read -r newest 2>/dev/null <"$root/generation" || newest=0
if [ "$generation" -lt "$newest" ]; then
    echo "refusing generation $generation of the data: the instance has $newest"
    exit $FAILED
fi
[ "$generation" = "$newest" ] || echo "$generation" >"$root/generation"
is_running

[ "$verb" = ready ] || log "$verb ($ANCOR_REASON, generation $generation)"
# ANCOR_HAS_RUN is for this script only.
has_run=${ANCOR_HAS_RUN-}
unset ANCOR_HAS_RUN
case $verb in
configure)
    take_files
    [ -z "$command" ] || run_hook
    ;;
start)
    is_running && exit
    stop_service
    start_service
    ;;
stop) stop_service ;;
ready | reload | drain)
    [ -z "$has_run" ] || require_running
    run_hook
    ;;
*) run_hook ;;
esac
