# shellcheck shell=sh
# Finds a host's processes and their sockets.

# Prints "PROTOCOL PORT INODE ADDRESS" for every listening socket. The address is in the kernel's hex format.
listening() {
    for table in tcp tcp6 udp udp6; do
        [ -e /proc/net/$table ] || continue
        while read -r _ local _ state _ _ _ _ _ inode _; do
            case ${table%6}$state in tcp0A | udp07) echo "${table%6} $((0x${local#*:})) $inode ${local%:*}" ;; esac
        done </proc/net/$table
    done
}

# listening_on PORTS...: like `listening`, but only for these ports, each like 80/tcp or 5000-5009/udp.
listening_on() {
    listening | while read -r protocol port rest; do
        for range; do
            numbers=${range%/*}
            if [ "${range#*/}" = "$protocol" ] && [ "$port" -ge "${numbers%-*}" ] && [ "$port" -le "${numbers#*-}" ]; then
                echo "$protocol $port $rest"
            fi
        done
    done
}

# holders INODE: prints the folder in /proc of each process that has that socket.
holders() {
    find /proc/[0-9]*/fd -lname "socket:\[$1\]" 2>/dev/null | cut -d/ -f1-3
}

# marked MARK: prints the instance's processes, which inherit MARK as their limit on file locks. Skips sshd and zombies.
marked() {
    grep -lsE "^Max file locks +$1 " /proc/[0-9]*/limits | while IFS=/ read -r _ _ pid _; do
        grep -qsE '^[0-9]+ \((sshd.*\) |.*\) Z )' "/proc/$pid/stat" || echo "$pid"
    done
}

end_processes() {
    looks=0
    while pids=$(marked "$1") && [ -n "$pids" ]; do
        [ $looks -lt 300 ] || { echo "these processes will not end: $pids" && exit 1; }
        # shellcheck disable=SC2086 # one word for each
        case $looks in 0) kill $pids ;; ?? | ???) kill -9 $pids ;; esac 2>/dev/null || true
        sleep 0.2
        looks=$((looks + 1))
    done
}
