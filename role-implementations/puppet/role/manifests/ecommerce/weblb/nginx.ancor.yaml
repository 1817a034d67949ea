packages: [nginx-light, curl]
no_tls: [http]
ready: curl -fsS --noproxy '*' -o /dev/null "http://127.0.0.1:$ANCOR_PORT_HTTP/.balancer-ready"
reload: nginx-switch reload
drain: nginx-switch drain
terminate: service nginx stop
timeouts: { drain: 90s }
