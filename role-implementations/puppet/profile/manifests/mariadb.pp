# @summary MariaDB with one database, and a user of the same name who owns it.
#
# The user may connect from any address: the firewall decides who reaches the port.
#
# @param port Where it listens.
# @param database The name of the database and of its user.
# @param password The user's password.
class profile::mariadb (
  Integer[1, 65535] $port,
  Pattern[/\A[a-z][a-z0-9_]*\z/] $database,
  String $password = $database,
) {
  package { 'mariadb-server':
    ensure => installed,
  }

  file {
    default:
      ensure  => file,
      owner   => 'root',
      group   => 'root',
      require => Package['mariadb-server'],
      ;
    '/etc/mysql/mariadb.conf.d/90-channel.cnf':
      content => epp('profile/mariadb/server.cnf.epp', { 'port' => $port }),
      mode    => '0644',
      notify  => Service['mariadb'],
      ;
    '/etc/mysql/database.sql':
      content   => epp('profile/mariadb/database.sql.epp', { 'database' => $database, 'password' => $password }),
      mode      => '0600',
      show_diff => false,
      ;
  }

  service { 'mariadb':
    ensure => running,
  }

  # The copy records what has been applied, so that a failed run is repeated.
  exec { 'create-database':
    command => 'mariadb </etc/mysql/database.sql && cp -p /etc/mysql/database.sql /var/lib/mysql/applied.sql',
    unless  => 'cmp -s /etc/mysql/database.sql /var/lib/mysql/applied.sql',
    path    => ['/usr/bin', '/bin'],
    require => [Service['mariadb'], File['/etc/mysql/database.sql']],
  }
}
