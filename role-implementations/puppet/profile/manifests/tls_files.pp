# @summary Copies of the instance's cert.pem, key.pem and ca.pem, in the folder that the title names.
#
# Only root can read the originals. On an instance that has no certificate, this does nothing.
#
# @param owner The user who may read the key.
# @param group The group of the files.
define profile::tls_files (
  String[1] $owner,
  String[1] $group,
) {
  $tls = lookup('ancor', Hash, 'first', {})['tls']
  if $tls {
    file {
      default:
        ensure    => file,
        owner     => $owner,
        group     => $group,
        mode      => '0644',
        links     => follow,
        show_diff => false,
        backup    => false,
        ;
      $title:
        ensure => directory,
        mode   => '0755',
        ;
      "${title}/cert.pem":
        source => $tls['cert'],
        ;
      "${title}/key.pem":
        source => $tls['key'],
        mode   => '0600',
        ;
      "${title}/ca.pem":
        source => $tls['ca'],
        ;
    }
  }
}
