# @summary PostgreSQL with one database, and a user of the same name who owns it.
#
# Puppet only writes the settings. `postgresql-control` runs the server, and puts new ones into effect.
#
# @param port Where it listens.
# @param database The name of the database and of its user.
# @param password That user's, and the user `replica`'s. By default the `sql` channel's.
# @param master The server to follow. With none, this is the master.
class profile::postgresql (
  Integer[1, 65535] $port,
  Pattern[/\A[a-z][a-z0-9_]*\z/] $database = 'app',
  Sensitive[Pattern[/\A\w+\z/]] $password = profile::own_password('sql', 'profile::postgresql::password'),
  Optional[Profile::Server] $master = undef,
) {
  package { 'postgresql':
    ensure => installed,
  }

  $channel = lookup('exports', Hash, 'first', {})['sql'].lest || { Hash([]) }
  $tls = $channel['tls'].lest || { false }
  $keys = '/etc/postgresql/tls'

  $source = $master.then |$it| {
    $verification = if $it['tls'] { " sslmode=verify-full sslrootcert=${keys}/ca.pem sslcert=${keys}/cert.pem sslkey=${keys}/key.pem" }
    "host=${it['host']} port=${it['port']} user=replica passfile=/etc/postgresql/passfile${verification}"
  }

  # A replica has its master's logins, so a secret that it does not share with the master means nothing to it.
  $own = profile::accepted_passwords('sql', $password).map |$it| { "${profile::base64($it)}\n" }
  $masters = $master.dig('password').then |$it| { "${profile::base64($it)}\n" }
  $is_shared = $masters == undef or $own.any |$it| { compare($it, $masters, false) == 0 }
  $accepted = if $is_shared and $tls != 'mutual' { $own.join } else { '' }

  $access = { 'database' => $database, 'tls' => $tls }
  $roles = $channel['allowed_roles'].lest || { [] }

  file {
    default:
      ensure  => file,
      owner   => 'root',
      group   => 'postgres',
      mode    => '0640',
      require => Package['postgresql'],
      ;
    '/etc/postgresql/server.conf':
      content => Sensitive(epp('profile/postgresql/server.conf.epp', { 'port' => $port, 'source' => $source, 'tls' => $tls })),
      ;
    '/etc/postgresql/database.sql':
      content => Sensitive(epp('profile/postgresql/database.sql.epp', { 'database' => $database, 'password' => $password.unwrap })),
      ;
    '/etc/postgresql/database-name':
      content => "${database}\n",
      ;
    '/etc/postgresql/access-usual.conf':
      content => epp('profile/postgresql/access.conf.epp', $access + { 'is_rotating' => false }),
      ;
    '/etc/postgresql/access-rotating.conf':
      content => epp('profile/postgresql/access.conf.epp', $access + { 'is_rotating' => true }),
      ;
    '/etc/postgresql/importers.conf':
      content => $roles.map |$it| { "importers \"${it}\" \"${database}\"\nimporters \"${it}\" replica\n" }.join,
      ;
    '/etc/postgresql/accepted-passwords':
      content => Sensitive($accepted),
      ;
    '/etc/postgresql/master-passwords':
      content => $master.then |$it| { profile::master_passwords($it, $password) }.lest || { '' },
      mode    => '0600',
      ;
    '/etc/pam.d/postgresql-rotating':
      content => file('profile/postgresql/pam.conf'),
      ;
    '/usr/local/sbin/postgresql-check-password':
      content => file('profile/postgresql/postgresql-check-password'),
      mode    => '0750',
      ;
    '/usr/local/lib/postgresql-backups.sh':
      content => file('profile/postgresql/postgresql-backups.sh'),
      ;
    '/usr/local/sbin/postgresql-control':
      content => file('profile/postgresql/postgresql-control'),
      group   => 'root',
      mode    => '0755',
      ;
  }

  profile::tls_files { $keys:
    owner   => 'postgres',
    group   => 'postgres',
    require => Package['postgresql'],
  }

  profile::unused_service { 'postgresql':
    require => Package['postgresql'],
  }
}
