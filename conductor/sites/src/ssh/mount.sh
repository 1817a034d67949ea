#!/bin/sh
# Mounts volumes. A new one starts with what is at its path.
set -eu

# remember SOURCE PATH TYPE OPTIONS: for a reboot.
remember() {
    line="$1 $(printf %s "$2" | sed 'H;$!d;x;s/.//; s/\\/\\134/g; s/ /\\040/g; s/\t/\\011/g; s/\n/\\012/g') $3 $4,nofail,x-ancor 0 0"
    ! grep -qsxF "$line" /etc/fstab || return 0
    kept=$([ ! -e /etc/fstab ] || cat /etc/fstab)
    replace_file /etc/fstab "${kept:+$kept
}$line"
}

# refuse_if_used VOLUME: the name is empty for one that has never had data.
refuse_if_used() {
    [ -n "$1" ] || return 0
    echo "the data of the volume $1 is not there. Restore it, or to start empty remove its role and purge it"
    exit 1
}

# mount_folder PATH FOLDER VOLUME
mount_folder() {
    if [ ! -d "$2" ]; then
        refuse_if_used "$3"
        mkdir -p "$1" "${2%/*}"
        rm -rf "$2.new"
        cp -a "$1/." "$2.new"
        mv "$2.new" "$2"
    fi
    mkdir -p "$1"
    [ "$(stat -Lc %d:%i "$1")" = "$(stat -Lc %d:%i "$2")" ] || mount --bind "$2" "$1"
    remember "$2" "$1" none bind
}

# find_device PATTERNS: sets $device.
find_device() {
    left=${looks:-600}
    while [ "$left" -gt 0 ]; do
        for device in $1; do
            [ ! -b "$device" ] || return 0
        done
        sleep 0.5
        left=$((left - 1))
    done
    echo "no disk appeared as $1"
    exit 1
}

# mount_device PATH PATTERNS VOLUME
mount_device() {
    find_device "$2"
    mkdir -p "$1"
    # Only status 2 says that it is blank.
    found=0
    blkid -p "$device" >/dev/null || found=$?
    if [ $found = 2 ]; then
        refuse_if_used "$3"
        mkfs.ext4 -q -d "$1" -E "root_owner=$(stat -c %u:%g "$1")" "$device"
        mode=$(stat -c %a "$1")
    fi
    [ "$(mountpoint -d "$1" || true)" = "$(mountpoint -x "$device")" ] || mount "$device" "$1"
    if [ $found = 2 ]; then
        chmod "$mode" "$1"
        # Databases take it for data. fsck makes it again when it needs one.
        rmdir "$1/lost+found"
    fi
    uuid=$(blkid -p -s UUID -o value "$device")
    remember "UUID=$uuid" "$1" auto defaults
    resize2fs "$device" 2>&1 || echo "the file system at $1 has not been grown"
}
