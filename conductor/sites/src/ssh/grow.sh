# shellcheck shell=sh disable=SC2034,SC2154 # find_device of mount.sh reads `looks` and sets `device`

# grow_device PATTERNS GIB: waits for the new size first, because the kernel sees it later than the cloud reports it.
grow_device() {
    looks=1
    find_device "$1"
    left=240
    while [ $(($(blockdev --getsize64 "$device") >> 30)) -lt "$2" ]; do
        left=$((left - 1))
        [ $left -gt 0 ] || { echo "$device has not grown to $2 GiB" && exit 1; }
        # A SCSI disk shows its new size only after a rescan.
        (echo 1 >"/sys/class/block/$(basename "$(readlink -f "$device")")/device/rescan") 2>/dev/null || true
        sleep 0.5
    done
    resize2fs "$device"
}
