packages: [varnish, curl]
no_tls: [http]
ready: curl -fsS --noproxy '*' -o /dev/null "http://127.0.0.1:$ANCOR_PORT_HTTP/.balancer-ready"
reload: varnish-switch reload
drain: varnish-switch drain
terminate: service varnish stop
timeouts: { drain: 90s }
