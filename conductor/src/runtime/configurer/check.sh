#!/bin/sh
# Checks an instance once. It takes no lock, so that it neither waits for a hook nor holds one up.
#
#   check READY_SECONDS READY [METRICS_SECONDS METRICS]
#
# The exit status is one of the agent's. With the last two arguments, a check that passes prints a line
# of usage, and then what METRICS has printed.
set -u

root=${ANCOR_DATA%/*} has_run=$ANCOR_HAS_RUN
unset ANCOR_HAS_RUN

if [ -n "$has_run" ] && [ -z "$ANCOR_PID" ]; then
    tail -c 4096 "$root/log" | grep -av '^[^ ]* \[ancor\] '
    exit 13
fi

# The log's writers append, so they continue at the start of the truncated file. A line printed
# between the copy and the truncation is lost. The copy's partial first line is dropped, because the
# redactor would not recognize part of a secret.
is_log_full() {
    [ -n "$(find "$root/log" -size +32768k 2>/dev/null)" ]
}
if is_log_full; then
    (
        flock -n 9 && is_log_full || exit
        umask 077
        tail -c 16777216 "$root/log" | tail -n +2 >"$root/log.old"
        : >"$root/log"
    ) 9>"$root/log.lock"
fi 2>/dev/null

# Output goes to a file, so that no child of a hook holds ancor's pipe open.
output=$(mktemp "$root/check.XXXXXX" 2>/dev/null) && trap 'rm -f "$output"' EXIT || output=/dev/null

timeout -k 1 "$1" sh -c "$2" </dev/null >"$output" 2>&1
case $? in
0) ;;
124 | 137) exit 12 ;;
*)
    # A longer line is dropped, not cut, because the redactor would not recognize part of a secret.
    tail -n 20 "$output" | awk 'length <= 4096'
    exit 11
    ;;
esac
[ $# -gt 2 ] || exit 0

# On a shared machine, an instance's processes are those that have its limit on file locks.
processes=
[ -n "${ANCOR_MACHINE-}" ] || processes=$(grep -lsF "$(grep 'file locks' /proc/self/limits)" /proc/[0-9]*/limits)

# Prints five numbers: the cores used since the last check, the machine's cores, the KiB of memory
# used, the machine's KiB of memory, and 1 if the machine is shared.
echo "$processes" | awk -v last="$root/usage" -v hertz="$(getconf CLK_TCK)" -v page="$(getconf PAGESIZE)" '
    sub(/limits$/, "stat") && (getline line <$0) > 0 {
        close($0); sub(/.*\) /, "", line); split(line, it, " "); is_shared = 1
        ticks += it[12] + it[13] + it[14] + it[15]; used += it[22] * page / 1024
    }
    END {
        while ((getline <"/proc/stat") > 0) {
            if ($1 == "cpu") busy = $2 + $3 + $4 + $7 + $8 + $9
            else if ($1 ~ /^cpu/) cores++
        }
        while ((getline <"/proc/meminfo") > 0) memory[$1] = $2
        if (!is_shared) { ticks = busy; used = memory["MemTotal:"] - memory["MemAvailable:"] }
        getline <"/proc/uptime"; now = $1; load = "-"
        if ((getline <last) > 0 && now > $1) load = ticks > $2 ? sprintf("%.4f", (ticks - $2) / hertz / (now - $1)) : 0
        close(last)
        printf "%s %d %.0f %.0f %d\n", load, cores, used, memory["MemTotal:"], is_shared
        printf "%s %.0f\n", now, ticks >last
    }' 2>/dev/null

if [ -n "$4" ] && timeout -k 1 "$3" sh -c "$4" </dev/null >"$output" 2>/dev/null; then
    head -c 65536 "$output"
fi
exit 0
