# @summary The members of a role that this instance imports.
#
# @param role The imported role.
# @param channel One of its channels.
# @return Each with the channel's secret `password` and its `tls`, if it has those.
function profile::servers(String[1] $role, String[1] $channel) >> Array[Profile::Server] {
  $members = lookup('imports')[$role]
  unless $members {
    fail("this role must import ${channel} from ${role}")
  }
  $members.map |$name, $member| {
    {
      'name'     => $name,
      'host'     => $member['ip_address'],
      'port'     => $member[$channel]['port'],
      'password' => $member.dig($channel, 'secrets', 'password').then |$it| { Sensitive($it.unwrap) },
      'tls'      => $member.dig($channel, 'tls'),
    }
  }
}
