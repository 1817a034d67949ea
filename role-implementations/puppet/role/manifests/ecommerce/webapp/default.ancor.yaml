packages: [ruby-activerecord, ruby-mysql2, ruby-sidekiq, ruby-railties, ruby-actionpack, unicorn, curl]
no_tls: [http]
# Unicorn's port is open for seconds before Rails answers.
ready: shop-control web ready
reload: shop-control web reload
# Unicorn has no keep-alive, so every connection is a request in flight.
drain: while ss -Htn state established "sport = :$ANCOR_PORT_HTTP" | grep -q .; do sleep 0.1; done
terminate: shop-control web stop
timeouts: { drain: 90s }
