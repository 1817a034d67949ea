packages: [etcd-server, etcd-client]
no_tls: [metrics]
stateful: true
secrets: { client: [password] }
no_login: [peer]
# etcd reads its authorities only when it starts, and a change of this variable restarts it.
env: { TRUSTED_AUTHORITIES: "{{#if ancor.tls.trusted}}{{json ancor.tls.trusted}}{{/if}}" }
run: exec etcd-control run
ready: etcd-control ready
reload: etcd-control reload
# Clients keep their connections for ever, and try another member by themselves.
drain: "true"
terminate: etcd-control terminate
backup: etcd-control backup
restore: etcd-control restore
replicated: true
timeouts: { terminate: 2m, stop: 30s }
