<?php
// Managed by Puppet. Installs the blog unless the database has it. With --check, only says whether
// it has. Instances run this at the same time, so they take turns through a lock in the database.

define('WP_INSTALLING', true);
$_SERVER['HTTP_HOST'] = 'localhost';

// There is no mail server to announce the blog through.
function wp_new_blog_notification() {}

// WordPress exits with 0 after printing that it cannot reach the database.
$status = 1;
register_shutdown_function(function () use (&$status) { exit($status); });

// The lock comes first, because WordPress refuses to load while only some of its tables exist.
require_once '/etc/wordpress/config-default.php';
$turn = new mysqli(DB_HOST, 'wordpress', DB_PASSWORD);
if ($turn->query("SELECT GET_LOCK('install-wordpress', 240)")->fetch_row()[0] !== '1') {
    fwrite(STDERR, "another instance is still installing the blog\n");
    exit;
}

require '/usr/share/wordpress/wp-load.php';
require ABSPATH . 'wp-admin/includes/upgrade.php';

if (!is_blog_installed()) {
    if (in_array('--check', $argv, true)) {
        exit;
    }
    $password = BLOG_ADMIN_PASSWORD;
    if ($password === '') {
        $password = wp_generate_password(24, false);
        umask(0077);
        file_put_contents('/root/wordpress-admin-password', "$password\n");
    }
    wp_install(wp_slash(BLOG_TITLE), 'admin', 'admin@example.org', false, '', wp_slash($password));
}
$status = 0;
