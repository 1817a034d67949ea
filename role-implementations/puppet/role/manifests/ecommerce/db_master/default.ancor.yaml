packages: [mariadb-server]
stateful: true
secrets: { querying: [password] }
accepts_several_secrets: true
provides: [mysql]
ready: mariadb-control ready
# Puppet applies a new password or master to the running server. Its port never changes in place.
reload: mariadb-admin ping
drain: mariadb-control drain
terminate: mariadb-control terminate
demote: mariadb-control demote
position: mariadb-control position
promote: mariadb-control promote
backup: mariadb-control backup
restore: mariadb-control restore
timeouts: { drain: 90s }
