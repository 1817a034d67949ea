# shellcheck shell=sh disable=SC2154 # the scripts in this folder share their variables
# Ends a service that exceeds its memory limit. Where the site has a cgroup for it, the kernel enforces a limit too, but
# it ends only the largest process.

# sum_kib FILE FIELDS PID...: adds up the fields of a file in /proc.
sum_kib() {
    file=$1 fields=$2
    shift 2
    for each; do echo "/proc/$each/$file"; done | xargs -r grep -hsE "^($fields):" | awk '{ sum += $2 } END { printf "%.0f", sum }'
}

# The first sum is cheap, but counts memory that processes share once for each of them.
uses_too_much() {
    [ "$(sum_kib status 'RssAnon|RssShmem|VmSwap' "$@")" -gt $((memory / 1024)) ] &&
        [ "$(sum_kib smaps_rollup 'Pss_Anon|Pss_Shmem|SwapPss' "$@")" -gt $((memory / 1024)) ]
}

# kills_in_cgroup PID: prints how many processes the kernel has ended for lack of memory in the process's cgroup, if
# that cgroup is the instance's own.
kills_in_cgroup() {
    if [ "$instance_mark" = unlimited ]; then
        printf '%s\n' /sys/fs/cgroup/memory.events /sys/fs/cgroup/memory/memory.oom_control
    elif has_systemd; then
        sed -nE 's|^0::(.*/ancor-.*)|/sys/fs/cgroup\1/memory.events|p
                 s|^[0-9]+:memory:(.*/ancor-.*)|/sys/fs/cgroup/memory\1/memory.oom_control|p' "/proc/$1/cgroup"
    fi | xargs -r grep -hs '^oom_kill ' | awk '{ sum += $2 } END { print sum + 0 }'
}

kills_on_machine() {
    sed -n 's/^oom_kill //p' /proc/vmstat
}

# Whether a hook or a user's command may have run in the container since the last call. The engine starts each of them
# without a parent. The agent creates the file `visited`, for those that have already ended.
has_visitor() {
    [ "$instance_mark" = unlimited ] || return 1
    rm "$root/visited" 2>/dev/null || [ "$(grep -lsE '\) . 0 ' /proc/[0-9]*/stat | wc -l)" -gt 1 ]
}

# Runs beside the service. The file `kills` has the machine's count from a moment ago, for `was_out_of_memory`.
# shellcheck disable=SC2086 # one word for each process
watch_memory() {
    kills=$(kills_in_cgroup $$) on_machine=$(kills_on_machine) pids='' earlier_pids='' quiet_polls=0
    while put kills "$on_machine"; on_machine=$(kills_on_machine) && sleep 1 && is_alive keeper; do
        is_running || continue
        has_visitor && quiet_polls=0 || quiet_polls=$((quiet_polls + 1))
        earlier_kills=$kills older_pids=$earlier_pids earlier_pids=$pids
        kills=$(kills_in_cgroup "$ANCOR_PID") pids=$(find_processes "$SERVICE_MARK")
        # The service shares a container's cgroup with hooks and users' commands, and the kernel may have ended one of those.
        if { [ "$kills" -gt "$earlier_kills" ] && is_service_to_blame; } || uses_too_much $pids; then
            touch "$root/too-large"
            kill -s KILL $pids
            return
        fi
    done
}

# With a visitor in the container, the service is blamed only if it has lost a process that two polls had found.
is_service_to_blame() {
    [ "$instance_mark" = unlimited ] && [ "$quiet_polls" -le 1 ] || return 0
    for one in $(printf '%s\n' "$older_pids" "$earlier_pids" | sort | uniq -d); do
        is_any_alive "$one" || return 0
    done
    return 1
}

# was_out_of_memory STATUS. The cgroup may be gone by now, so this uses the count of the entire machine.
was_out_of_memory() {
    [ -n "$memory_text" ] || return 1
    [ ! -e "$root/too-large" ] || return 0
    [ -n "$memory" ] || return 1
    [ "$1" = 137 ] && read -r kills <"$root/kills" && [ "$(kills_on_machine)" != "$kills" ]
}
