# shellcheck shell=sh disable=SC2154 # host.sh sets the variables
# Manages the folders of volumes. An image decides who may read its volume, so those are in `.images`, which only root
# can enter.

# place_volume ID FOLDER USED: moves the volume to FOLDER, if it is elsewhere. USED is empty for a volume that has never
# had data.
place_volume() {
    volumes=$BASE/volumes/$owner
    mkdir -p "$volumes"
    case $2 in */.images/*) [ -d "$volumes/.images" ] || mkdir -m 700 "$volumes/.images" ;; esac
    for other in "$volumes/$1" "$volumes/.images/$1"; do
        [ -d "$2" ] || [ ! -d "$other" ] || mv -T "$other" "$2"
    done
    if [ -n "$3" ] && [ ! -d "$2" ]; then
        echo "the data of the volume $1 is not there. Restore it, or to start empty remove its role and purge it"
        exit 1
    fi
}

# create_volume FOLDER GROUP GID: creates a volume that is used without a mount, and gives it to the instance's user.
# GROUP is empty unless the volume is shared.
create_volume() {
    mkdir -p "$1"
    read -r user 2>/dev/null <"$BASE/tenants/$name/user" || return 0
    if [ -z "$2" ]; then
        chmod 700 "$1"
        [ "$(stat -c %U "$1")" = "$user" ] || chown -R "$user:" "$1"
    else
        getent group "$2" >/dev/null || groupadd --gid "$3" "$2"
        usermod --append --groups "$2" "$user"
        [ "$(stat -c %G "$1")" = "$2" ] || { chgrp -R "$2" "$1" && chmod -R g+rwX "$1"; }
        chmod 2770 "$1"
    fi
}

list_volumes() {
    for folder in "$BASE"/volumes/*/* "$BASE"/volumes/*/.images/*; do
        within=${folder#"$BASE"/volumes/}
        [ ! -d "$folder" ] || echo "volume ${within%%/*}/${within##*/}"
    done
}

# purge_volume ID GROUP
purge_volume() {
    volumes=$BASE/volumes/$owner
    rm -rf "${volumes:?}/$1" "$volumes/$1.new" "$volumes/.images/$1"
    ! getent group "$2" >/dev/null || groupdel "$2"
    for folder in "$volumes/.images" "$volumes" "$BASE/volumes" "$BASE"; do rmdir "$folder" 2>/dev/null || true; done
}
