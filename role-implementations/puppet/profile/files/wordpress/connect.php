<?php
// Managed by Puppet. Logs in to the blog's database, over TLS if its channel has that.

function connect_to_database(string $password, ?string $database = null): mysqli
{
    $connection = mysqli_init();
    $flags = 0;
    if (defined('DB_TLS')) {
        $folder = '/etc/wordpress/tls';
        [$key, $cert] = DB_TLS === 'mutual' ? ["$folder/key.pem", "$folder/cert.pem"] : [null, null];
        $connection->ssl_set($key, $cert, "$folder/ca.pem", null, null);
        $connection->options(MYSQLI_OPT_SSL_VERIFY_SERVER_CERT, 1);
        $flags = MYSQLI_CLIENT_SSL;
    }
    [$host, $port] = explode(':', DB_HOST);
    // WordPress turns mysqli's own exceptions off.
    return $connection->real_connect($host, 'wordpress', $password, $database, (int) $port, null, $flags)
        ? $connection
        : throw new mysqli_sql_exception($connection->connect_error, $connection->connect_errno);
}
