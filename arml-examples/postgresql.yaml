# An app with a schema, on PostgreSQL with two replicas. It runs on the `docker` site.
#
#   ancor up postgresql.yaml
#   ancor up postgresql.yaml --set release=2          # migrates once, and then rolls out
#   ancor instance replace_all db --allow-downtime    # a replica takes over
#   ancor secret rotate db.sql.password               # no request fails
#   ancor backup create                               # a replica makes the dump
parameters:
  release: { type: string, default: "1", choices: ["1", "2"] }

goals:
  notes:
    name: Notes
    description: POST stores a note, and GET counts them
    roles: [weblb, webapp, db, db_replica]

roles:
  weblb:
    is_public: true
    exports:
      http: { type: single_port, protocol: tcp, number: 80 }
    imports:
      webapp: http
    implementations:
      default: role::ecommerce::weblb::haproxy

  webapp:
    min: 2
    version: { param: release }
    exports:
      http: { type: single_port, protocol: tcp }
    imports:
      db: sql
    implementations:
      default:
        files: postgresql/app
        packages: [python3, python3-psycopg2]
        before_rollout: python3 migrate.py
        run: exec python3 app.py
        # It reads its data for each request.
        reload: "true"

  db:
    failover: db_replica
    exports: &exports
      sql: { type: single_port, protocol: tcp, number: 5432, secrets: [password] }
    volumes: &volumes
      data: { path: /var/lib/postgresql, size: 10GiB }
    implementations:
      default: role::postgresql::master

  db_replica:
    min: 2
    exports: *exports
    volumes: *volumes
    imports:
      db: sql
    implementations:
      default: role::postgresql::replica
