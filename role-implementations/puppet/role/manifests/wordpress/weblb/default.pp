# @summary The blog's balancer: Varnish on the `http` export, over the members of `webapp`.
class role::wordpress::weblb::default {
  $backends = lookup('imports.webapp').map |$name, $member| {
    { 'name' => $name, 'host' => $member['ip_address'], 'port' => $member['http']['port'] }
  }

  class { 'profile::varnish':
    port     => lookup('exports.http.port'),
    backends => $backends,
  }
  contain profile::varnish
}
