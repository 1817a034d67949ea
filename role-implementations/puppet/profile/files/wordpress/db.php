<?php
// Managed by Puppet. WordPress's own connection can name no authority and show no certificate, so this replaces it.

require_once '/usr/local/share/wordpress/connect.php';

final class TlsDatabase extends wpdb
{
    public function db_connect($allow_bail = true)
    {
        $this->is_mysql = true;
        // WordPress checks for errors itself.
        mysqli_report(MYSQLI_REPORT_OFF);
        try {
            $this->dbh = connect_to_database($this->dbpassword);
        } catch (mysqli_sql_exception $error) {
            error_log("cannot connect to the database: {$error->getMessage()}");
            $this->dbh = null;
            if ($allow_bail) {
                $this->bail('Error establishing a database connection', 'db_connect_fail');
            }
            return false;
        }
        if (!$this->charset) {
            $this->init_charset();
        }
        $this->set_charset($this->dbh);
        $this->ready = true;
        $this->set_sql_mode();
        $this->select($this->dbname, $this->dbh);
        return true;
    }
}

// This file stays behind when the channel loses its `tls`.
if (defined('DB_TLS')) {
    $wpdb = new TlsDatabase(DB_USER, DB_PASSWORD, DB_NAME, DB_HOST);
}
