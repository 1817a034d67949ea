lookup_options:
  profile::base::contacts: { merge: deep }
  '^profile::.*::\w+_key$': { convert_to: Sensitive }
profile::base::contacts: { night: pager }
apache::server_tokens: Prod
