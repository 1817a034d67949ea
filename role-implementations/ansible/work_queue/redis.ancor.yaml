packages: [redis-server]
stateful: true
secrets: { redis: [password] }
accepts_several_secrets: true
ready: redis-control ready
reload: redis-control reload
# A command is never half done, and idle connections stay open for ever.
drain: "true"
terminate: redis-control terminate
backup: redis-control backup
restore: redis-control restore
