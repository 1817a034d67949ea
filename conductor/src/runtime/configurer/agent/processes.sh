# shellcheck shell=sh disable=SC2034,SC2154 # the scripts in this folder share their variables
# Finds and ends an instance's processes.
#
# A daemon can leave its parent and its session, but it keeps its resource limits. Linux enforces neither the limit on
# file locks nor the limit on the resident set, so both can mark processes. The first identifies the instance on a shared
# machine. The second, in KiB here, tells the processes of `run` from those that hooks have started.
SERVICE_MARK=1125899906842625 HOOK_MARK=1125899906842626

set_mark() {
    # shellcheck disable=SC3045 # dash, bash and BusyBox all have it
    ulimit -S -m "$1" 2>/dev/null
}

# Sets `instance_mark`. It is `unlimited` in a container, where every process is the instance's.
read_instance_mark() {
    while read -r _ first second value _; do
        [ "$first $second" != "file locks" ] || instance_mark=$value
    done </proc/$$/limits
}

# find_processes MARKS [PID...]: prints the processes that have one of the marks or are in the service's session, those
# of the given ones that still run, and the descendants of all these. `su` resets the limits, and so removes a mark.
find_processes() {
    read_instance_mark
    read -r session _ boot 2>/dev/null <"$root/pid" && [ "${boot:-$this_boot}" = "$this_boot" ] || session=
    marks=
    for mark in $1; do marks="$marks $((mark * 1024)) "; done
    shift
    LC_ALL=C grep -asHE '^(Max (file locks|resident set)|[0-9]+ \()' /proc/[0-9]*/limits /proc/[0-9]*/stat |
        awk -v instance="$instance_mark" -v marks="$marks" -v session="$session" -v given=" $* " '
            function add(pid,    count, each) {
                if (pid in found || !(pid in alive)) return
                found[pid]
                print pid
                for (count = split(children[pid], each, " "); count; count--) add(each[count])
            }
            { split($1, path, "/"); pid = path[3] }
            /limits:Max file locks/ { is_own[pid] = $4 "" == instance ""; next }
            /limits:Max resident set/ { is_marked[pid] = index(marks, " " $4 " "); next }
            # Ending an sshd that a hook has restarted would lock everyone out.
            $2 !~ /^\(sshd/ && sub(/.*\) /, "") && $1 != "Z" && pid != 1 { alive[pid] = $4; children[$2] = children[$2] " " pid }
            END {
                for (pid in alive)
                    if (index(given, " " pid " ") || is_own[pid] && (is_marked[pid] || alive[pid] == session)) add(pid)
            }'
}

is_any_alive() {
    for each; do
        read -r stat 2>/dev/null <"/proc/$each/stat" && case ${stat##*) } in Z*) ;; *) return 0 ;; esac
    done
    return 1
}

# end_processes MARKS SECONDS: sends SIGTERM, and after that time SIGKILL. A process that starts meanwhile may be part of
# a clean shutdown, so it gets only the SIGKILL.
# shellcheck disable=SC2086 # one word for each process
end_processes() {
    pids=$(find_processes "$1")
    if [ -n "$pids" ]; then
        kill -s TERM $pids
        kill -s CONT $pids
        sleep "$2" >/dev/null 7>&- 9>&- &
        patience=$!
        while [ -n "$pids" ]; do
            while is_any_alive $pids && kill -0 $patience; do sleep 0.02; done
            pids=$(find_processes "$1" $pids)
            kill -0 $patience || kill -s KILL $pids
        done
        kill $patience
    fi 2>/dev/null
    ! has_systemd || systemctl stop "ancor-$ANCOR_INSTANCE.scope" 2>/dev/null
    put pid ''
}

# claim FILE: records this shell in the file, unless another process that is recorded there still runs.
claim() {
    { flock 8 && ! is_alive "$1" && record_process "$1"; } 8>"$root/$1.lock"
}

# end_group FILE: ends the keeper or the log writer, with the commands that it is running.
end_group() {
    is_alive "$1" || return 0
    kill -s TERM -- "-$pid" 2>/dev/null
    while is_alive "$1"; do sleep 0.01; done
}

# Agent version 1 marked only the instance, so all its processes get the mark of hooks, except a container's init.
mark_older_processes() {
    read_instance_mark
    grep -lsE "^Max file locks +$instance_mark " /proc/[0-9]*/limits | while IFS=/ read -r _ _ each _; do
        [ "$each" = $$ ] || [ "$each" = 1 ] || prlimit --pid "$each" --rss=$((HOOK_MARK * 1024)): 2>/dev/null
    done
}
