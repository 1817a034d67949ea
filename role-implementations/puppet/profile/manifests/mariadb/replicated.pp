# @summary MariaDB as a master, or as a read-only replica that is seeded from one and follows it by GTID.
#
# Going from replica to master restarts nothing.
#
# @param port Where it listens.
# @param database The name of the database and of its user.
# @param address Its own address, from which it gets a server id that no other has.
# @param master The server to follow. With none, this is the master.
class profile::mariadb::replicated (
  Integer[1, 65535] $port,
  String[1] $database,
  String[1] $address,
  Optional[Profile::Server] $master = undef,
) {
  class { 'profile::mariadb':
    port      => $port,
    database  => $database,
    server_id => $address.split('[.]').reduce(0) |$sum, $part| { $sum * 256 + Integer($part, 10) },
  }
  contain profile::mariadb

  $ensure = $master ? { undef => absent, default => file }
  $source = [$database, $master.dig('host'), $master.dig('port'), $master.dig('tls')].filter |$it| { $it }.join(' ')
  $passwords = $master.then |$it| { profile::master_passwords($it, $profile::mariadb::password).unwrap }

  file {
    default:
      ensure  => $ensure,
      owner   => 'root',
      group   => 'root',
      require => Package['mariadb-server'],
      before  => Service['mariadb'],
      ;
    '/etc/mysql/mariadb.conf.d/91-replica.cnf':
      content => "[mysqld]\nread_only = 1\n",
      mode    => '0644',
      ;
    '/etc/mysql/master':
      content => Sensitive("${source}\n${passwords}"),
      mode    => '0600',
      ;
  }

  if $master {
    exec { 'follow-master':
      command => '/usr/local/sbin/mariadb-control follow',
      unless  => '/usr/local/sbin/mariadb-control follows',
      timeout => 0,
      require => Class['profile::mariadb'],
    }
  }
}
