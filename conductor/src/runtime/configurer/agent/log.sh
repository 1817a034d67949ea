# shellcheck shell=sh disable=SC2154 # the scripts in this folder share their variables
# Writes the instance's log. Hooks and the service print to a pipe, so that opening /dev/stderr truncates
# nothing. One log writer reads the pipe, puts the time before each line, and rotates the file.

LOG_BYTES=16777216

# ancor's own lines come after a newline, which ends any incomplete line of the service. If there was none, the extra
# empty line is dropped here.
# shellcheck disable=SC2016 # for awk
STAMP_LINES='
    function write(line) {
        line = strftime("%Y-%m-%dT%H:%M:%SZ ", systime(), 1) line
        print line >>"log"
        fflush("log")
        if ((size += length(line) + 1) >= most) { system("sh ./agent rotate-log"); size = 0 }
    }
    $0 == "" { empty++; next }
    /^\[ancor\] / && empty { empty-- }
    { for (; empty; empty--) write("") }
    $0 == "[ancor] flush" { printf "" >"flushed"; close("flushed"); next }
    { write($0) }'

# Replaces this shell with an awk that handles each line at once. mawk needs the option for that, and other versions of
# awk ignore it. The limit makes awk exit on a line that never ends, before the machine runs out of memory.
exec_awk() {
    # shellcheck disable=SC3045 # dash, bash and BusyBox all have it
    ulimit -S -v 262144
    export LC_ALL=C
    exec awk -W interactive "$@"
}

# detach COMMAND...: starts a command in its own session. `timeout` restores the default handling of SIGTTIN and
# SIGTTOU, and `&` is avoided because it makes a command ignore SIGINT and SIGQUIT.
detach() {
    timeout 60 setsid -f "$@" >/dev/null 2>&1 7>&- 9>&-
}

# Opens the pipe as descriptor 7, and starts the log writer if it is not running. Every process opens the pipe for
# reading too, so that a service gets no SIGPIPE while the log writer is replaced.
open_log() {
    is_alive logger || start_log_writer
    ! is_alive logger || exec 7<>"/proc/$pid/fd/0"
}

start_log_writer() {
    find_pipe || create_pipe
    set --
    if has_systemd; then
        # A scope outlasts the login session. With `Before`, a shutdown stops the service first.
        systemctl stop "ancor-$ANCOR_INSTANCE-log.scope" 2>/dev/null
        set -- systemd-run --quiet --scope --collect --unit "ancor-$ANCOR_INSTANCE-log" -p "Before=ancor-$ANCOR_INSTANCE.service"
    fi
    detach "$@" sh "$root/agent" write-log <&7
    await 10 is_alive logger
}

# Opens the pipe of an earlier log writer, if this shell, the keeper or the service still has it.
find_pipe() {
    set -- $$/fd/7
    ! is_alive keeper || set -- "$@" "$pid/fd/7"
    ! is_alive pid || set -- "$@" "$pid/fd/2"
    for path; do
        case $(readlink "/proc/$path") in */log-pipe-*) exec 7<>"/proc/$path" && return ;; esac
    done
    return 1
}

# The pipe's name is removed at once, because a program that reads or copies every file in the folder would hang on it.
create_pipe() {
    if mkfifo -m 600 "$root/log-pipe-$$"; then exec 7<>"$root/log-pipe-$$"; else exec 7<>/dev/null; fi
    rm -f "$root/log-pipe-$$"
}

# await SECONDS COMMAND...: repeats the command until it succeeds, for at least that long.
await() {
    tries=$((${1%.*} * 100 + 100))
    shift
    until "$@"; do
        [ $((tries -= 1)) -gt 0 ] || return 1
        sleep 0.01
    done
}

log() {
    printf '\n[ancor] %s\n' "$*" >&7
}

# Returns when everything that has been printed so far is in the file.
flush_log() {
    discard flushed
    log flush
    await 2 test -e "$root/flushed"
}

write_log() {
    umask 077
    claim logger || return 0
    while [ -e agent ] && [ -p /dev/stdin ]; do
        size=$({ : >>log && wc -c <log; } 2>/dev/null)
        # awk exits if the disk is full. Output is then discarded for a while, so that the service is not blocked.
        (exec_awk -v size="${size:-0}" -v most=$LOG_BYTES "$STAMP_LINES") || timeout 5 cat >/dev/null
    done
}

# The file is copied and truncated, because `tail -f` and a service that agent version 1 started have it open.
rotate_log() {
    (umask 077 && tail -c $((LOG_BYTES + 65536)) "$root/log" | drop_cut_line >"$root/log.old")
    : >"$root/log"
}

# The first line may be incomplete, and the redactor would not recognize part of a secret.
drop_cut_line() {
    sed -E '1{/^[0-9-]{10}T[0-9:]{8}Z /!d}'
}

# Prints the last lines of the service and the hooks, without their times.
print_log_end() {
    flush_log
    if [ "$(wc -c <"$root/log")" -le 16384 ]; then cat "$root/log"; else tail -c 16384 "$root/log" | drop_cut_line; fi |
        sed -E 's/^[0-9-]{10}T[0-9:]{8}Z //; /^\[ancor\] /d'
}
