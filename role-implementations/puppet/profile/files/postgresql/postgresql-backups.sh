# shellcheck shell=sh disable=SC2154 # postgresql-control sets `settings`
# The part of postgresql-control that saves and restores the role's database. Users stay as they are.

database=$(cat "$settings/database-name")
dump=$ANCOR_BACKUP_DIR/$database.dump
# The names of the users to which the dump may refer, as a literal of SQL.
names=$ANCOR_BACKUP_DIR/user-names
# The comment on a user that exists only while a dump is loaded.
stand_in='stand-in for a restore by ancor'

# What it has received may end in the middle of a record, so it is also done when it has run out of WAL.
await_replay() {
    received=$(sql -c "SELECT coalesce(pg_last_wal_receive_lsn(), '0/0')")
    while :; do
        is_done=$(sql -c "SELECT NOT pg_is_in_recovery() OR pg_last_wal_replay_lsn() >= '$received'
            OR EXISTS (SELECT FROM pg_stat_activity WHERE wait_event = 'RecoveryRetrieveRetryInterval')")
        [ "$is_done" != t ] || return 0
        sleep 0.1
    done
}

back_up() {
    await_replay
    # A subscription has the address and the password of another server.
    as_postgres pg_dump --format custom --compress 0 --no-subscriptions "$database" >"$dump"
    sql -c "SELECT array_agg(rolname ORDER BY rolname) FROM pg_roles WHERE rolname !~ '^pg_'" >"$names"
}

add_stand_ins() {
    sql --single-transaction -v names="$(cat "$names")" -v mark="$stand_in" -f - <<'END'
SELECT format('CREATE ROLE %I', name), format('COMMENT ON ROLE %I IS %L', name, :'mark')
    FROM unnest(:'names'::text[]) AS name WHERE name NOT IN (SELECT rolname FROM pg_roles) \gexec
END
}

# The database's own user gets their objects, and their privileges are dropped.
remove_stand_ins() {
    sql -d "$database" --single-transaction -v owner="$database" -v mark="$stand_in" -f - <<'END'
SELECT format('REASSIGN OWNED BY %I TO %I', rolname, :'owner'), format('DROP OWNED BY %I', rolname), format('DROP ROLE %I', rolname)
    FROM pg_roles WHERE shobj_description(oid, 'pg_authid') = :'mark' \gexec
END
}

restore() {
    holds "NOT pg_is_in_recovery()" || { echo "only a master can be restored" && exit 1; }
    { [ -s "$names" ] && [ -s "$dump" ] && pg_restore --file /dev/null "$dump"; } ||
        { echo "the backup has no complete dump of the database $database" && exit 1; }
    add_stand_ins
    sql -c "DROP DATABASE IF EXISTS \"$database\" WITH (FORCE)"
    as_postgres pg_restore --create --exit-on-error -d postgres <"$dump"
    remove_stand_ins
    # A dump has no statistics for the planner.
    sql -d "$database" -c ANALYZE
}
