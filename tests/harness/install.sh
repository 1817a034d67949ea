# shellcheck shell=bash disable=SC2034 # tests/run prints $obstacle
# Installs the tools that the tests need, if they are missing. tests/run sources this file.
#
# Each `need` function either succeeds, or fails with the reason in $obstacle.

# Tools that do not come from apt are cached here, outside the checkout, so all clones share them.
CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/ancor-tests
obstacle=
# Cached virtual environments are built on this python3, because it outlives the test run.
base_python=python3

has() { command -v "$1" >/dev/null; }

as_root() {
    if ((EUID == 0)); then
        "$@"
    elif has sudo && { [[ -t 0 ]] || sudo -n true 2>/dev/null; }; then
        sudo "$@"
    else
        return 1
    fi
}

apt_install() {
    has apt-get || return 1
    if [[ -z ${apt_updated-} ]]; then
        # Ignore a failed update, because the unreachable source may not be needed.
        as_root apt-get -qq update >&2 || true
        apt_updated=1
    fi
    as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq install -y --no-install-recommends "$@" >&2
}

# need PROGRAM [PACKAGE]
need() {
    obstacle="$1 is missing, and could not be installed"
    has "$1" || apt_install "${2-$1}"
}

# need_from_pypi NAME PACKAGE...: installs the packages in a virtual environment named NAME.
need_from_pypi() {
    local folder=$CACHE/$1 name=$1
    shift
    if [[ $(cat "$folder/tools" 2>/dev/null) != "$*" ]]; then
        obstacle="$* could not be installed"
        "$base_python" -c 'import ensurepip' 2>/dev/null || apt_install python3-venv || return
        "$base_python" -m venv --clear "$folder" &&
            "$folder/bin/pip" install -q --disable-pip-version-check --no-compile "$@" &&
            echo "$*" >"$folder/tools" || return
    fi
    ln -sfn "$folder" "$ANCOR_TEST_RUN/$name"
}

# need_from_conda PROGRAM PACKAGE
need_from_conda() {
    local folder=$CACHE/${2%%=*} conda
    PATH=$PATH:$folder/bin
    has "$1" && return
    obstacle="$1 is missing, and so are micromamba, mamba and conda, which could install it"
    conda=$(command -v micromamba || command -v mamba || command -v conda) || return
    obstacle="conda-forge's $2 could not be installed"
    "$conda" create -y -q -p "$folder" --override-channels -c conda-forge "$2" >&2
}

# need_from_crates PROGRAM VERSION [OPTION...]
need_from_crates() {
    PATH=$PATH:$CACHE/crates/bin
    obstacle="$1 is missing, and cargo could not install it"
    # An optimized build would take three times as long, and the tests would be no quicker.
    has "$1" || cargo install --locked --debug --config profile.dev.debug=false --root "$CACHE/crates" "$1@$2" "${@:3}"
}
