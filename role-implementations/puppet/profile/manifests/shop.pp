# @summary The shop's code and settings, which its web servers and its workers share.
#
# @param master The database that takes writes.
# @param replicas The databases that take reads.
# @param queue The Redis server for jobs.
# @param instance What this instance calls itself in orders.
# @param db_password By default each database has its channel's. Otherwise the same as `profile::mariadb::password`.
class profile::shop (
  Profile::Server $master = profile::server('db_master', 'querying'),
  Array[Profile::Server] $replicas = profile::servers('db_slave', 'querying'),
  Profile::Server $queue = profile::server('work_queue', 'redis'),
  String[1] $instance = lookup('ancor.instance'),
  Optional[Variant[String, Sensitive[String]]] $db_password = undef,
) {
  $packages = ['ruby-activerecord', 'ruby-mysql2', 'ruby-sidekiq']
  package { $packages:
    ensure => installed,
  }

  $databases = ([$master] + $replicas).map |$it| {
    $it + { 'password' => $db_password.lest || { profile::password_of($it, 'profile::shop::db_password') } }
  }
  $settings = { 'instance' => $instance, 'databases' => $databases, 'queue' => $queue }

  file {
    default:
      ensure  => file,
      owner   => 'root',
      group   => 'root',
      mode    => '0644',
      require => Package[$packages],
      before  => Exec['create-tables'],
      ;
    '/srv/shop':
      ensure => directory,
      ;
    ['/run/shop', '/var/log/shop']:
      ensure => directory,
      owner  => 'www-data',
      ;
    '/srv/shop/tls.cnf':
      content => file('profile/shop/tls.cnf'),
      ;
    '/srv/shop/shop.rb':
      content => file('profile/shop/shop.rb'),
      ;
    '/srv/shop/settings.yaml':
      content => Sensitive(epp('profile/shop/settings.yaml.epp', $settings)),
      group   => 'www-data',
      mode    => '0640',
      ;
    '/usr/local/sbin/shop-control':
      content => file('profile/shop/shop-control'),
      mode    => '0755',
      ;
  }

  profile::tls_files { '/srv/shop/tls':
    owner  => 'www-data',
    group  => 'www-data',
    before => Exec['create-tables'],
  }

  exec { 'create-tables':
    command => 'ruby -r /srv/shop/shop -e Shop.connect -e Shop.create_tables && touch /srv/shop/has-tables',
    creates => '/srv/shop/has-tables',
    path    => ['/usr/bin', '/bin'],
  }
}
