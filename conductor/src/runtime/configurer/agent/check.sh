# shellcheck shell=sh disable=SC2154 # state.sh comes before this script
# Checks an instance once. It takes no lock, so that it neither waits for a hook nor holds one up. The conductor sends
# this script with each check, so it works with any version of the agent.
#
#   check MODEL READY_SECONDS READY [METRICS_SECONDS METRICS]
#
# MODEL is `serving` if the model has the instance in service. The first line of output has the number of restarts, 1 if
# the service has exited since it was last configured, and why it last exited. With the last two arguments, a check that
# passes then prints a line of usage, and what METRICS has printed.
set -u

root=${ANCOR_DATA%/*} has_run=$ANCOR_HAS_RUN model=$1
unset ANCOR_HAS_RUN
shift

read_exits
[ -e "$root/crashed" ] && has_crashed=1 || has_crashed=0
echo "restarts $restarts $has_crashed $reason"

if [ -e "$root/serving" ]; then
    # With systemd, a keeper that is missing was stopped by an operator.
    if ! has_systemd && ! { is_alive logger && { [ -z "$has_run" ] || is_alive keeper; }; }; then
        sh "$root/agent" revive
    fi
    if [ "$short_runs" -ge "$LOOP_RUNS" ] && [ "$(date +%s)" -lt $((last_start + STABLE_SECONDS)) ]; then
        echo "the service is in a crash loop: it has exited $short_runs times in a row"
        exit "$NOT_RUNNING"
    fi
    if is_alive keeper && ! is_running; then
        [ ! -e "$root/unconfigured" ] || { echo "the service is starting after a reboot" && exit "$STARTING"; }
        [ -z "$has_run" ] || { echo "the service is starting again" && exit "$STARTING"; }
    fi
fi
[ -z "$has_run" ] || is_running || exit "$NOT_RUNNING"

# Output goes to a file, so that no child of a hook holds ancor's pipe open.
output=$(mktemp "$root/check.XXXXXX" 2>/dev/null) && trap 'rm -f "$output"' EXIT || output=/dev/null

timeout -k 1 "$1" sh -c "$WITH_ENV" "$root/env" /bin/sh -c "$2" </dev/null >"$output" 2>&1
case $? in
0) ;;
124 | 137) exit "$TIMED_OUT" ;;
*)
    # A longer line is dropped, not cut, because the redactor would not recognize part of a secret.
    tail -n 20 "$output" | awk 'length <= 4096'
    exit "$FAILED"
    ;;
esac
if [ "$model" = serving ] && [ -e "$root/drained" ]; then
    sh "$root/agent" revive 0 0 serving >/dev/null 2>&1
fi
[ $# -gt 2 ] || exit 0

# On a shared machine, an instance's processes are those that have its limit on file locks.
processes=
[ -n "${ANCOR_MACHINE-}" ] && [ -z "${ANCOR_SHARES_HOST-}" ] || processes=$(grep -lsF "$(grep 'file locks' /proc/self/limits)" /proc/[0-9]*/limits)

# Prints five numbers: the cores used since the last check, the machine's cores, the KiB of memory
# used, the machine's KiB of memory, and 1 if the machine is shared.
if [ -e "$root/container" ]; then
    # Only the engine knows what a container uses.
    usage=$([ -z "${ANCOR_MEASURES-}" ] || timeout 5 sh "$root/container" usage 2>/dev/null)
    : "${usage:=- -}"
    echo "${usage% *} 1 ${usage#* } $(awk '/^MemTotal:/ { print $2 }' /proc/meminfo) 1"
else echo "$processes" | awk -v last="$root/usage" -v hertz="$(getconf CLK_TCK)" -v page="$(getconf PAGESIZE)" '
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
fi

if [ -n "$4" ] && timeout -k 1 "$3" sh -c "$WITH_ENV" "$root/env" /bin/sh -c "$4" </dev/null >"$output" 2>/dev/null; then
    head -c 65536 "$output"
fi
exit 0
