# @summary The blog's application: WordPress on the `http` export, with its posts in `db`.
class role::wordpress::webapp::default {
  $members = lookup('imports.db').values
  if $members.length != 1 {
    fail("WordPress needs exactly one instance of db, and there are ${members.length}")
  }

  class { 'profile::wordpress':
    port    => lookup('exports.http.port'),
    db_host => $members[0]['ip_address'],
    db_port => $members[0]['querying']['port'],
  }
  contain profile::wordpress
}
