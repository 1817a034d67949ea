# @summary Debian's WordPress under Apache. The first instance to reach the database installs the blog.
#
# Uploads are kept in the database, so an instance has no data of its own.
#
# @param port Where it listens.
# @param db The database.
# @param db_password By default its channel's. Otherwise the same as `profile::mariadb::password`.
# @param blog_title The title at installation.
# @param admin_password
#   Of the user `admin`, at installation. Without one, a random one is written to
#   /root/wordpress-admin-password on every instance.
class profile::wordpress (
  Integer[1, 65535] $port,
  Profile::Server $db,
  Variant[String, Sensitive[String]] $db_password = profile::password_of($db, 'profile::wordpress::db_password'),
  String $blog_title = 'Blog',
  Optional[Variant[String[1], Sensitive[String]]] $admin_password = undef,
) {
  $packages = ['wordpress', 'wordpress-theme-twentytwentythree', 'apache2', 'libapache2-mod-php', 'php-mysql']
  package { $packages:
    ensure => installed,
  }

  $settings = {
    'DB_HOST'             => "${db['host']}:${db['port']}",
    'GIVEN_DB_PASSWORD'   => $db_password.unwrap,
    'BLOG_TITLE'          => $blog_title,
    'BLOG_ADMIN_PASSWORD' => String($admin_password.unwrap),
  }
  $tls_settings = if $db['tls'] { Hash(['DB_TLS', String($db['tls'])]) } else { Hash([]) }

  profile::tls_files { '/etc/wordpress/tls':
    owner   => 'www-data',
    group   => 'www-data',
    require => Package[$packages],
    before  => File['/etc/wordpress/config-default.php'],
  }

  if $db['tls'] {
    file { '/var/lib/wordpress/wp-content/db.php':
      ensure  => file,
      owner   => 'root',
      group   => 'root',
      mode    => '0644',
      content => file('profile/wordpress/db.php'),
      require => File['/usr/local/share/wordpress/connect.php'],
      before  => File['/etc/wordpress/config-default.php'],
    }
  }

  file {
    default:
      ensure  => file,
      owner   => 'root',
      group   => 'root',
      mode    => '0644',
      require => Package[$packages],
      before  => Exec['install-wordpress'],
      ;
    '/etc/apache2/ports.conf':
      content => "Listen ${port}\n",
      ;
    '/etc/apache2/sites-available/000-default.conf':
      content => file('profile/wordpress/apache.conf'),
      ;
    '/etc/apache2/conf-enabled/other-vhosts-access-log.conf':
      ensure => absent,
      ;
    '/etc/wordpress/config-default.php':
      content => Sensitive(epp('profile/wordpress/config.php.epp', { 'settings' => $settings + $tls_settings })),
      group   => 'www-data',
      mode    => '0640',
      ;
    ['/var/lib/wordpress/wp-content/mu-plugins', '/usr/local/share/wordpress']:
      ensure => directory,
      ;
    '/usr/local/share/wordpress/connect.php':
      content => file('profile/wordpress/connect.php'),
      ;
    '/var/lib/wordpress/wp-content/mu-plugins/offline.php':
      content => file('profile/wordpress/offline.php'),
      ;
    '/var/lib/wordpress/wp-content/mu-plugins/uploads.php':
      content => file('profile/wordpress/uploads.php'),
      ;
    '/usr/local/share/wordpress/serve-upload.php':
      content => file('profile/wordpress/serve-upload.php'),
      ;
    '/usr/local/share/install-wordpress.php':
      content => file('profile/wordpress/install.php'),
      ;
  }

  exec { 'install-wordpress':
    command => 'php /usr/local/share/install-wordpress.php',
    unless  => 'php /usr/local/share/install-wordpress.php --check',
    path    => ['/usr/bin', '/bin'],
    timeout => 0,
  }

  service { 'apache2':
    ensure  => running,
    require => Exec['install-wordpress'],
  }
}
