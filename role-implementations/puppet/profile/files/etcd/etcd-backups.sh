# shellcheck shell=sh disable=SC2154 # etcd-control sets `client`
# The part of etcd-control that saves and restores the keys. Users and members stay as they are. A backup has:
#
#   keys    `LEASE "KEY" "VALUE"` for each key. The lease is 0 if it has none.
#   leases  `LEASE SECONDS`, the time that each lease had left.
#   count   The number of keys.
#
# `etcdctl -w fields` prints Go's quoted strings and `etcdctl txn` reads them, so a key or a value can have any bytes.

export LC_ALL=C
saved=$ANCOR_BACKUP_DIR
scratch=${ANCOR_DATA%/*}/etcd-$1
# A restored lease lasts at least this many seconds, so that it does not end before it has its keys.
shortest_lease=10

begin() {
    rm -rf "$scratch"
    mkdir -m 700 "$scratch"
    trap 'rm -rf "$scratch"' EXIT
    log_in "$client"
}

# request ARGUMENT...: keeps the answer for `field`.
request() { manage --command-timeout 10m -w fields "$@" >"$scratch/answer"; }

# field NAME
field() { sed -n "/^\"$1\" : /{s///p;q;}" "$scratch/answer"; }

# transact: runs the operations on the standard input, as a transaction with no condition.
transact() { { echo && cat && echo && echo; } | request txn; }

# etcdctl prints the id of a lease in decimal, and reads it in hexadecimal.
hex() { case $1 in -*) printf -- -%x "${1#-}" ;; *) printf %x "$1" ;; esac; }

# The first page is of the latest revision, and the others are of the same one.
save_keys() {
    revision=0 from='"\x00"'
    while :; do
        printf 'get --rev=%s --limit=1000 --from-key -- %s\n' "$revision" "$from" | transact
        [ "$revision" != 0 ] || revision=$(field Revision)
        awk '$1 == "\"Key\"" { key = substr($0, 9) }
            $1 == "\"Value\"" { value = substr($0, 11) }
            $1 == "\"Lease\"" { print $3, key, value }' "$scratch/answer"
        [ "$(field More)" = true ] || return 0
        from=$(grep '^"Key" : ' "$scratch/answer" | tail -n 1 | sed 's/^"Key" : //; s/"$/\\x00"/')
    done
}

back_up() {
    begin
    save_keys >"$saved/keys"
    cut -d' ' -f1 "$saved/keys" | sort -u | while read -r lease; do
        [ "$lease" != 0 ] || continue
        request lease timetolive -- "$(hex "$lease")"
        echo "$lease $(field TTL)"
    done >"$saved/leases"
    wc -l <"$saved/keys" >"$saved/count"
}

# Writes files of keys that have one lease and fit in one transaction, and prints `FILE LEASE SECONDS` for each.
make_batches() {
    sort -s -k1,1 -T "$scratch" -o "$scratch/sorted" "$saved/keys"
    awk -v folder="$scratch" -v shortest=$shortest_lease '
        FILENAME == ARGV[1] { left[$1] = $2; next }
        # As numbers, two ids may round to the same.
        $1 "" != lease || keys == 128 || bytes + length($0) > 1000000 {
            if (batch) close(folder "/" batch)
            batch++; lease = $1 ""; keys = bytes = 0
            print batch, lease, (left[lease] + 0 > shortest ? left[lease] : shortest)
        }
        { keys++; bytes += length($0); print substr($0, length(lease) + 2) >(folder "/" batch) }
    ' "$saved/leases" "$scratch/sorted"
}

# Without the compaction, the former values would still count towards the quota.
delete_keys() {
    request del --from-key ''
    revision=$(field Revision)
    refusal=$(request compaction --physical "$revision" 2>&1) ||
        case $refusal in *'has been compacted'*) ;; *) echo "$refusal" && exit 1 ;; esac
}

restore() {
    { [ -e "$saved/leases" ] && wc -l <"$saved/keys" | cmp -s - "$saved/count"; } ||
        { echo "the backup has no complete list of keys" && exit 1; }
    begin
    make_batches >"$scratch/batches"
    delete_keys
    previous=0 granted=0
    while read -r batch lease seconds; do
        if [ "$lease" = 0 ]; then
            granted=0
        elif [ "$lease" = "$previous" ]; then
            request lease keep-alive --once "$granted"
        else
            request lease grant "$seconds"
            granted=$(hex "$(field ID)")
        fi
        previous=$lease
        sed "s/^/put --lease=$granted -- /" "$scratch/$batch" >"$scratch/puts"
        transact <"$scratch/puts"
    done <"$scratch/batches"
}
