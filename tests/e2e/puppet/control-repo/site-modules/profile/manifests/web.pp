# Serves the library's pages.
class profile::web (String $title_text, Sensitive[String] $mail_key) {
  class { 'apache':
    default_vhost => false,
    mpm_module    => 'event',
  }
  apache::vhost { 'library':
    port    => lookup('exports.http.port'),
    docroot => '/srv/library',
  }
  file { '/srv/library/index.html':
    content => epp('profile/index.html.epp', { 'title' => $title_text, 'opens' => profile::opening_hour() }),
  }
  file { '/srv/library/static':
    ensure  => directory,
    recurse => true,
    source  => 'puppet:///modules/profile/static',
  }
  file { '/etc/mail.key':
    content => $mail_key,
    mode    => '0600',
  }
  cron { 'reminders':
    command => '/bin/true',
    hour    => 6,
    minute  => 0,
  }
}
