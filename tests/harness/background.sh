# shellcheck shell=bash
# Background jobs for the tests: builds, linters and shared labs. tests/run sources this file.

# The process id of each job that has not been awaited, by name. Each job has its own process group.
declare -A JOBS=()
# The process ids of the labs, and of the processes that keep the labs' standard input open.
LABS=()
LAB_INPUTS=()

# start_job NAME COMMAND...
start_job() {
    local log=$ANCOR_TEST_RUN/$1.log
    echo "== $1 has started" >&2
    set -m
    (
        began=$SECONDS
        "${@:2}" </dev/null >"$log" 2>&1
        echo "== $1 took $((SECONDS - began)) s" >&2
    ) &
    JOBS[$1]=$!
    set +m
}

# await_job NAME: waits for a job, and prints the end of its log if it failed. A job that was never
# started counts as successful.
await_job() {
    local process=${JOBS[$1]-} code=0
    [[ -z $process ]] || wait "$process" || code=$?
    unset "JOBS[$1]"
    ((code == 0)) || { echo "== $1 has failed:" && tail -n 400 "$ANCOR_TEST_RUN/$1.log"; } >&2
    return "$code"
}

# start_lab NAME [LAUNCHER...]: starts a shared lab with tests/labs/lab.py. Tests wait for a line in
# NAME.json, which is the lab's description or "ended". The lab stops when its input is closed.
start_lab() {
    local input facts=$ANCOR_TEST_RUN/$1.json
    exec {input}< <(exec tail --pid=$$ -f /dev/null)
    LAB_INPUTS+=($!)
    {
        AWS_EC2_METADATA_DISABLED=true "${@:2}" "$CACHE/moto/bin/python3" tests/labs/lab.py "$1" >"$facts" || true
        echo ended >>"$facts"
    } <&"$input" &
    LABS+=($!)
    exec {input}<&-
}

stop_jobs() {
    local process
    for process in "${JOBS[@]}"; do kill -- "-$process" 2>/dev/null || true; done
    for process in "${LAB_INPUTS[@]}"; do kill "$process" 2>/dev/null || true; done
    for process in "${LABS[@]}"; do wait "$process" || true; done
}
