# shellcheck shell=sh disable=SC2034,SC2154 # the scripts in this folder share their variables
# Reads and writes the state of an instance's service. The state is a set of files in the folder $root:
#
#   service        settings from the spec, as shell assignments: run, configure, user, the limits and the timeouts
#   env            the spec's variables, as shell commands
#   variables      the other variables that the last `configure` had, for work that the conductor does not start
#   container      exists if the service is an image. It is the script that runs the image
#   outgoing       on a shared host, the nftables rules that let the instance reach only what its latest data names
#   rules          the instance's nftables files that the host has loaded, and loads at boot
#   serving        exists while the service must be kept running, also after a reboot
#   drained        exists if a drain has removed `serving`, and nothing has been stopped since
#   demoted        exists once a master has been demoted. `serving` is then never created again
#   launch         asks the keeper to start the service once
#   unconfigured   exists from a reboot until `configure` has run again
#   crashed        exists if the service has exited since the conductor last configured or started it
#   exits          the number of restarts, the number of short runs in a row, the time of the last start, and why the
#                  service last exited
#   jobs           the latest run of each job; see job.sh
#   pid, keeper, logger   identify the processes of the service, the keeper and the log writer, or are blank

FAILED=11 TIMED_OUT=12 NOT_RUNNING=13 STARTING=15
# A run that ends within STABLE_SECONDS is short. LOOP_RUNS short runs in a row are a crash loop.
STABLE_SECONDS=30 LOOP_RUNS=5

read -r this_boot </proc/sys/kernel/random/boot_id

has_systemd() {
    [ -n "${ANCOR_MACHINE-}" ] && [ -d /run/systemd/system ]
}

# A `local` site runs everything as the user who runs ancor.
read_service() {
    is_confined=
    # shellcheck disable=SC1091 # the conductor writes it
    . "${1:-$root}/service" || exit "$FAILED"
    [ -z "${ANCOR_LOCAL-}" ] || user=
}

# Starting a process is most of an operation's cost, so `rm` runs only if the file exists.
discard() {
    [ ! -e "$root/$1" ] || rm -f "$root/$1"
}

# put FILE TEXT: overwrites the file in place with a line of a fixed length, which works even when the disk is full.
put() {
    printf '%-127s\n' "$2" 1<>"$root/$1"
}

# record_process FILE: writes this shell's pid, with the start time and the boot that tell it from a later process.
record_process() {
    read -r stat </proc/$$/stat
    # shellcheck disable=SC2086 # split into fields
    set -- "$1" ${stat##*) }
    put "$1" "$$ ${21} $this_boot"
}

# is_alive FILE: succeeds if the recorded process still runs, and sets `pid`. Agent version 1 recorded no boot.
is_alive() {
    { read -r pid started boot <"$root/$1" && [ -n "$pid" ] && read -r stat <"/proc/$pid/stat"; } 2>/dev/null || return 1
    # shellcheck disable=SC2086 # split into fields
    set -- ${stat##*) }
    [ "$1" != Z ] && [ "${20}" = "$started" ] && [ "${boot:-$this_boot}" = "$this_boot" ]
}

# Sets ANCOR_PID if `run` is alive.
is_running() {
    ANCOR_PID=
    is_alive pid && ANCOR_PID=$pid
}

read_exits() {
    read -r restarts short_runs last_start reason 2>/dev/null <"$root/exits" ||
        restarts=0 short_runs=0 last_start=0 reason=
}

write_exits() {
    put exits "$restarts $short_runs $last_start $reason"
}

# `sh -c "$WITH_ENV" "$root/env" COMMAND...` runs the command with the spec's variables. They come from a private file, so
# no command line has their values. They may change PATH, so the command needs an absolute path.
# shellcheck disable=SC2016 # for the inner shell
WITH_ENV='[ ! -e "$0" ] || . "$0"; exec "$@"'
