# @summary MariaDB with one database, and a user of the same name who owns it.
#
# The user may connect from any address: the firewall decides who reaches the port. Users are not
# replicated, so each server has those that its own data calls for.
#
# @param port Where it listens.
# @param database The name of the database and of its user.
# @param password The user's password. By default the `querying` channel's.
# @param server_id Turns the binary log on, and lets the user `replica` read it with the same password.
# @param tls Whether clients must use TLS, and with `mutual` show a certificate. By default as the channel says.
# @param allowed_roles With `mutual`, the roles that may log in. MariaDB can enforce only a list of one.
class profile::mariadb (
  Integer[1, 65535] $port,
  Pattern[/\A[a-z][a-z0-9_]*\z/] $database,
  Variant[String[1], Sensitive[String[1]]] $password = profile::own_password('querying', 'profile::mariadb::password'),
  Optional[Integer[1, 4294967295]] $server_id = undef,
  Variant[Boolean, Enum['mutual']] $tls = lookup('exports.querying.tls', undef, 'first', false),
  Array[Pattern[/\A[\w-]+\z/]] $allowed_roles = lookup('exports.querying.allowed_roles', undef, 'first', []),
) {
  package { 'mariadb-server':
    ensure => installed,
  }

  $server = { 'port' => $port, 'server_id' => $server_id, 'has_tls' => $tls != false }
  $users = {
    'database'        => $database,
    'passwords'       => profile::accepted_passwords('querying', $password).map |$it| { profile::base64($it) },
    'is_replicated'   => $server_id != undef,
    'tls_requirement' => $tls ? {
      false   => 'NONE',
      true    => 'SSL',
      default => if $allowed_roles.length == 1 { "SUBJECT '/CN=${allowed_roles[0]}'" } else { 'X509' },
    },
  }

  profile::tls_files { '/etc/mysql/tls':
    owner   => 'mysql',
    group   => 'mysql',
    require => Package['mariadb-server'],
    before  => Service['mariadb'],
  }

  file {
    default:
      ensure  => file,
      owner   => 'root',
      group   => 'root',
      require => Package['mariadb-server'],
      ;
    '/etc/mysql/mariadb.conf.d/90-channel.cnf':
      content => epp('profile/mariadb/server.cnf.epp', $server),
      mode    => '0644',
      notify  => Service['mariadb'],
      ;
    '/etc/mysql/database.sql':
      content => Sensitive(epp('profile/mariadb/database.sql.epp', $users)),
      mode    => '0600',
      ;
    '/etc/mysql/database-name':
      content => "${database}\n",
      mode    => '0644',
      ;
    '/usr/local/lib/mariadb-backups.sh':
      content => file('profile/mariadb/mariadb-backups.sh'),
      mode    => '0644',
      ;
    '/usr/local/sbin/mariadb-control':
      content => file('profile/mariadb/mariadb-control'),
      mode    => '0755',
      ;
  }

  exec { 'forget-demotion':
    command => '/usr/local/sbin/mariadb-control forget-demotion',
    onlyif  => '/usr/local/sbin/mariadb-control has-former-demotion',
    require => File['/usr/local/sbin/mariadb-control'],
    notify  => Service['mariadb'],
  }

  service { 'mariadb':
    ensure => running,
  }

  if $tls {
    exec { 'load-certificates':
      command => '/usr/local/sbin/mariadb-control load-certificates',
      unless  => '/usr/local/sbin/mariadb-control has-certificates',
      require => Service['mariadb'],
    }
  }

  # The copy records what has been applied, so that a failed run is repeated.
  exec { 'create-database':
    command => 'mariadb </etc/mysql/database.sql && cp -p /etc/mysql/database.sql /var/lib/mysql/applied.sql',
    unless  => 'cmp -s /etc/mysql/database.sql /var/lib/mysql/applied.sql',
    path    => ['/usr/bin', '/bin'],
    require => [Service['mariadb'], File['/etc/mysql/database.sql']],
  }
}
