# @summary Varnish as a round-robin balancer that caches static files.
#
# Puppet only writes the VCL. `varnish-switch reload` puts it into effect without dropping a request.
#
# @param port Where it listens.
# @param backends What it balances over. Varnish rejects an empty list.
# @param cache_size The memory for cached files.
class profile::varnish (
  Integer[1, 65535] $port,
  Array[Struct[{ name => String, host => String, port => Integer }], 1] $backends,
  Pattern[/\A\d+[kmg]\z/] $cache_size = '64m',
) {
  package { 'varnish':
    ensure => installed,
  }

  file {
    default:
      ensure  => file,
      owner   => 'root',
      group   => 'root',
      mode    => '0644',
      require => Package['varnish'],
      before  => Service['varnish'],
      ;
    '/etc/default/varnish':
      content => epp('profile/varnish/default.epp', { 'port' => $port, 'cache_size' => $cache_size }),
      ;
    '/etc/varnish/default.vcl':
      content => epp('profile/varnish/default.vcl.epp', { 'backends' => $backends }),
      ;
    '/usr/local/sbin/varnish-switch':
      content => file('profile/varnish/varnish-switch'),
      mode    => '0755',
      ;
  }

  service { 'varnish':
    ensure => running,
  }
}
