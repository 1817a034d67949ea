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

# Runs beside the service. The file `kills` has the machine's count from a moment ago, for `was_out_of_memory`.
watch_memory() {
    before=$(kills_in_cgroup $$) latest=$(kills_on_machine)
    while echo "$latest" >"$root/kills" && latest=$(kills_on_machine) && sleep 1 && is_alive keeper; do
        is_running || continue
        pids=$(find_processes "$SERVICE_MARK")
        # shellcheck disable=SC2086 # one word for each process
        if [ "$(kills_in_cgroup "$ANCOR_PID")" -gt "$before" ] || uses_too_much $pids; then
            : >"$root/too-large"
            kill -s KILL $pids
            return
        fi
    done
}

# was_out_of_memory STATUS. The cgroup may be gone by now, so this uses the count of the entire machine.
was_out_of_memory() {
    [ -n "$memory" ] || return 1
    [ ! -e "$root/too-large" ] || return 0
    [ "$1" = 137 ] && [ "$(kills_on_machine)" != "$(cat "$root/kills")" ]
}
