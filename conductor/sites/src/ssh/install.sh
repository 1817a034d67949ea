#!/bin/sh
# Installs what a host lacks. Each argument is a Debian package, or PROGRAM=PACKAGE. With PROGRAM,PROGRAM=PACKAGE,
# either program is enough.
set -eu
export PATH="$PATH:/opt/puppetlabs/bin" DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1 LC_ALL=C.UTF-8 LANGUAGE=

missing=
for wanted; do
    case $wanted in
    *,*=*) programs=${wanted%=*} && { command -v "${programs%,*}" || command -v "${programs#*,}"; } >/dev/null && continue ;;
    *=*) command -v "${wanted%=*}" >/dev/null && continue ;;
    *)
        # Package names are Debian's, so on another system the role must install its own packages.
        command -v dpkg-query >/dev/null || continue
        # shellcheck disable=SC2016 # dpkg's own variable
        [ "$(dpkg-query -W -f '${db:Status-Status}' "$wanted" 2>/dev/null)" != installed ] || continue
        ;;
    esac
    missing="$missing ${wanted#*=}"
done
policy=/usr/sbin/policy-rc.d
# Continue if a killed run left its policy file behind, since no package would ever start a service again.
[ -n "$missing" ] || grep -qs 'while ancor installs' $policy || exit 0
if ! command -v apt-get >/dev/null; then
    echo "it lacks$missing, and has no apt. Install that on the host or in its image"
    exit 1
fi

# Take a lock, because an earlier run can outlive the conductor that started it.
exec 9>/run/ancor-equip.lock
! command -v flock >/dev/null || flock 9

# Prevent packages from starting their services before the role has configured them.
if [ ! -e $policy ] || grep -q 'while ancor installs' $policy; then
    trap 'rm -f $policy' EXIT
    printf '#!/bin/sh\n# Only while ancor installs packages.\nexit 101\n' >$policy
    chmod +x $policy
fi
[ -n "$missing" ] || exit 0

# Retry, because just after boot a timer may hold apt's locks, or the network may be down. Without Error-Mode, apt exits
# 0 when a mirror does not answer. Old versions of apt ignore this option, but would refuse `--error-on`.
for pause in 0 1 2 4 6 8; do
    sleep $pause
    failure=$(apt-get -qq -o APT::Update::Error-Mode=any update 2>&1) && failure= && break
done 9>&-
# Debian's own Puppet lacks the core types. Where those are not packaged separately, Puppet's package has them.
case "$missing " in
*" puppet-agent "*)
    for package in ${CORE_TYPES-}; do
        ! apt-cache policy "$package" | grep -q 'Candidate: [0-9]' || missing="$missing $package"
    done
    ;;
esac
# The package is named `puppet` up to Debian 11 and Ubuntu 22.04.
apt-cache policy puppet-agent | grep -q 'Candidate: [0-9]' || missing=$(echo "$missing" | sed 's/ puppet-agent/ puppet/')
# Install even if the update failed, since these packages may come from another source. Without --force-confold, dpkg
# would stop to ask about a configuration file that the host already has.
# shellcheck disable=SC2086 # one word for each package
apt-get -qy -o DPkg::Lock::Timeout=600 -o DPkg::Options::=--force-confold install --no-install-recommends --no-upgrade \
    $missing </dev/null 9>&- && exit
[ -z "$failure" ] || printf '%s\n' "$failure" "apt could not update its lists. Check the host's network, and its apt sources" >&2
exit 1
