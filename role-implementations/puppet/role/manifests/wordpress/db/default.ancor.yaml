packages: [mariadb-server]
stateful: true
ready: test "$(mariadb -NBe 'SELECT @@port' wordpress)" = "$ANCOR_PORT_QUERYING"
# Puppet applies a new password to the running server. Its port never changes in place.
reload: mariadb-admin flush-privileges
drain: |
  busy="SELECT COUNT(*) FROM information_schema.processlist WHERE user = 'wordpress' AND command != 'Sleep'"
  while count=$(mariadb -NBe "$busy") && [ "$count" != 0 ]; do sleep 0.1; done
terminate: if mariadb-admin ping >/dev/null 2>&1; then mariadb-admin shutdown; fi
timeouts: { drain: 90s }
