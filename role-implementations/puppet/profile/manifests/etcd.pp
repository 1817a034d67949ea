# @summary etcd, which `etcd-control` runs, adds to its cluster and takes out of it.
#
# @param peers The members that it knows of, and itself, at their ports for each other.
# @param clients The same, at their ports for clients.
# @param password Of the user `root`, with no space, at which etcdctl would cut it. By default the `client` channel's.
# @param history
#   How long it keeps a revision that a later one has replaced, or `0` for ever. etcd takes no more writes once its keys
#   and their history fill 2 GiB. A member reads this when it starts.
class profile::etcd (
  Array[Profile::Server] $peers,
  Array[Profile::Server] $clients,
  Variant[Pattern[/\A\S+\z/], Sensitive[Pattern[/\A\S+\z/]]] $password = profile::own_password('client', 'profile::etcd::password'),
  Variant[Integer[0, 0], Pattern[/\A(0|[1-9][0-9]*[smh])\z/]] $history = '10m',
) {
  $packages = ['etcd-server', 'etcd-client']
  package { $packages:
    ensure => installed,
  }

  $exports = lookup('exports', Hash, 'first', {})
  if $exports.dig('metrics', 'tls') {
    fail('etcd publishes its metrics without TLS: remove `tls` from the export `metrics`')
  }
  $tls = ['client', 'peer'].map |$it| { $exports.dig($it, 'tls').lest || { false } }

  $cluster = $peers.map |$it| { "${it['name']}=${profile::url($it)}" }
  $others = $clients.filter |$it| { $it['name'] != lookup('ancor.instance') }.map |$it| { profile::url($it) }

  # etcd takes the name in a certificate for the user. A user has only one password, so each password has its own user.
  $users = if $tls[0] == 'mutual' {
    ([lookup('ancor.role')] + $exports['client']['allowed_roles']).unique.sort
  } else {
    profile::accepted_passwords('client', $password).map |$it| { "client-${sha256($it.unwrap)[0, 12]} ${it.unwrap}" }
  }

  file {
    default:
      ensure  => file,
      owner   => 'root',
      group   => 'root',
      require => Package[$packages],
      ;
    '/etc/etcd-members':
      content => "${cluster.join(',')} ${others.join(',')}\n",
      mode    => '0644',
      ;
    '/etc/etcd-password':
      content => Sensitive($password.unwrap),
      mode    => '0600',
      ;
    '/etc/etcd-users':
      content => Sensitive("${users.join("\n")}\n"),
      mode    => '0600',
      ;
    '/etc/etcd-tls-modes':
      content => "${tls.join(' ')}\n",
      mode    => '0644',
      ;
    '/etc/etcd-history':
      content => "${history}\n",
      mode    => '0644',
      ;
    '/usr/local/lib/etcd-logins.sh':
      content => file('profile/etcd/etcd-logins.sh'),
      mode    => '0644',
      ;
    '/usr/local/lib/etcd-backups.sh':
      content => file('profile/etcd/etcd-backups.sh'),
      mode    => '0644',
      ;
    '/usr/local/sbin/etcd-control':
      content => file('profile/etcd/etcd-control'),
      mode    => '0755',
      ;
  }

  profile::tls_files { '/etc/etcd-tls':
    owner   => 'etcd',
    group   => 'etcd',
    require => Package[$packages],
  }

  profile::unused_service { 'etcd':
    require => Package[$packages],
  }
}
