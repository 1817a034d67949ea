packages: [wordpress, wordpress-theme-twentytwentythree, apache2, libapache2-mod-php, php-mysql, curl]
no_tls: [http]
# Without a theme WordPress answers 200 with no body, so this looks for the end of a page.
ready: curl -fsS --noproxy '*' "http://127.0.0.1:$ANCOR_PORT_HTTP/" | grep '</html>' >/dev/null
# Requests in flight finish with the old settings, so this waits until their processes have ended.
reload: |
  old=$(pgrep -x apache2 -u www-data)
  apache2ctl graceful || exit
  while pgrep -x apache2 -u www-data | grep -qxF "$old"; do sleep 0.05; done
# Keep-alive is off, so every connection is a request in flight.
drain: while ss -Htn state established "sport = :$ANCOR_PORT_HTTP" | grep -q .; do sleep 0.1; done
terminate: service apache2 stop
timeouts: { drain: 90s }
