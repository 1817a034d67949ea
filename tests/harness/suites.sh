# shellcheck shell=bash disable=SC2034 # tests/run uses these variables
# The suites: which tests each has, and what must be installed for it. tests/run sources this file.

QUICK=(lint crates cli schema disk)
# These suites are slow, or use a real service.
SLOW=(faults local backups notify puppet install browser mongodb schemathesis upgrade docker hosts clouds)

# The suites that need only Rust and python3.
RUST=(crates cli faults local)

# The suites whose tests must be able to reach containers.
ON_THE_ENGINE=(upgrade docker hosts clouds)

# The other suites whose services use the CPU throughout a test. Such a test takes up to three times
# as long when many tests run at once, so these suites run with less parallelism.
WITH_A_BUSY_SERVICE=(browser mongodb)

# The modules of conductor/tests/simulated that make up `faults`. `crates` has the other tests
# outside tests/e2e.
FAULT_MODULES=(crashes deaths rotations)

# The module of tests/e2e that holds each suite. `cli` has the other modules.
declare -A MODULES=(
    [local]=local
    [backups]=backups
    [notify]=notify
    [puppet]=puppet
    [schema]=schema
    [disk]=store::full_disk
    [install]=install
    [browser]=browser
    [mongodb]=mongodb
    [schemathesis]=schemathesis
    [upgrade]=upgrade
    [docker]=docker
    [hosts]=hosts
    [clouds]=clouds
)

# is_among WORD ITEM...
is_among() { [[ " ${*:2} " == *" $1 "* ]]; }

# Prints SUITE=BINARY::MODULE for each module that is named above.
list_modules() {
    local suite
    for suite in "${!MODULES[@]}"; do echo "$suite=e2e::${MODULES[$suite]}"; done
    printf 'faults=simulated::%s\n' "${FAULT_MODULES[@]}"
}

# Prints a suite's tests as a filter for nextest.
filter_of() {
    local IFS='|'
    case $1 in
    faults) echo "binary(simulated) and test(/^(${FAULT_MODULES[*]})::/)" ;;
    crates) echo "not binary(e2e) and not ($(filter_of faults))" ;;
    cli) echo "binary(e2e) and not test(/^(${MODULES[*]})::/)" ;;
    *) echo "binary(e2e) and test(/^${MODULES[$1]}::/)" ;;
    esac
}

# Each set_up function either succeeds, or fails with the reason in $obstacle.

set_up_basics() {
    need cc build-essential && need python3 || return
    # The tests start python3 hundreds of times. An empty virtual environment starts faster than a
    # version manager's shim or a large site-packages, especially if it may cache bytecode.
    obstacle="python3 cannot make a virtual environment"
    base_python=$(python3 -c 'import sys; print(sys.executable)')
    "$base_python" -m venv --without-pip "$ANCOR_TEST_RUN/python" || return
    mkdir "$ANCOR_TEST_RUN/bin"
    PATH=$ANCOR_TEST_RUN/bin:$ANCOR_TEST_RUN/python/bin:$PATH
    unset PYTHONDONTWRITEBYTECODE
    # Clippy compiles the project's own crates, so that one build serves the linter and the tests.
    cargo clippy --version >/dev/null 2>&1 || rustup component add clippy || true
    ! cargo clippy --version >/dev/null 2>&1 || export RUSTC_WORKSPACE_WRAPPER=clippy-driver
    need_from_crates cargo-nextest 0.9.143 --no-default-features --features default-no-update
}

set_up_lint() {
    need shellcheck && need puppet-lint || return
    obstacle="rustfmt or clippy is missing, and rustup could not add it"
    cargo fmt --version >/dev/null 2>&1 || rustup component add rustfmt || return
    cargo clippy --version >/dev/null 2>&1 || return
    need_from_pypi linters ruff==0.14.0 mypy==1.18.2
}

# With `ip`, root can confine the tests to loopback. The tests also run if `ip` is missing.
set_up_cli() { ((EUID != 0)) || need ip iproute2 || true; }
set_up_crates() { set_up_cli; }
set_up_faults() { set_up_cli; }
set_up_local() { need openssl && set_up_cli; }

# moto stands in for S3, and a mount namespace provides a small disk for the repository.
set_up_backups() { need restic && need_moto && set_up_disk; }

set_up_notify() { need_from_pypi notify aiosmtpd==1.4.6 standardwebhooks==1.0.0; }

# The modules are those of tests/e2e/puppet/control-repo/Puppetfile.
set_up_puppet() {
    local module missing=()
    [[ ! -e $ANCOR_TEST_RUN/bin/puppet ]] || return 0
    need puppet puppet-agent && need eyaml hiera-eyaml || return
    for module in apache concat haproxy postgresql stdlib; do
        [[ -e /usr/share/puppet/modules/$module ]] || missing+=("puppet-module-puppetlabs-$module")
    done
    obstacle="${missing[*]} could not be installed"
    ((${#missing[@]} == 0)) || apt_install "${missing[@]}" || return
    obstacle="Debian 13's Puppet 8 could not be downloaded"
    tests/labs/puppet8 "$CACHE/puppet8" && ln -sfn "$CACHE/puppet8" "$ANCOR_TEST_RUN/puppet8" || return
    add_ruby_cache puppet8 "$CACHE/puppet8/puppet" && add_ruby_cache puppet "$(type -P puppet)"
}

# add_ruby_cache NAME PROGRAM: puts a command on the PATH that runs a Ruby program with tests/labs/ruby-cache.rb.
add_ruby_cache() {
    cp tests/labs/ruby-cache.rb "$ANCOR_TEST_RUN"
    printf '#!/bin/sh\nRUBYOPT=%q exec %q "$@"\n' "-r$ANCOR_TEST_RUN/ruby-cache.rb" "$2" >"$ANCOR_TEST_RUN/bin/$1"
    chmod +x "$ANCOR_TEST_RUN/bin/$1"
}

set_up_schema() { need_from_pypi schema check-jsonschema==0.40.0; }

set_up_disk() {
    obstacle="this user cannot make a mount namespace"
    unshare --map-root-user --mount true 2>/dev/null
}

# The quick start runs as the user `nobody`, who can use only the system's python3.
set_up_install() { need git && need man man-db && need zsh && need /usr/bin/python3 python3; }

set_up_browser() { need chromium && need chromedriver chromium-driver; }

# Debian has no MongoDB.
set_up_mongodb() { need_from_conda mongod 'mongodb=8'; }

set_up_schemathesis() { need_from_pypi schemathesis schemathesis==4.32.5; }

set_up_upgrade() { need git && set_up_docker; }

set_up_docker() {
    need docker docker.io && need mmdebstrap && need wrk && need restic || return
    # mmdebstrap needs newuidmap to work without root.
    ((EUID == 0)) || need newuidmap uidmap || return
    # Other distributions do not have the keys of Debian's archive.
    [[ -e /usr/share/keyrings/debian-archive-keyring.gpg ]] || apt_install debian-archive-keyring || true
    set_up_puppet && need_compose && need_engine
}

# Debian 12 has only Compose 1, which reads few of today's files.
need_compose() {
    docker compose version >/dev/null 2>&1 || [[ $(docker-compose version --short 2>/dev/null) =~ ^(v?[2-9]|dev) ]] && return
    need_from_conda "$CACHE/docker-compose/bin/docker-compose" 'docker-compose=5' && PATH=$CACHE/docker-compose/bin:$PATH
}

set_up_hosts() { set_up_upgrade && need ssh openssh-client; }

set_up_clouds() { set_up_docker && need ssh openssh-client && need_moto; }

# moto's `server` extra would install the dependencies of all its services, so Flask is named here.
need_moto() { need_from_pypi moto 'moto[ec2,iam,s3]==5.2.7' flask flask-cors; }
