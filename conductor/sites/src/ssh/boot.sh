# shellcheck shell=sh
# Makes a machine's services wait for its volumes at boot. The volumes' lines in /etc/fstab have `nofail`, because a
# missing disk would otherwise also prevent sshd from starting.

list_mount() {
    printf ' %s' "$(mount_unit "$2")"
}

# Without this condition, systemd would create a missing source folder, and the volume would appear to be empty.
require_folder() {
    [ -d "$1" ] && unit=$(mount_unit "$2") || return 0
    mkdir -p "/etc/systemd/system/$unit.d" && replace_file "/etc/systemd/system/$unit.d/ancor.conf" "[Unit]
ConditionPathIsDirectory=$1"
}

# Prints the type and the options of the file systems that a volume and its path are on.
file_systems() {
    for folder in "$1" "$(dirname "$2")"; do
        findmnt -no FSTYPE,OPTIONS --target "$folder" || true
    done
}

# guard_volumes SCRIPT: installs a unit that runs SCRIPT at each boot, before any service.
guard_volumes() {
    table=$(whole_fstab)
    replace_file /etc/fstab "$table"
    [ -d /run/systemd/system ] || return 0
    # Network file systems are mounted after sysinit.target, and systemd breaks a cycle by dropping an arbitrary unit.
    order='Before=sysinit.target'
    if each_volume file_systems | grep -qE '^(nfs|cifs|smb|ceph|gluster|fuse\.)|_netdev'; then
        order='After=remote-fs.target'
    fi
    each_volume require_folder
    replace_file /var/lib/ancor/cover-volumes "$1"
    replace_file /etc/systemd/system/ancor-volumes.service "[Unit]
Description=The volumes of the instance that ancor runs here
DefaultDependencies=no
After=local-fs.target$(each_volume list_mount)
$order
[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=/bin/sh /var/lib/ancor/cover-volumes
[Install]
WantedBy=multi-user.target"
    systemctl --quiet --no-reload enable ancor-volumes.service
}
