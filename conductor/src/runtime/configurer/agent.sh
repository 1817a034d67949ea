#!/bin/sh
# Runs one lifecycle operation on an instance. ancor copies it to the instance's root folder.
#
#   agent VERB GENERATION SECONDS [COMMAND]
#
# Operations take the instance's lock and refuse an older generation of its data, because a hook
# can outlive the conductor that started it. The exit status is one of those below.
set -u

FAILED=11 TIMED_OUT=12 NOT_RUNNING=13
MOST_MIB=64

root=${0%/*} verb=$1 generation=$2 seconds=$3 command=${4-}

log() {
    printf '%s [ancor] %s\n' "$(date -u +%Y-%m-%dT%H:%M:%SZ)" "$*" >>"$root/log"
}

# Starting a process is most of an operation's cost, so `rm` runs only if the file exists.
discard() {
    [ ! -e "$1" ] || rm -f "$1"
}

# Hooks can print secrets, so only this user may read what they print.
create_private() {
    (umask 077 && rm -f "$@" && for file; do : >"$file"; done)
}

# A proxy cannot reach the environment's instances, so requests to them must bypass it. They are
# listed singly because not every program understands a range. A variable holds at most 128 KiB.
bypass_proxy() {
    [ -n "${http_proxy-}${HTTP_PROXY-}${https_proxy-}${HTTPS_PROXY-}${all_proxy-}${ALL_PROXY-}" ] || return 0
    [ "$exempt" != '*' ] || return 0
    members=$(sed -n 's/^ *"ip_address": "\([0-9.]*\)",*$/\1/p' "$ANCOR_DATA" 2>/dev/null | head -n 2000 | tr '\n' ,)
    # shellcheck disable=SC2153 # the instance's variables have it
    no_proxy=${exempt:+$exempt,}$members$ANCOR_IP,localhost,127.0.0.1,127.0.0.0/8
    export no_proxy NO_PROXY="$no_proxy"
}

# These hooks are repeated until they pass, so logging them would fill the log.
is_polled() {
    [ "$verb" = ready ] || [ "$verb" = position ]
}

# Sets ANCOR_PID if `run` is alive. The start time rules out a later process with the same pid.
is_running() {
    ANCOR_PID=
    { read -r pid started <"$root/pid" && read -r stat <"/proc/$pid/stat"; } 2>/dev/null || return 1
    # shellcheck disable=SC2086 # split into fields
    set -- ${stat##*) }
    [ "$1" != Z ] && [ "${20}" = "$started" ] && ANCOR_PID=$pid
}

# last_lines BYTES FILE prints the end of a file. It drops a first line that was cut, because the
# redactor would not recognize part of a secret.
last_lines() {
    if [ "$(wc -c <"$2")" -le "$1" ]; then
        cat "$2"
    else
        tail -c "$1" "$2" | sed '1s/.*/(earlier output is left out)/'
    fi
}

require_running() {
    is_running && return
    last_lines 16384 "$root/log" | grep -av '^[^ ]* \[ancor\] '
    exit $NOT_RUNNING
}

is_flooded() {
    [ -s "$root/output" ] && [ "$(wc -c <"$root/output")" -gt $((MOST_MIB << 20)) ]
}

# A hook that prints without end would fill the disk long before its timeout.
end_flood() {
    exec >/dev/null 2>&1 9>&-
    while sleep 0.5 && kill -0 "$hook"; do
        ! is_flooded || kill -s KILL -- "-$hook"
    done
}

# Output goes through a file, and the lock is closed, so that a daemon which the hook starts holds
# neither the conductor's pipe nor the lock.
run_hook() {
    : >"$root/status"
    create_private "$root/output"
    # shellcheck disable=SC2016 # for the inner shell
    timeout "$seconds" sh -c 'sh -c "$1"; echo $? >"$2"' hook "$command" "$root/status" \
        </dev/null >"$root/output" 2>&1 9>&- &
    hook=$!
    end_flood &
    guard=$!
    wait "$hook" 2>/dev/null
    status=$?
    kill "$guard" 2>/dev/null
    if [ -s "$root/output" ]; then
        last_lines 16384 "$root/output"
        is_polled || last_lines 1048576 "$root/output" >>"$root/log"
    fi
    if [ "$status" = 137 ] && is_flooded; then
        rm "$root/output"
        printf '\n%s\n' "(it was ended for printing over $MOST_MIB MiB; send that to a file)"
        exit $FAILED
    fi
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
            find . -type d ! -name . -exec sh -c 'cd "$0" && mkdir -p "$@"' "$root" {} + &&
            find . -type f -exec sh -c 'for f; do mv -f "$f" "$0/$f" || exit; done' "$root" {} +
    ) || exit $FAILED
    rm -rf "$root/incoming"
}

start_service() {
    discard "$root/pid"
    # A systemd scope inherits a hook's environment, and outlasts the login session.
    set --
    if [ -n "${ANCOR_MACHINE-}" ] && [ -d /run/systemd/system ]; then
        systemctl stop "ancor-$ANCOR_INSTANCE.scope" 2>/dev/null
        set -- systemd-run --quiet --scope --collect --unit "ancor-$ANCOR_INSTANCE"
    fi
    # The command goes in a file, because a newer systemd-run expands variables in its arguments.
    printf '%s' "$command" >"$root/run"
    cat >"$root/launch" <<'END'
root=${0%/*}
read -r stat </proc/$$/stat
set -- ${stat##*) }
echo "$$ ${20}" >"$root/pid.new" && mv "$root/pid.new" "$root/pid"
ANCOR_PID=$$ exec sh -c "$(cat "$root/run")"
END
    setsid -f "$@" sh "$root/launch" </dev/null >>"$root/log" 2>&1 9>&- || exit $FAILED
    # shellcheck disable=SC2016 # for the inner shell
    timeout "$seconds" sh -c 'until [ -e "$0" ]; do sleep 0.01; done' "$root/pid" || exit $TIMED_OUT
}

# Succeeds if any process in the group of `run` is alive. Zombies do not count, nor does a later
# group with the same id. On a shared machine, the limit on file locks identifies the instance.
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

{ [ -d "$root/work" ] || mkdir -p "$root/work"; } && cd "$root/work" || exit $FAILED
export ANCOR_PID
is_running
[ -e "$root/log" ] || (umask 077 && : >>"$root/log") 2>/dev/null
exempt=${no_proxy-${NO_PROXY-}}
bypass_proxy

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

is_polled || log "$verb ($ANCOR_REASON, generation $generation)"
# ANCOR_HAS_RUN is for this script only.
has_run=${ANCOR_HAS_RUN-}
unset ANCOR_HAS_RUN
case $verb in
configure)
    take_files
    bypass_proxy
    create_private "$ANCOR_OUTPUTS"
    [ -z "$command" ] || run_hook
    # The hook may have replaced the private file with its own.
    [ ! -s "$ANCOR_OUTPUTS" ] || chmod 600 "$ANCOR_OUTPUTS"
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
