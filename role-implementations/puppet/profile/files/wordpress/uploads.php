<?php
// Managed by Puppet. Uploaded files are kept in the database, where every instance finds them and where
// they outlive it. PHP's file functions reach them under Uploads::ROOT.

require_once '/usr/local/share/wordpress/connect.php';

final class Uploads
{
    public const ROOT = 'uploads://files';
    // A file has a row for each part of this size, so that no statement outgrows the server's limit.
    private const PART = 1 << 20;

    private static ?mysqli $connection = null;

    // It is not WordPress's connection, so a file can be served without loading WordPress.
    private static function query(string $sql, string|int ...$values): mysqli_result|bool
    {
        if (!self::$connection) {
            $connection = connect_to_database(DB_PASSWORD, 'wordpress');
            $connection->set_charset('binary');
            self::$connection = $connection;
        }
        // WordPress turns mysqli's own exceptions off.
        return self::$connection->execute_query($sql, $values)
            ?: throw new RuntimeException('the uploads are not available: ' . self::$connection->error);
    }

    public static function createTable(): void
    {
        self::query('CREATE TABLE IF NOT EXISTS uploads (path VARBINARY(1024), part INT, size BIGINT NOT NULL,
            modified BIGINT NOT NULL, bytes MEDIUMBLOB NOT NULL, PRIMARY KEY (path, part)) ENGINE = InnoDB');
    }

    // Runs `$work` in a transaction, so that nobody sees half of one version of a file.
    public static function atomically(callable $work): mixed
    {
        self::query('START TRANSACTION');
        try {
            $result = $work();
        } catch (Throwable $error) {
            self::$connection->rollback();
            throw $error;
        }
        self::query('COMMIT');
        return $result;
    }

    // The file's `size` and `modified`, or null if there is no such file.
    public static function find(string $path): ?array
    {
        return self::query('SELECT size, modified FROM uploads WHERE path = ? AND part = 0', $path)->fetch_assoc();
    }

    // Writes the file's bytes from `$start` up to `$end` to a stream.
    public static function read(string $path, int $start, int $end, $stream): void
    {
        for ($part = intdiv($start, self::PART); $part * self::PART < $end; $part++) {
            $bytes = self::query('SELECT bytes FROM uploads WHERE path = ? AND part = ?', $path, $part)->fetch_column();
            $offset = $part * self::PART;
            fwrite($stream, substr(substr($bytes, 0, $end - $offset), max(0, $start - $offset)));
        }
    }

    public static function store(string $path, $stream): void
    {
        self::atomically(function () use ($path, $stream) {
            [$size, $now, $part] = [fstat($stream)['size'], time(), 0];
            // Deleting rows that do not exist would lock the gap, and two uploads could then deadlock.
            if (self::find($path)) {
                self::query('DELETE FROM uploads WHERE path = ?', $path);
            }
            do {
                $bytes = stream_get_contents($stream, self::PART, $part * self::PART);
                self::query('INSERT INTO uploads VALUES (?, ?, ?, ?, ?)', $path, $part, $size, $now, $bytes);
            } while (++$part * self::PART < $size);
        });
    }

    private static function pathOf(string $url): string
    {
        return trim(preg_replace('#/+#', '/', substr($url, strlen(self::ROOT))), '/');
    }

    // The rest is the protocol of a stream wrapper. An open file is a temporary copy, which a flush stores.

    public $context;
    private $copy;
    private string $path;
    private bool $isChanged = false;
    private bool $appends;
    private ArrayIterator $names;

    public function stream_open(string $url, string $mode): bool
    {
        [$this->path, $this->copy, $this->appends] = [self::pathOf($url), fopen('php://temp', 'w+'), $mode[0] === 'a'];
        $exists = self::atomically(function () use ($mode) {
            $file = self::find($this->path);
            if ($file && $mode[0] !== 'w') {
                self::read($this->path, 0, $file['size'], $this->copy);
            }
            return (bool) $file;
        });
        rewind($this->copy);
        if ($mode[0] === ($exists ? 'x' : 'r')) {
            return false;
        }
        $this->isChanged = !$exists || $mode[0] === 'w';
        return true;
    }

    public function stream_read(int $count): string|false
    {
        return fread($this->copy, $count);
    }

    public function stream_write(string $bytes): int
    {
        if ($this->appends) {
            fseek($this->copy, 0, SEEK_END);
        }
        $this->isChanged = true;
        return fwrite($this->copy, $bytes);
    }

    // A failure is an exception, since copy() and fclose() ignore what this returns.
    public function stream_flush(): bool
    {
        if ($this->isChanged) {
            [$this->isChanged, $position] = [false, ftell($this->copy)];
            self::store($this->path, $this->copy);
            fseek($this->copy, $position);
        }
        return true;
    }

    public function stream_close(): void
    {
        $this->stream_flush();
    }

    public function stream_eof(): bool
    {
        return feof($this->copy);
    }

    public function stream_seek(int $offset, int $whence): bool
    {
        return fseek($this->copy, $offset, $whence) === 0;
    }

    public function stream_tell(): int
    {
        return ftell($this->copy);
    }

    public function stream_stat(): array
    {
        return ['mode' => 0100666, 'size' => fstat($this->copy)['size']];
    }

    public function stream_cast(): bool
    {
        return false;
    }

    public function stream_set_option(): bool
    {
        return false;
    }

    // Files have no owner or mode. touch() makes one that is missing.
    public function stream_metadata(string $url, int $option): bool
    {
        return $option !== STREAM_META_TOUCH || fclose(fopen($url, 'c'));
    }

    // Folders are not stored. WordPress gives each file an extension, so any other name is a folder.
    public function url_stat(string $url): array|false
    {
        $path = self::pathOf($url);
        if ($file = self::find($path)) {
            return ['mode' => 0100666, 'size' => $file['size'], 'mtime' => $file['modified']];
        }
        return str_contains(basename($path), '.') ? false : ['mode' => 040777];
    }

    public function mkdir(): bool
    {
        return true;
    }

    public function rmdir(): bool
    {
        return true;
    }

    public function unlink(string $url): bool
    {
        clearstatcache();
        self::query('DELETE FROM uploads WHERE path = ?', self::pathOf($url));
        return true;
    }

    public function rename(string $from, string $to): bool
    {
        return self::pathOf($from) === self::pathOf($to) || (copy($from, $to) && unlink($from));
    }

    public function dir_opendir(string $url): bool
    {
        $folder = ltrim(self::pathOf($url) . '/', '/');
        $rows = self::query('SELECT path FROM uploads WHERE part = 0 AND path LIKE ?', addcslashes($folder, '\\%_') . '%');
        $names = array_map(fn($row) => explode('/', substr($row[0], strlen($folder)))[0], $rows->fetch_all());
        $this->names = new ArrayIterator(array_unique($names));
        return true;
    }

    public function dir_readdir(): string|false
    {
        $name = $this->names->current() ?? false;
        $this->names->next();
        return $name;
    }

    public function dir_rewinddir(): bool
    {
        $this->names->rewind();
        return true;
    }
}

stream_wrapper_register('uploads', Uploads::class);

// This file is also a must-use plugin.
if (function_exists('add_filter')) {
    add_filter('upload_dir', fn($it) => ['basedir' => Uploads::ROOT, 'path' => Uploads::ROOT . $it['subdir']] + $it);
}
