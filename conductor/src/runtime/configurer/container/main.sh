# shellcheck shell=sh disable=SC2034,SC2154 # the scripts in this folder share their variables
# Runs an instance's image. The conductor joins the scripts in this folder into the file `container` in the instance's
# root folder, and the agent's hooks call it with a verb. settings.rs writes the file `container-settings`.
set -u
root=${0%/*} verb=$1 own_container=${ANCOR_OWN_CONTAINER-}
shift
# shellcheck disable=SC1091 # the conductor writes it
. "$root/container-settings"
name=${own_container:+$own_container-image}
: "${name:=ancor-$instance}"
label=ancor.container-of=${own_container:-$instance} namespace=/run/netns/$name

# The choice is kept, because the other engine may be installed later.
if ! read -r engine 2>/dev/null <"$root/engine"; then
    [ -n "$own_container" ] && engine=docker || engine=$(choose_engine)
    echo "$engine" >"$root/engine"
fi

require_up() {
    if [ ! -e "$root/started" ] || ! is_up; then echo "the container is not running yet" && exit 1; fi
}

# The image's own health check, or else the given ports.
check_image() {
    [ -e "$root/started" ] || require_up
    case $(head -c 9 "$root/health" | tr '\0' ' ') in
    CMD-SHELL) tail -c +11 "$root/health" | xargs -0 sh "$0" exec /bin/sh -c || exit 1 ;;
    'CMD '*) tail -c +5 "$root/health" | xargs -0 sh "$0" exec || exit 1 ;;
    *) if [ $# = 0 ]; then require_up; else listens all "$@"; fi ;;
    esac
}

case $verb in
run) run_container ;;
once) run_once "$1" ;;
job) run_job "$@" ;;
end-job) end_job ;;
end-jobs) end_jobs ;;
with-folder) with_folder "$@" ;;
exec) run_inside "$@" ;;
exec-if-up) ! is_up || run_inside "$@" ;;
names) load_names ;;
check-image) check_image "$@" ;;
check-program) run_ready_program ;;
check-listens) if [ $# = 0 ]; then require_up; else listens any "$@"; fi ;;
check-completed) [ -e "$root/completed" ] || { echo "the container has not finished" && exit 1; } ;;
in-network)
    # $ANCOR_IP becomes the container's own address.
    [ -n "$own_container" ] || read -r ANCOR_IP <"$root/address" || require_up
    in_network "$@"
    ;;
idle)
    # The tables are read twice, because reading is not atomic and can miss a socket.
    : >"$root/was-drained"
    until is_idle && is_idle; do sleep 0.05; done
    ;;
usage) print_usage ;;
stop) stop_container "$1" ;;
remove)
    end_jobs
    for container in "$name" "$name-once" "$name-seed" "$name-network"; do remove_container "$container"; done
    ! is_up || { echo "$engine could not remove the container $name" && exit 1; }
    remove_network
    exit 0
    ;;
esac
