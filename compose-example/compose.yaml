# A notebook: the web tier puts each note on a queue, and a worker stores it in PostgreSQL.
name: notes

x-app: &app
  build: app
  # Hosts pull this image, so for them set NOTES_IMAGE to a name in your registry.
  image: ${NOTES_IMAGE:-notes}:1
  environment:
    DATABASE_URL: postgresql://notes:${DB_PASSWORD:?choose a password for the database}@db/notes
    REDIS_HOST: queue
  depends_on:
    db: { condition: service_healthy }
  restart: unless-stopped

services:
  proxy:
    image: ${LIBRARY:-docker.io/library}/nginx:1.27
    ports: ["8080:80"]
    volumes: ["./nginx.conf:/etc/nginx/conf.d/default.conf:ro"]
    stop_signal: SIGQUIT
    depends_on: [web]
    restart: unless-stopped

  web:
    <<: *app
    mem_limit: 256m

  worker:
    <<: *app
    command: [python3, worker.py]

  db:
    image: ${LIBRARY:-docker.io/library}/postgres:15
    environment:
      POSTGRES_USER: notes
      POSTGRES_PASSWORD: ${DB_PASSWORD}
    volumes: ["notes:/var/lib/postgresql/data"]
    healthcheck:
      test: pg_isready -h 127.0.0.1 -U $$POSTGRES_USER
      interval: 5s
    restart: unless-stopped

  queue:
    image: ${LIBRARY:-docker.io/library}/redis:7
    ports: ["127.0.0.1:6379:6379"]
    restart: unless-stopped

volumes:
  notes:
