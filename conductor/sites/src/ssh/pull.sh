#!/bin/sh
# pull IMAGE KEPT_TAG: makes sure that the machine's engine has the image. The input is a file of logins, or is empty.
# The file exists only in memory, and only during the pull.
set -eu
engine=$(choose_engine)
! $engine image inspect "$2" >/dev/null 2>&1 || exit 0

if ! $engine image inspect "$1" >/dev/null 2>&1; then
    logins=$(mktemp -d -p /run)
    trap 'rm -rf "$logins"' EXIT
    cat >"$logins/config.json"
    [ ! -s "$logins/config.json" ] || export DOCKER_CONFIG="$logins" REGISTRY_AUTH_FILE="$logins/config.json"
    $engine pull --quiet "$1"
fi
$engine tag "$1" "$2"
