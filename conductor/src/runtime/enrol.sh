#!/bin/sh
# Writes ROOT/puppet.conf, which points an instance's Puppet agent at a master. Unless the instance has a
# certificate, prints a request for one. It needs the function of ssh/edit.sh.
#
#   enrol ROOT CERTNAME SERVER PORT ENVIRONMENT ADDRESS ROLE
set -eu

root=$1 ssl=$1/ssl certname=$2 server=$3 port=$4 environment=$5 address=$6 role=$7
PATH=$PATH:/opt/puppetlabs/puppet/bin

folder=/etc/puppetlabs/puppet
[ -d $folder ] || folder=/etc/puppet
usual=$folder/puppet.conf

# lines FILE SED_SCRIPT
lines() {
    [ ! -e "$1" ] || LC_ALL=C sed -E "$2" "$1"
}

# The system's puppet.conf must be left alone on a `static` host, which outlasts the instance, and
# on an image whose agent is set up for another master.
may_use_usual_file() {
    grep -qsxF "ssldir = $ssl" $usual && return
    [ ! -L "${root%/*}/claim" ] && ! grep -qsE '^[[:space:]]*(certname|server|server_list|srv_domain)[[:space:]]*=' $usual
}

# An agent that used its cached catalog would apply old data.
settings="certname = $certname
server = $server
serverport = $port
environment = $environment
ssldir = $ssl
usecacheonfailure = false"

if may_use_usual_file; then
    # In the system's file, the settings also apply to the agent's own scheduled runs.
    keys='certname|server|server_list|serverport|masterport|environment|ssldir|usecacheonfailure'
    kept=$(lines $usual "/^[[:space:]]*($keys)[[:space:]]*=|^\$/d")
    [ "$(printf '%s\n' "$kept" | grep -a '^\[' | tail -n 1)" = '[main]' ] || kept="$kept
[main]"
    mkdir -p $folder
    replace_file $usual "$kept
$settings"
    ln -sf $usual "$root/puppet.conf"
else
    # Two agents with one cache would delete each other's plugins, and share their locks.
    proxy=$(lines $usual '/^[[:space:]]*(http_proxy_[a-z]+|no_proxy)[[:space:]]*=/!d')
    [ ! -L "$root/puppet.conf" ] || rm "$root/puppet.conf"
    mkdir -p "$root/puppet"
    replace_file "$root/puppet.conf" "[main]
$settings
vardir = $root/puppet/cache
publicdir = $root/puppet/public
rundir = $root/puppet/run
$proxy"
fi

if [ -n "$address" ]; then
    kept=$(lines /etc/hosts '/ # ancor$/d')
    replace_file /etc/hosts "$kept
$address $server # ancor"
fi

is_whole() { openssl x509 -noout -in "$ssl/certs/$1.pem" 2>/dev/null; }
is_whole ca && is_whole "$certname" && [ "$(cat "$ssl/pp_role" 2>/dev/null)" = "$role" ] && exit

key=$ssl/private_keys/$certname.pem
mkdir -p "$ssl/private_keys"
rm -f "$ssl/certs/$certname.pem"
echo "$role" >"$ssl/pp_role"
umask 077
said=$(openssl genpkey -algorithm RSA -pkeyopt rsa_keygen_bits:3072 -out "$key" 2>&1) ||
    { echo "$said" && exit 1; }
PP_ROLE=1.3.6.1.4.1.34380.1.1.13
openssl req -new -sha256 -key "$key" -subj "/CN=$certname" -addext "$PP_ROLE=ASN1:UTF8String:$role"
