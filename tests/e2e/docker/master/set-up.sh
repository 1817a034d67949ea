#!/bin/sh
# Makes this instance a Puppet master for the code beside this script, as the manual says to.
#
#   set-up.sh ANCOR_ADDRESS
set -eu

# No metadata probe, and no update check.
mkdir -p /etc/facter
echo 'facts: { blocklist: [EC2, gce, az_metadata, "cloud.provider"] }' >/etc/facter/facter.conf
echo 'product: { check-for-updates: false }, dropsonde: { enabled: false }' \
    >/etc/puppet/puppetserver/conf.d/offline.conf

echo "$1 ancor.test" >>/etc/hosts
echo '127.0.0.1 puppet' >>/etc/hosts
cat >/etc/puppet/puppet.conf <<END
[main]
certname = puppet
server = puppet
keylength = 2048
strict = error
strict_variables = true
[server]
reports = http
reporturl = https://puppet:$(cat token)@ancor.test:18443/v1/webhook/puppet
END
cp -r code /etc/puppet/
install -o puppet -m 600 token /etc/puppet/ancor-token

puppetserver ca setup
puppetserver ca generate --ca-client --certname ancor.test --subject-alt-names "IP:$1"

echo 'JAVA_ARGS="-Xmx512m -XX:TieredStopAtLevel=1 -XX:+UseSerialGC"' >>/etc/default/puppetserver
setsid -f puppetserver foreground </dev/null >server.log 2>&1
timeout 1200 sh -c 'until grep -q "successfully started" server.log; do sleep 0.5; done' ||
    { cat server.log && exit 1; }
