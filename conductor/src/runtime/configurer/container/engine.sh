# shellcheck shell=sh disable=SC2154 # the scripts in this folder share their variables
# Creates, runs and removes the container, through the `docker` or `podman` command.

is_up() {
    [ "$($engine container inspect --format '{{.State.Running}}' "$name" 2>/dev/null)" = true ]
}

remove_container() {
    $engine rm --force --volumes "$1" >/dev/null 2>&1 || true
}

# On a `docker` site this script runs in a container, and the engine knows its folders by other paths.
as_engine_sees() {
    [ -n "$own_container" ] || { printf %s "$1" && return; }
    : "${own_mounts:=$(docker inspect --format '{{range .Mounts}}{{.Destination}} {{.Source}}{{"\n"}}{{end}}' "$own_container")}"
    printf '%s\n' "$own_mounts" | while read -r inside outside; do
        case $1/ in "$inside"/*) printf %s "$outside${1#"$inside"}" ;; esac
    done
}

# seed_volume FOLDER PATH [SOURCE]: gives an empty folder the files and the owner that PATH has in the image, as an
# engine does for its own volumes. SOURCE is a mounted folder with the same PATH, whose files are added.
# shellcheck disable=SC2094 # the folder is opened only as a lock
seed_volume() {
    {
        flock 8
        # The marker shows that an earlier copy was interrupted.
        [ -z "$(ls -A "$1")" ] || [ -e "$1/.ancor-incomplete" ] || return 0
        : >"$1/.ancor-incomplete" && remove_container "$name-seed" || return
        # Podman would cover a VOLUME of the image with an empty folder until the container starts.
        [ "$engine" = docker ] && uncovered= || uncovered=--image-volume=ignore
        $engine create --name "$name-seed" --label "$label" --network none --entrypoint none ${uncovered:+"$uncovered"} \
            "$image" >/dev/null || return
        if failure=$($engine cp "$name-seed:$2" - 2>&1 >"$root/seed.tar"); then
            # The archive's first entry is the folder itself.
            tar -xpf "$root/seed.tar" --numeric-owner -C "$1" --transform 's|^[^/]*|.|S' || return
        elif ! echo "$failure" | grep -qiE 'no such|not (be )?f(ou|i)nd'; then
            echo "$failure" && return 1
        fi
        remove_container "$name-seed"
        rm -f "$root/seed.tar"
        [ ! -d "${3-}" ] || { cp -R "$3/." "$1" && chown -R --reference "$1" "$1"; } || return
        rm "$1/.ancor-incomplete"
    } 8<"$1"
}

# add_bind SOURCE PATH [OPTIONS]
add_bind() {
    printf '%s\n' "$2" >>"$root/bound"
    printf -- '--volume=%s:%s%s\0' "$(as_engine_sees "$1")" "$2" "${3:+:$3}"
}

# The settings call these two for each volume and each mount.
volume() {
    seed_volume "$@" >&2 && add_bind "$1" "$2"
}

mount() {
    [ -e "$1" ] || mkdir -p "$1"
    chmod -R a+rX "$1" && add_bind "$@"
}

# The image's own volumes would otherwise be lost each time that the container is created again.
# shellcheck disable=SC2016 # a variable of the engine's template
bind_image_volumes() {
    $engine image inspect --format '{{range $path, $_ := .Config.Volumes}}{{$path}}{{"\n"}}{{end}}' "$image" 2>/dev/null |
        while read -r path; do
            if [ -z "$path" ] || grep -qxF -- "${path%/}" "$root/bound"; then continue; fi
            folder=$root/image-volumes/$(printf %s "$path" | cksum | tr ' ' -)
            mkdir -p "$folder" && volume "$folder" "${path%/}" </dev/null || exit
        done
}

# Prints the options for the limits that the engine can enforce. It would refuse the others.
limit_options() {
    [ -n "$memory$cpus" ] || return 0
    if [ "$engine" = docker ]; then
        supported=$(docker info --format '{{if .MemoryLimit}}memory{{end}} {{if .CPUCfsQuota}}cpu{{end}}')
    elif [ -w /sys/fs/cgroup ] && [ -e /sys/fs/cgroup/cgroup.controllers ]; then
        supported=$(cat /sys/fs/cgroup/cgroup.controllers)
    else
        supported=$(for it in memory cpu; do [ ! -w /sys/fs/cgroup/$it/tasks ] || printf '%s ' $it; done)
    fi
    case " $supported " in *" memory "*) [ -z "$memory" ] || printf '%s\0' "--memory=$memory" "--memory-swap=$memory" ;; esac
    case " $supported " in *" cpu "*) [ -z "$cpus" ] || printf '%s\0' "--cpus=$cpus" ;; esac
}

# Writes the options that the service, `before_rollout` and jobs have in common. Without NET_RAW, a container cannot forge
# its address.
write_options() {
    : >"$root/bound"
    {
        printf '%s\0' "--label=$label" --log-driver=none --no-healthcheck --cap-drop=NET_RAW "--env-file=$root/container-env"
        [ "$engine" = docker ] || printf '%s\0' --http-proxy=false --no-hosts "--hostname=$instance"
        printf '%s\0' "--network=$(network_option)"
        limit_options && add_options && add_bind "$root/hosts" /etc/hosts ro && add_bind "$root/data" /ancor ro &&
            add_mounts && bind_image_volumes
    } >"$root/options"
}

# with_options VERB ARGUMENT...: calls the engine with the common options, and then the arguments.
with_options() (
    verb=$1
    shift
    { cat "$root/options" && printf '%s\0' "$@"; } >"$root/arguments"
    # An exported variable may have the name of one of this script's.
    set -- xargs -0 -x -s 1048576 -a "$root/arguments" "$engine" "$verb"
    export_long_variables
    exec "$@"
)

# create_in_turn COMMAND...: a job may create its container at any time, and the files with the options are shared.
create_in_turn() {
    { flock 6 && write_options && "$@" >/dev/null; } 6>"$root/options.lock"
}

with_service_name() {
    printf '%s\0' "--name=$name" >>"$root/options" && "$@"
}

choose_image() {
    image=$kept_tag
    $engine image inspect "$image" >/dev/null 2>&1 || image=$pinned_name
}

# The engine's own health checks are turned off, since they would run in addition to ancor's.
save_health_check() {
    [ "$engine" = docker ] && key=.Config.Healthcheck || key=.HealthCheck
    $engine image inspect --format "{{range $key.Test}}{{printf \"%s\\x00\" .}}{{end}}" "$image" 2>/dev/null | head -c -1 >"$root/health"
}

# Lets the engine prune the versions of this image that no container uses, except for the five newest.
forget_old_images() {
    $engine images --format '{{.Repository}}:{{.Tag}}' "${kept_tag%:*}" | grep -F "${kept_tag%:*}:" | tail -n +6 | while read -r old; do
        [ -n "$($engine ps --all --quiet --filter "ancestor=$old")" ] || $engine rmi "$old"
    done >/dev/null 2>&1
}

# A container keeps its files when it restarts. Only new settings need a new one.
ensure_container() {
    if cmp -s "$root/env" "$root/container.created" && $engine container inspect "$name" >/dev/null 2>&1; then
        ! is_up || $engine kill "$name" >/dev/null
        return 0
    fi
    remove_container "$name"
    rm -f "$root/completed"
    choose_image
    create_in_turn with_service_name create_with_command || return
    save_health_check
    cp -p "$root/env" "$root/container.created"
    forget_old_images
}

# Runs in the foreground, and exits with the container's status. Only `stop` signals the container.
run_container() {
    ensure_network && ensure_container && open_ports || exit 125
    if [ ! -e "$root/completed" ]; then
        : >"$root/started"
        $engine start --attach "$name"
        status=$?
        if [ "$($engine container inspect --format '{{.State.OOMKilled}}' "$name" 2>/dev/null)" = true ]; then
            : >"$root/too-large"
        fi
        [ $status = 0 ] && [ -n "$completes" ] && [ -e "$root/started" ] || exit $status
        : >"$root/completed"
    fi
    exec sleep infinity
}

# stop_container SECONDS: sends the image's stop signal, and after that time SIGKILL.
stop_container() {
    rm -f "$root/started"
    close_ports
    $engine stop -t "${1%.*}" "$name" >/dev/null 2>&1 || true
}

# run_once LINE: runs a shell command in a container of its own, which has the service's settings.
run_once() {
    remove_container "$name-once"
    choose_image
    ensure_network && create_in_turn with_options create --rm "--name=$name-once" --entrypoint=/bin/sh "$image" -c "$1" &&
        $engine start --attach "$name-once"
}

# run_job LINE ARGUMENT...: runs a job in a container of its own. An empty LINE runs the image's command.
run_job() {
    line=$1
    shift
    end_job
    choose_image
    # Setting the network up again would close the ports of a running service.
    is_up || ensure_network || exit 125
    if [ -n "$line" ]; then
        create_in_turn with_job_options with_options create --entrypoint=/bin/sh "$image" -c "$line" "$ANCOR_JOB" "$@"
    else
        create_in_turn with_job_options create_with_command "$@"
    fi || exit 125
    exec $engine start --attach "$name-job-$ANCOR_JOB"
}

with_job_options() {
    printf '%s\0' "--name=$name-job-$ANCOR_JOB" "--label=ancor.job-of=$name" "--env=ANCOR_JOB=$ANCOR_JOB" >>"$root/options" && "$@"
}

end_job() {
    remove_container "$name-job-$ANCOR_JOB"
}

end_jobs() {
    for container in $($engine ps --all --quiet --filter "label=ancor.job-of=$name"); do remove_container "$container"; done
}

# with_folder backup|restore FOLDER LINE: runs a hook in the service's container, which gets a copy of the folder.
with_folder() {
    inside=/tmp/ancor-${2##*/}
    chmod -R a+rwX "$2" && $engine cp "$2" "$name:$inside" || return
    $engine exec --env "ANCOR_BACKUP_DIR=$inside" "$name" /bin/sh -c "$3"
    status=$?
    [ $status != 0 ] || [ "$1" = restore ] || $engine cp "$name:$inside/." "$2" || status=$?
    $engine exec --user 0 "$name" /bin/sh -c 'rm -rf /tmp/ancor-archive.*'
    return $status
}

# run_inside COMMAND...: runs a command in the service's container.
run_inside() {
    set -- "$name" "$@"
    [ ! -t 0 ] || set -- --tty --env TERM "$@"
    exec $engine exec --interactive ${ANCOR_REASON:+--env ANCOR_REASON} "$@"
}

# Prints the cores and the KiB of memory that the container uses.
print_usage() {
    $engine stats --no-stream --format '{{.CPUPerc}} {{.MemUsage}}' "$name" | awk '{
        unit = $2; sub(/^[0-9.]*/, "", unit)
        bytes = $2 * (unit ~ /i/ ? 1024 : 1000) ^ index("KMGT", toupper(substr(unit, 1, 1)))
        printf "%.4f %.0f\n", $1 / 100, bytes / 1024
    }'
}
