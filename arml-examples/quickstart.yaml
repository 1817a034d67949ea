# A guestbook: a balancer, three app servers and a store. It needs only python3.
#
#   ancor up quickstart.yaml
#   ancor instance add app
#   ancor down
goals:
  guestbook:
    name: Guestbook
    description: Visitors leave a note and read the others
    roles: [balancer, app, store]

roles:
  balancer:
    name: Load balancer
    is_public: true
    exports:
      http: { type: single_port, protocol: tcp }
    imports:
      app: http
    implementations:
      default:
        files: quickstart/balancer
        packages: [python3]
        run: exec python3 balancer.py
        # Both return only once the requests that they affect are over.
        reload: python3 balancer.py reload
        drain: python3 balancer.py drain

  app:
    name: Application
    min: 3
    exports:
      http: { type: single_port, protocol: tcp }
    imports:
      store: notes
    data:
      title: Guestbook
    implementations:
      default:
        files: quickstart/app
        packages: [python3]
        # With no `reload`, new data restarts these, one at a time.
        run: exec python3 app.py

  store:
    name: Note store
    max: 1
    exports:
      notes: { type: single_port, protocol: tcp }
    implementations:
      default:
        files: quickstart/store
        packages: [python3]
        run: exec python3 store.py
        stateful: true
