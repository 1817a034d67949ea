# @summary The URL of a member that speaks HTTP.
#
# @param server The member.
# @return It has no path, and begins with `https` if the channel has TLS.
function profile::url(Profile::Server $server) >> String {
  $scheme = if $server['tls'] { 'https' } else { 'http' }
  "${scheme}://${server['host']}:${server['port']}"
}
