# What every machine gets.
class profile::base (Hash $contacts) {
  $own = $facts['ancor']
  file { '/etc/motd':
    content => "${own['role']} ${own['index']} in ${getvar('region')}, ${contacts.get('day', 'nobody')} and ${contacts['night']}\n",
  }
}
