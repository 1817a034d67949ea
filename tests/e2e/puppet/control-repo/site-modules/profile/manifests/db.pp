# Keeps the loans.
class profile::db (Sensitive[String] $backup_key) {
  class { 'postgresql::globals':
    version => '15',
  }
  class { 'postgresql::server':
    listen_addresses => '*',
    port             => lookup('exports.sql.port'),
  }
  postgresql::server::db { 'loans':
    user     => 'loans',
    password => postgresql::postgresql_password('loans', lookup('exports.sql.secrets.password').unwrap),
  }
  file { '/etc/backup.key':
    content => $backup_key,
    mode    => '0600',
  }
}
