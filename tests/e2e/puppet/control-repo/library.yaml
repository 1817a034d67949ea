goals:
  library: { roles: [lb, web, db] }
x-rollout: &rollout { watch: 0s }
roles:
  lb:
    is_public: true
    rollout: *rollout
    exports: { http: { type: single_port, protocol: tcp, number: 80 } }
    imports: { web: http }
    implementations:
      puppet: { profile: "role::lb", packages: [haproxy], reload: "true" }
  web:
    min: 2
    rollout: *rollout
    exports: { http: { type: single_port, protocol: tcp, number: 8080 } }
    imports: { db: sql }
    implementations:
      puppet: { profile: "role::web", packages: [apache2, cron], reload: "true" }
  db:
    rollout: *rollout
    exports: { sql: { type: single_port, protocol: tcp, number: 5432, secrets: [password] } }
    implementations:
      puppet: { profile: "role::db", packages: [postgresql], stateful: true }
