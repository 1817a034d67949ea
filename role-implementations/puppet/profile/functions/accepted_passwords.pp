# @summary The passwords that a server must accept now. There are several while its password is being rotated.
#
# @param channel The channel that it exports.
# @param password Its current password, which may be the channel's or one from its data.
# @return They include `password`. They are sorted, so the list stays the same when another one becomes current.
function profile::accepted_passwords(
  String[1] $channel,
  Variant[String, Sensitive[String]] $password,
) >> Array[Sensitive[String]] {
  $current = $password.unwrap
  $secrets = lookup('exports', Hash, 'first', {}).dig($channel, 'accepted_secrets').lest || { Hash([]) }
  $lists = $secrets.values.map |$list| { $list.unwrap.map |$it| { $it.unwrap } }
  # `in` would ignore case.
  $matching = $lists.filter |$list| { $list.any |$it| { compare($it, $current, false) == 0 } }
  ([$current] + $matching.flatten).unique.sort.map |$it| { Sensitive($it) }
}
