# Balances requests over the web servers.
class profile::lb {
  class { 'haproxy':
    restart_command  => 'systemctl reload haproxy',
    global_options   => { 'user' => 'haproxy', 'group' => 'haproxy', 'maxconn' => '500' },
    defaults_options => {
      'mode'    => 'http',
      'option'  => ['http-server-close', 'idle-close-on-response'],
      'timeout' => ['connect 5s', 'client 10m', 'server 10m'],
    },
  }
  haproxy::listen { 'web':
    collect_exported => false,
    ipaddress        => '0.0.0.0',
    ports            => String(lookup('exports.http.port')),
    options          => { 'balance' => 'roundrobin' },
  }
  lookup('imports.web').each |$name, $member| {
    haproxy::balancermember { $name:
      listening_service => 'web',
      server_names      => $name,
      ipaddresses       => $member['ip_address'],
      ports             => String($member['http']['port']),
    }
  }
}
