# shellcheck shell=sh
# Runs at boot, before any service. A volume that cannot be mounted is covered with an empty, read-only
# folder, so that its service fails and does not start afresh on the system's own disk.

mount_or_cover() {
    is_in_place "$1" "$2" || is_covered "$2" && return
    case $1 in
    UUID=*) mount "$1" "$2" ;;
    *) mount --bind "$1" "$2" ;;
    esac || mount -t tmpfs -o ro,mode=0 ancor-no-volume "$2" || true
}

each_volume mount_or_cover
