# @summary The blog's database: MariaDB on the `querying` export.
class role::wordpress::db::default {
  class { 'profile::mariadb':
    port     => lookup('exports.querying.port'),
    database => 'wordpress',
  }
  contain profile::mariadb
}
