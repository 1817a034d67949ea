packages: [haproxy, socat, curl]
no_tls: [http, metrics]
ready: curl -fsS --noproxy '*' -o /dev/null "http://127.0.0.1:$ANCOR_PORT_HTTP/.balancer-ready"
reload: haproxy-switch reload
drain: haproxy-switch drain
terminate: service haproxy stop
timeouts: { drain: 90s }
