# @summary Redis, which has each write on its disk before it acknowledges that.
#
# Puppet only writes new passwords and certificates. `redis-control reload` puts them into effect.
#
# @param port Where it listens.
# @param password By default the `redis` channel's.
# @param tls Whether clients must use TLS, and with `mutual` show a certificate. By default as the channel says.
class profile::redis (
  Integer[1, 65535] $port,
  Sensitive[Pattern[/\A\w+\z/]] $password = profile::own_password('redis', 'profile::redis::password'),
  Variant[Boolean, Enum['mutual']] $tls = lookup('exports.redis.tls', undef, 'first', false),
) {
  package { 'redis-server':
    ensure => installed,
  }

  $settings = {
    'port'     => $port,
    'password' => $password.unwrap,
    'digests'  => profile::accepted_passwords('redis', $password).map |$it| { sha256($it.unwrap) },
    'tls'      => $tls,
  }

  profile::tls_files { '/etc/redis/tls':
    owner   => 'redis',
    group   => 'redis',
    require => Package['redis-server'],
    before  => Service['redis-server'],
  }

  file {
    default:
      ensure  => file,
      owner   => 'root',
      group   => 'root',
      mode    => '0644',
      require => Package['redis-server'],
      before  => Service['redis-server'],
      ;
    '/etc/redis/redis.conf':
      content => Sensitive(epp('profile/redis/redis.conf.epp', $settings)),
      group   => 'redis',
      mode    => '0640',
      ;
    '/usr/local/sbin/redis-control':
      content => file('profile/redis/redis-control'),
      mode    => '0755',
      ;
  }

  service { 'redis-server':
    ensure => running,
  }
}
