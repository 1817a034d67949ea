# shellcheck shell=sh disable=SC2154 # the scripts in this folder share their variables
# Runs jobs. A run is detached from the conductor, so it survives the conductor and can be followed again. The folder
# `jobs/NAME` has the latest run of a job:
#
#   lock     is held for as long as the run lasts
#   run      identifies the run
#   output   what the run has printed
#   group    the process group of its command
#   ended    how it ended: its status, the time, and `exited`, `timeout` or `stopped`

# A job that prints without end would fill the disk. The limit is in blocks of 512 bytes.
JOB_OUTPUT_BLOCKS=131072

# start_job NAME RUN ARGUMENT...
start_job() {
    (umask 077 && mkdir -p "$folder") || exit "$FAILED"
    exec 8>"$folder/lock"
    flock -w 2 8 || { echo "an earlier run is still going on the instance" && exit "$FAILED"; }
    rm -f "$folder/ended" "$folder/pipe" "$folder/group" "$folder/stopped" "$folder/written"
    mkfifo "$folder/pipe" && (umask 077 && : >"$folder/output") && echo "$2" >"$folder/run" || exit "$FAILED"
    detach sh "$root/agent" run-job 0 "$seconds" "$command" "$@" </dev/null
}

# run_job NAME RUN ARGUMENT... The command has the mark of hooks, so stopping the instance ends it. This shell has none.
run_job() {
    export ANCOR_JOB="$1"
    shift 2
    set -- /bin/sh -c "$command" "$ANCOR_JOB" "$@"
    if [ -n "$user" ]; then
        # The job may open /dev/stderr.
        give_files_to_user && chown "$user" "$folder/pipe"
        set_user_variables
        [ -n "$is_confined" ] || set -- "$(command -v setpriv)" --reuid "$user" --regid "$(id -g "$user")" --init-groups "$@"
    fi
    write_job_output <"$folder/pipe" 8>&- &
    began=$(date +%s)
    (
        set_mark "$HOOK_MARK"
        exec timeout -k "$grace" "$seconds" sh -c "$WITH_ENV" "$root/env" "$@"
    ) >"$folder/pipe" 2>&1 8>&- &
    echo $! >"$folder/group"
    wait $!
    status=$? ended=$(date +%s) how=exited
    kill -s KILL -- -$!
    [ ! -e "$root/container" ] || sh "$root/container" end-job 8>&-
    case $status in 124 | 137) [ $((ended - began)) -lt "${seconds%.*}" ] || how=timeout ;; esac
    # A command that handles SIGTERM may exit with 0, with half of its work done.
    [ ! -e "$folder/stopped" ] || how=stopped
    # A daemon that the job has started may keep the pipe open.
    await 2 test -e "$folder/written"
    rm -f "$folder/pipe"
    echo "$status $ended $how" >"$folder/ended" && sync "$folder/ended" "$folder/run" "$folder"
}

write_job_output() {
    (trap '' XFSZ && ulimit -f "$JOB_OUTPUT_BLOCKS" && exec cat) >"$folder/output" || cat >/dev/null
    : >"$folder/written"
}

is_latest_run() {
    read -r latest 2>/dev/null <"$folder/run" && [ "$latest" = "$1" ]
}

# follow_job NAME RUN: prints the run's output, until the run has ended.
follow_job() {
    is_latest_run "$2" || return 0
    flock -s "$folder/lock" true >/dev/null 2>&1 &
    tail -c +1 -f -s 0.05 --pid=$! "$folder/output" 2>/dev/null &
    wait
}

# report_job NAME RUN BYTES: prints a line with `running`, `lost` or how the run ended, and then the end of its output.
report_job() {
    is_latest_run "$2" || { echo lost && return; }
    if flock -s -n "$folder/lock" true; then cat "$folder/ended" 2>/dev/null || echo lost; else echo running; fi
    # The conductor could not hide a secret in a line that has been cut.
    if [ "$(wc -c <"$folder/output")" -gt "$3" ]; then
        echo "(earlier output is left out)" && tail -c "$3" "$folder/output" | tail -n +2
    else
        cat "$folder/output"
    fi
}

# stop_job NAME RUN. `timeout` passes the signal on, and sends SIGKILL after the grace period.
stop_job() {
    is_latest_run "$2" && ! flock -s -n "$folder/lock" true && await 2 test -s "$folder/group" || return 0
    read -r group <"$folder/group"
    : >"$folder/stopped"
    kill -s TERM "$group" 2>/dev/null || true
}

# Marks every run as stopped, before the instance's processes are ended.
interrupt_jobs() {
    for each in "$root"/jobs/*; do
        [ ! -d "$each" ] || : >"$each/stopped"
    done
}
