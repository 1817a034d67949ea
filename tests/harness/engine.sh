# shellcheck shell=bash disable=SC2034 # tests/run prints $obstacle
# Chooses the Docker engine for the tests. tests/run sources this file.

# The process id of the tests' own Docker engine, if one was started.
engine=

# Whether a Docker engine is reachable: "yes", "no", or empty before the first check.
has_engine=

need_engine() {
    if [[ -z $has_engine ]]; then
        has_engine=no
        if docker info >/dev/null 2>&1 || { as_root service docker start >&2 && await_engine; }; then
            has_engine=yes
            choose_engine
        fi
    fi
    obstacle="no Docker engine answers this user. Start one, and check that this user is in the group \`docker\`"
    [[ $has_engine == yes ]]
}

await_engine() {
    for _ in {1..120}; do
        sleep 1
        docker info >/dev/null 2>&1 && return
        [[ -z $engine ]] || kill -0 "$engine" 2>/dev/null || break
    done
    return 1
}

# The fuse-overlayfs and vfs storage drivers make the suites much slower. If the machine's engine
# uses one and the tests run as root, start a separate engine.
choose_engine() {
    [[ $EUID == 0 && -z ${DOCKER_HOST-} && $(docker info --format '{{.Driver}}') =~ ^(fuse-overlayfs|vfs)$ ]] || return 0
    need ip iproute2 || return 0
    setsid tests/labs/engine "$CACHE/engine" &
    engine=$!
    export DOCKER_HOST=unix://$CACHE/engine/socket
    if await_engine && kill -0 "$engine"; then
        # An interrupted run leaves containers and networks behind, whose ranges this run may need.
        docker ps -aq | xargs -r docker rm --force --volumes >/dev/null
        docker network prune --force >/dev/null
        return 0
    fi
    echo "the tests' own Docker engine did not start, so they use the machine's: see $CACHE/engine/log" >&2
    stop_engine
    unset DOCKER_HOST
}

stop_engine() {
    [[ -z $engine ]] || { kill "$engine" && wait "$engine"; } 2>/dev/null || true
    engine=
}
