#!/bin/sh
# Installs what a host lacks. Each argument is a Debian package, or PROGRAM=PACKAGE.
set -eu
export PATH="$PATH:/opt/puppetlabs/bin" DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1 LC_ALL=C.UTF-8 LANGUAGE=

missing=
for wanted; do
    case $wanted in
    *=*) command -v "${wanted%=*}" >/dev/null && continue ;;
    *)
        # Packages are named as Debian has them, so on another system they are the role's to install.
        command -v dpkg-query >/dev/null || continue
        # shellcheck disable=SC2016 # dpkg's own variable
        [ "$(dpkg-query -W -f '${db:Status-Status}' "$wanted" 2>/dev/null)" != installed ] || continue
        ;;
    esac
    missing="$missing ${wanted#*=}"
done
policy=/usr/sbin/policy-rc.d
# A run that was killed has left its policy behind, under which no package would ever start a service.
[ -n "$missing" ] || grep -qs 'while ancor installs' $policy || exit 0
if ! command -v apt-get >/dev/null; then
    echo "it lacks$missing, and has no apt. Install that on the host or in its image"
    exit 1
fi

# A run can outlive the conductor that started it.
exec 9>/run/ancor-equip.lock
! command -v flock >/dev/null || flock 9

# No package is to start its service before the role has configured that.
if [ ! -e $policy ] || grep -q 'while ancor installs' $policy; then
    trap 'rm -f $policy' EXIT
    printf '#!/bin/sh\n# Only while ancor installs packages.\nexit 101\n' >$policy
    chmod +x $policy
fi
[ -n "$missing" ] || exit 0

# On a machine that has just booted, a timer may have apt's locks, or the network may not be up. Without the
# option, apt exits 0 when a mirror does not answer. A version that would refuse `--error-on` ignores this form.
for pause in 0 1 2 4 6 8; do
    sleep $pause
    failure=$(apt-get -qq -o APT::Update::Error-Mode=any update 2>&1) && failure= && break
done 9>&-
# Its name up to Debian 11 and Ubuntu 22.04.
apt-cache policy puppet-agent | grep -q 'Candidate: [0-9]' || missing=$(echo "$missing" | sed 's/ puppet-agent/ puppet/')
# The source that fails may not be one that these packages come from. dpkg would stop to ask about a
# configuration file that the host has already.
# shellcheck disable=SC2086 # one word for each package
apt-get -qy -o DPkg::Lock::Timeout=600 -o DPkg::Options::=--force-confold install --no-install-recommends --no-upgrade \
    $missing </dev/null 9>&- && exit
[ -z "$failure" ] || printf '%s\n' "$failure" "apt could not update its lists. Check the host's network, and its apt sources" >&2
exit 1
