packages: [postgresql]
stateful: true
secrets: { sql: [password] }
accepts_several_secrets: true
provides: [postgres]
run: exec postgresql-control run
ready: postgresql-control ready
reload: postgresql-control reload
drain: postgresql-control drain
terminate: postgresql-control terminate
demote: postgresql-control demote
position: postgresql-control position
promote: postgresql-control promote
backup: postgresql-control backup
restore: postgresql-control restore
timeouts: { drain: 90s }
