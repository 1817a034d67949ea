# shellcheck shell=sh
# The part of mariadb-control that saves and restores the role's database. Users are in another one, and stay as they are.

database=$(cat /etc/mysql/database-name)
dump=$ANCOR_BACKUP_DIR/$database.sql

# Unlike `apply_relay_log`, this only watches, since another hook may be changing replication meanwhile.
await_relay_log() {
    received=$(furthest "$(replica_status Gtid_IO_Pos)")
    until reached=$(applied) && [ "$reached" -ge "$received" ]; do
        if ! (flock --shared 9 && [ "$(replica_status Slave_SQL_Running)" = Yes ]) 9<"$PAUSE"; then
            echo "this replica has received transactions up to $received, and is not applying those after $reached"
            replica_status Last_SQL_Error
            exit 1
        fi
        sleep 0.1
    done
}

back_up() {
    await_relay_log
    # A snapshot does not cover an engine that has no transactions, such as MyISAM.
    uncovered=$(sql "SELECT table_name FROM information_schema.tables JOIN information_schema.engines USING (engine)
        WHERE table_schema = '$database' AND transactions <> 'YES' LIMIT 1")
    consistency=--single-transaction
    if [ -n "$uncovered" ]; then
        echo "writes wait for this backup, because the table $uncovered has no transactions"
        consistency=--lock-tables
    fi
    mariadb-dump $consistency --routines --events --dump-history --max-allowed-packet=1G --skip-dump-date \
        --add-drop-database --databases "$database" >"$dump"
}

restore() {
    [ "$(sql 'SELECT @@read_only')" = 0 ] || { echo "only a master can be restored" && exit 1; }
    [ "$(tail -n 1 "$dump")" = '-- Dump completed' ] ||
        { echo "the backup has no complete dump of the database $database" && exit 1; }
    # A client that has vanished may have left a lock.
    for session in $(sql "SELECT id FROM information_schema.processlist WHERE db = '$database'"); do
        sql "KILL $session" 2>/dev/null || true
    done
    # This goes into the binary log. Otherwise a replica on a kept volume would resume with the former data.
    # The statements' text is left out: an event larger than max_allowed_packet would keep new replicas from seeding.
    load_dump --init-command='SET binlog_annotate_row_events = 0' <"$dump"
}
