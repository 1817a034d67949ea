parameters:
  token: { type: string, secret: true }
goals: { all: { roles: [store, app] } }
roles:
  store:
    min: 2
    rollout: { watch: 0s }
    exports:
      http: { type: single_port, protocol: tcp, tls: mutual, secrets: [password] }
    data: { token: { param: token } }
    implementations:
      it:
        files: service
        run: exec python3 store.py
        # It reads its data and its certificate for each connection.
        reload: "true"
        ready: { http: /up }
        accepts_several_secrets: true
  app:
    rollout: { watch: 0s }
    imports: { store: http }
    data: { token: { param: token } }
    implementations:
      it: { files: service, run: exec python3 app.py, reload: python3 app.py settle, ready: test -s results }
