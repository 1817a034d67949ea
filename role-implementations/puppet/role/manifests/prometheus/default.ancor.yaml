packages: [prometheus, curl]
no_tls: [http]
stateful: true
secrets: { http: [password] }
run: exec prometheus-control run
ready: prometheus-control ready
reload: prometheus-control reload
drain: "true"
timeouts: { stop: 1m }
