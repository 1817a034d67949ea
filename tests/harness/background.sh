# shellcheck shell=bash
# Work that goes on beside the tests: builds, the linters and the shared labs. tests/run sources this file.

# By name, the jobs that have not been waited for. Each leads a process group of its own.
declare -A JOBS=()
# The labs' processes, and those that hold their inputs open.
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

# await_job NAME: succeeds if the job has, or was never started. Otherwise it shows the end of its output.
await_job() {
    local process=${JOBS[$1]-} code=0
    [[ -z $process ]] || wait "$process" || code=$?
    unset "JOBS[$1]"
    ((code == 0)) || { echo "== $1 has failed:" && tail -n 400 "$ANCOR_TEST_RUN/$1.log"; } >&2
    return "$code"
}

# start_lab NAME [LAUNCHER...]: one of tests/labs/lab.py, for all the tests that need it. They wait for the
# line that it prints, or for the one that says that it has ended. It ends with its input.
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
