# shellcheck shell=sh
# Moves files between an instance and a tar archive, which is this script's input or output. The conductor sends the
# script with each call. A FOLDER is a folder for a `backup` or `restore` hook, and a VOLUME is a volume's path.
set -u
root=${ANCOR_DATA%/*} verb=$1 path=$2
shift 2
export LC_ALL=C

# A folder that its owner cannot write to must be opened first, unless that owner is root.
empty() {
    find "$1/" -mindepth 1 -type d ! -perm -u=w -exec chmod u+w {} + &&
        find "$1/" -mindepth 1 -maxdepth 1 ! -name lost+found -exec rm -rf {} +
}

remove_folders() {
    for each in "$root"/archive.*; do
        [ ! -d "$each" ] || { empty "$each" && rm -r "$each"; }
    done
}

create_folder() {
    remove_folders
    mkdir -m 700 "$path" && chown --reference="$root/work" "$path"
}

# The times of access and of change would make every archive differ from the last.
pack() {
    tar --create --file=- --sparse --xattrs --pax-option=exthdr.name=%d/PaxHeaders/%f,delete=atime,delete=ctime \
        --blocking-factor=128 --directory="$path/" --exclude=./lost+found "$@" .
}

# The input is read to its end, so that its writer can confirm that it is complete.
unpack() {
    tar --extract --file=- --no-overwrite-dir --directory="$path/" "$@" && cat >/dev/null
}

case $verb in
create-folder) create_folder ;;
remove-folder) remove_folders ;;
pack-folder) [ -n "$(ls -A "$path")" ] || exit 3; pack ;;
unpack-folder) create_folder && unpack --no-same-owner && chown -hR --reference="$root/work" "$path" ;;
pack-volume) pack "$@" ;;
# Status 1 says that a file changed while it was read, which the other users of a shared volume can cause.
pack-shared-volume) pack "$@" || [ $? = 1 ] ;;
unpack-volume) empty "$path" && unpack --preserve-permissions --xattrs --xattrs-include='*' "$@" && sync -f "$path/" ;;
# On a shared host each instance has a user of its own.
give-volume) chown -hR --reference="$path/" "$path/" ;;
esac
