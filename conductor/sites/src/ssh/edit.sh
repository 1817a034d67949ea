# shellcheck shell=sh

# replace_file PATH TEXT: atomically, with its owner and mode.
replace_file() {
    [ "$(cat "$1" 2>/dev/null)" != "$2" ] || return 0
    set -- "$(readlink -f "$1")" "$2"
    { [ ! -e "$1" ] || cp -a "$1" "$1.ancor"; } && printf '%s\n' "$2" >"$1.ancor" && sync "$1.ancor" || return
    # No rename replaces a file that is a mount.
    mv -f "$1.ancor" "$1" 2>/dev/null || { cat "$1.ancor" >"$1" && rm "$1.ancor"; }
}
