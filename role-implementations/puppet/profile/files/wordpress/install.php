<?php
// Managed by Puppet. Installs the blog unless the database has it. With --check, only says whether
// all is done. Instances run this at the same time, so they take turns through a lock in the database.

define('WP_INSTALLING', true);
const PASSWORD_FILE = '/root/wordpress-admin-password';
$_SERVER['HTTP_HOST'] = 'localhost';

// There is no mail server to announce the blog through.
function wp_new_blog_notification() {}

// WordPress exits with 0 after printing that it cannot reach the database.
$status = 1;
register_shutdown_function(function () use (&$status) { exit($status); });

const CHOOSES_DB_PASSWORD = true;
require_once '/etc/wordpress/config-default.php';
require_once '/usr/local/share/wordpress/connect.php';
try {
    $turn = connect_to_database(GIVEN_DB_PASSWORD);
    define('DB_PASSWORD', GIVEN_DB_PASSWORD);
    @unlink(OLD_DATABASE_MARK);
} catch (mysqli_sql_exception) {
    $turn = connect_to_database(OLD_DB_PASSWORD);
    define('DB_PASSWORD', OLD_DB_PASSWORD);
    touch(OLD_DATABASE_MARK);
}

// The lock comes first, because WordPress refuses to load while only some of its tables exist.
if ($turn->query("SELECT GET_LOCK('install-wordpress', 240)")->fetch_row()[0] !== '1') {
    fwrite(STDERR, "another instance is still installing the blog\n");
    exit;
}

require '/usr/share/wordpress/wp-load.php';
require ABSPATH . 'wp-admin/includes/upgrade.php';

// It can be made again from the database's password, so it outlives the instance and is not in the database.
function generated_password(string $salt): string
{
    return substr(hash_hmac('sha256', $salt, GIVEN_DB_PASSWORD), 0, 32);
}

function install(): void
{
    $salt = bin2hex(random_bytes(16));
    $password = BLOG_ADMIN_PASSWORD === '' ? generated_password($salt) : BLOG_ADMIN_PASSWORD;
    make_db_current_silent();
    update_option('admin_password_salt', $salt, false);
    wp_install(wp_slash(BLOG_TITLE), 'admin', 'admin@example.org', false, '', wp_slash($password));
}

// The generated password, if `admin` still has it and this instance has no file of it yet.
function unwritten_password(): ?string
{
    [$salt, $admin] = [get_option('admin_password_salt'), get_user_by('login', 'admin')];
    if (!$salt || !$admin || @file_get_contents(PASSWORD_FILE) === generated_password($salt) . "\n") {
        return null;
    }
    return wp_check_password(generated_password($salt), $admin->user_pass) ? generated_password($salt) : null;
}

// A blog may have its uploads on its instances. This copies those of this one, and returns whether the database
// now has them all. Until it does, no new instance starts, so no rollout destroys the instances that have them.
function gather_uploads(bool $may_lack_some): bool
{
    global $wpdb;
    Uploads::createTable();
    $folder = WP_CONTENT_DIR . '/uploads';
    $files = is_dir($folder) ? new RecursiveIteratorIterator(new RecursiveDirectoryIterator($folder)) : [];
    foreach ($files as $name => $file) {
        $path = substr($name, strlen("$folder/"));
        if ($file->isFile() && !$file->isLink() && !Uploads::find($path)) {
            Uploads::store($path, fopen($name, 'r'));
        }
    }
    $attached = $wpdb->get_col("SELECT meta_value FROM $wpdb->postmeta WHERE meta_key = '_wp_attached_file'");
    $missing = array_filter($attached, fn($path) => !Uploads::find($path));
    if ($wpdb->last_error || ($missing && !$may_lack_some)) {
        fwrite(STDERR, $wpdb->last_error ?: 'The database lacks ' . count($missing) . " of the blog's uploads, such as " . reset($missing) . ".
Copy them from each OLD instance to this NEW one, and commit again:
  ancor instance exec OLD -- tar -cC $folder . | ancor instance exec NEW -- tar -xC $folder
If they are lost already, go on without them:
  ancor instance exec NEW -- php " . __FILE__ . " --allow-missing-uploads\n");
        return false;
    }
    return update_option('uploads_are_in_database', 1, false);
}

if (in_array('--check', $argv, true)) {
    $status = is_blog_installed() && get_option('uploads_are_in_database') && !unwritten_password() ? 0 : 1;
    exit;
}
if (!is_blog_installed()) {
    install();
}
if ($password = unwritten_password()) {
    umask(0077);
    file_put_contents(PASSWORD_FILE, "$password\n");
}
if (get_option('uploads_are_in_database') || gather_uploads(in_array('--allow-missing-uploads', $argv, true))) {
    $status = 0;
}
