//! What is commonly known about servers and names, for when neither the files nor the image say it.

use ancor_compiler::requirement::ImageReference;

use super::has_word;

/// Words in the name of a service that runs once.
pub(super) const ONE_SHOT_WORDS: &str =
    "init migrate migration migrations migrator seed setup bootstrap";
/// Words in the name or the command of a service that accepts no connections.
pub(super) const WORKER_WORDS: &str =
    "worker workers rqworker cron scheduler beat sidekiq celery consumer jobs backup housekeeping";

pub(super) struct Server {
    /// The names of its images, its programs and its URL schemes.
    names: &'static str,
    pub port: u16,
    /// Whether it connects to no other service, unless it is told to.
    pub is_passive: bool,
}

const fn passive(names: &'static str, port: u16) -> Server {
    Server { names, port, is_passive: true }
}

const fn active(names: &'static str, port: u16) -> Server {
    Server { names, port, is_passive: false }
}

static SERVERS: [Server; 18] = [
    passive("postgres postgresql postgis pgvector timescaledb pghost pgport", 5432),
    passive("mysql mysql2 mysqld mariadb mariadbd", 3306),
    passive("redis valkey keydb", 6379),
    passive("memcached memcache", 11211),
    passive("mongo mongod mongodb", 27017),
    passive("rabbitmq amqp", 5672),
    passive("elasticsearch opensearch", 9200),
    passive("meilisearch", 7700),
    passive("solr", 8983),
    passive("influxdb influxd", 8086),
    passive("minio", 9000),
    passive("nats", 4222),
    passive("mosquitto mqtt", 1883),
    passive("msmtpd", 2500),
    passive("mailhog mailpit maildev mailcatcher", 1025),
    active("smtp postfix", 25),
    active("nginx httpd caddy http ws", 80),
    active("https wss", 443),
];

/// An image of a server also has its client, so the command must be that of the server.
pub(super) fn server(image: &str, command: &str) -> Option<&'static Server> {
    let repository = ImageReference::parse(image)?.repository;
    let name = repository.rsplit('/').next()?;
    let server = SERVERS.iter().find(|it| it.names.split(' ').any(|it| it == name))?;
    let program = command.split(' ').next().unwrap_or_default();
    // A shell or an entry point may start the server.
    let names_server = has_word(program, server.names)
        || has_word(program, "sh bash entrypoint") && has_word(command, server.names);
    let is_client =
        has_word(command, "cli psql dump restore isready mysqldump mongosh mongodump sleep")
            || has_word(program, "mysql mariadb") && command.contains(" -h");
    (program.is_empty() || program.starts_with('-') || names_server && !is_client).then_some(server)
}

impl Server {
    /// Whether a variable like `PGPORT` or `MYSQL_TCP_PORT` is one of this server's.
    pub fn owns(&self, variable: &str) -> bool {
        has_word(variable, self.names)
    }
}

/// The usual port of the server that a URL scheme or a variable is named after.
pub(super) fn port_for(name: &str) -> Option<u16> {
    SERVERS.iter().find(|it| has_word(name, it.names)).map(|it| it.port)
}
