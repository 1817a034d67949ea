# shellcheck shell=sh
# Reads the lines that mount.sh has written to /etc/fstab.

# Prints the file. Where its last line had no newline, version 0.1.0 joined a volume's line to that one.
whole_fstab() {
    [ -e /etc/fstab ] || return 0
    LC_ALL=C sed -E 's%^(.*[^#[:space:]].*)((/var/lib/ancor/volumes/|UUID=)[^ ]+ [^ ]+ [a-z]+ [a-z]+,nofail,x-ancor 0 0)$%\1\n\2%' /etc/fstab
}

# each_volume FUNCTION [-r]: calls it with each one's source and path. The outermost is first, or with -r last.
each_volume() {
    whole_fstab | LC_ALL=C grep -a '^[^#].*,x-ancor 0 0$' | LC_ALL=C sort -uk 2,2 ${2:+"$2"} | while read -r source path _; do
        "$1" "$source" "$(printf %b "$(printf %s "$path" | sed 's/\\/\\0/g')")" </dev/null || exit
    done
}

# is_in_place SOURCE PATH
is_in_place() {
    case $1 in
    UUID=*) device=$(findfs "$1") && [ "$(mountpoint -d "$2")" = "$(mountpoint -x "$device")" ] ;;
    *) [ -d "$1" ] && [ "$(stat -Lc %d:%i "$2")" = "$(stat -Lc %d:%i "$1")" ] ;;
    esac 2>/dev/null
}

# mount_unit PATH: prints the name that systemd has for its mount.
mount_unit() {
    systemd-escape --path --suffix=mount "$(readlink -f "$1")"
}

# is_covered PATH: whether cover.sh has put its empty folder there.
is_covered() {
    [ "$(findmnt -no SOURCE "$1" | tail -n 1)" = ancor-no-volume ]
}
