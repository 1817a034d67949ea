# shellcheck shell=sh disable=SC2154 # the scripts in this folder share their variables
# Runs a hook, and prepares the files and variables that hooks and the service get.

# A hook that prints without end would keep the machine busy, and push everything else out of the log.
MOST_MIB=64

# A proxy cannot reach the environment's instances, so requests to them must bypass it. They are
# listed singly because not every program understands a range. A variable holds at most 128 KiB.
bypass_proxy() {
    [ -n "${http_proxy-}${HTTP_PROXY-}${https_proxy-}${HTTPS_PROXY-}${all_proxy-}${ALL_PROXY-}" ] || return 0
    [ "$exempt" != '*' ] || return 0
    members=$(sed -n 's/^ *"ip_address": "\([0-9.]*\)",*$/\1/p' "$ANCOR_DATA" 2>/dev/null | head -n 2000 | tr '\n' ,)
    no_proxy=${exempt:+$exempt,}$members$ANCOR_IP,localhost,127.0.0.1,127.0.0.0/8
    export no_proxy NO_PROXY="$no_proxy"
}

# These hooks are repeated until they pass, so logging them would fill the log.
is_polled() {
    [ "$verb" = ready ] || [ "$verb" = position ]
}

# Reads a hook's output and passes it to the log. At the line that starts with `end`, it prints the last lines and that
# one. It continues for as long as a daemon that the hook has started keeps the pipe open. A long line is left out and
# not cut, because the redactor would not recognize part of a secret.
# shellcheck disable=SC2016 # for awk
FORWARD_LINES='
    function forward(line) {
        if (is_logged) { print line >>"/dev/fd/7"; fflush("/dev/fd/7") }
        if (!has_ended) last[count++ % 40] = length(line) > 4096 ? "(a long line is left out)" : line
    }
    !has_ended && index($0, end) == 1 {
        for (; empty > 1; empty--) forward("")
        for (at = count > 40 ? count - 40 : 0; at < count; at++) print last[at % 40]
        print
        fflush()
        has_ended = is_logged = 1
        empty = 0
        next
    }
    # Exiting ends the hook, with SIGPIPE.
    !has_ended && (size += length($0) + 1) > most { print last[(count + 39) % 40] "\n" end "flood"; exit }
    $0 == "" { empty++; next }
    { for (; empty; empty--) forward(""); forward($0) }'

# Prints the hook's output, and then a line with its status. The inner shell prints that line, because the hook's own
# status may be 124, as that of `timeout` is.
start_hook() {
    # shellcheck disable=SC2016 # for the inner shell
    (set_mark "$HOOK_MARK"; exec timeout "$seconds" sh -c '"$@"; printf "\n%s%s\n" "$0" $?' "$end" \
        sh -c "$WITH_ENV" "$root/env" /bin/sh -c "$command") &
    wait $! 2>/dev/null
    case $? in
    0) ;;
    124) kill -s KILL -- -$! 2>/dev/null; printf '\n%stimeout\n' "$end" ;;
    *) printf '\n%sunknown\n' "$end" ;;
    esac
}

report_hook() {
    while IFS= read -r line; do
        case $line in
        "${end}0") return 0 ;;
        "${end}timeout") return "$TIMED_OUT" ;;
        "${end}flood") echo "(it was ended for printing over $MOST_MIB MiB; send that to a file)" && break ;;
        "$end"*) echo "(exit status ${line#"$end"})" && break ;;
        *) printf '%s\n' "$line" ;;
        esac
    done
    return "$FAILED"
}

# Exits if the hook fails. A daemon that the hook starts holds neither the conductor's pipe nor the lock.
run_hook() {
    [ -n "$command" ] || return 0
    end="ancor: the hook of process $$ has ended with "
    is_polled && is_logged=0 || is_logged=1
    (
        exec </dev/null 2>/dev/null 9>&-
        (exec 2>&1 7>&-; start_hook) | (
            exec_awk -v end="$end" -v is_logged="$is_logged" -v most=$((MOST_MIB << 20)) "$FORWARD_LINES"
        ) &
    ) | report_hook || exit
}

# Reads the rules from its input. The provider loads the file too, with all the host's tables, and holds the same lock.
load_outgoing_rules() {
    mkdir -p "$root/rules" && cat >"$root/outgoing.new" && mv "$root/outgoing.new" "$root/rules/outgoing" &&
        flock /run/ancor-host.lock nft -f "$root/rules/outgoing"
}

# Moves this generation's uploaded files into place, each atomically.
take_files() {
    cd "$root/incoming/$generation" || exit "$FAILED"
    read_service .
    if [ -n "$user" ]; then
        create_user && chown "$user:" data.json && { [ ! -d work ] || chown -R "$user:" work; } || exit "$FAILED"
        [ ! -e "$root/tls/key.pem" ] || chown "$user:" "$root/tls/key.pem" || exit "$FAILED"
    fi
    find . -type d ! -name . -exec sh -c 'cd "$0" && mkdir -p "$@"' "$root" {} + &&
        find . -type f -exec sh -c 'for f; do mv -f "$f" "$0/$f" || exit; done' "$root" {} + &&
        cd "$root/work" || exit "$FAILED"
    rm -rf "$root/incoming"
    # The service may use its earlier members until it passes a ready check, so it can still reach those.
    [ ! -e "$root/outgoing" ] ||
        { cat "$root/outgoing" && grep -s '^insert' "$root/rules/outgoing" | grep -vxFf "$root/outgoing"; } |
        load_outgoing_rules || exit "$FAILED"
    [ -z "$is_confined" ] || chown -hR "$user:" "$root/work" || exit "$FAILED"
}

# Runs `configure`. The hook can write secrets to its outputs, so only this user may read those.
run_configure() {
    (umask 077 && rm -f "$ANCOR_OUTPUTS" && : >"$ANCOR_OUTPUTS")
    [ -z "$is_confined" ] || chown "$user:" "$ANCOR_OUTPUTS"
    run_hook
    # The hook may have replaced the private file with its own.
    [ ! -s "$ANCOR_OUTPUTS" ] || chmod 600 "$ANCOR_OUTPUTS"
    [ -z "$user" ] || chown -R "$user:" "$root/work" || exit "$FAILED"
    discard unconfigured
}

save_variables() {
    read_instance_mark
    # systemd would give the service another limit on open files than a hook has.
    # shellcheck disable=SC3045 # dash, bash and BusyBox all have these options
    (
        umask 077
        { export -p && echo "instance_mark=$instance_mark" && printf hook_files= && ulimit -S -n; } >"$root/variables.new" || exit
        exec mv "$root/variables.new" "$root/variables"
    ) || exit "$FAILED"
}

# Gives this shell the variables and the mark of a hook, for work that the conductor has not started.
restore_variables() {
    # shellcheck disable=SC1091 # `save_variables` writes it
    . "$root/variables" || exit "$FAILED"
    read_service
    prlimit --pid $$ --locks="$instance_mark:"
    # The folder of a `local` instance moves with ANCOR_HOME.
    [ -e "$ANCOR_DATA" ] || export ANCOR_DATA="$root/data.json" ANCOR_OUTPUTS="$root/outputs.json"
}

create_user() {
    id -u "$user" >/dev/null 2>&1 && return
    if getent group "$user" >/dev/null; then set -- --gid "$user"; else set -- --user-group; fi
    useradd --system --create-home --shell /usr/sbin/nologin "$@" "$user"
}

# Lets the service's user reach its files and write to its volumes. A volume that has another owner may come from a host
# where the user had another id, so all its files change hands. Otherwise only those that hooks have created do.
give_files_to_user() {
    [ -n "$user" ] || return 0
    chgrp "$(id -g "$user")" "$root" && chmod g+x "$root" || return
    chown -R "$user:" "$root/work" && each_volume give_volume_to_user
}

give_volume_to_user() {
    if [ "$(stat -Lc %u "$1")" = "$(id -u "$user")" ]; then chown -R --from=0 "$user:" "$1/"; else chown -R "$user:" "$1/"; fi
}

# each_volume FUNCTION: calls it with the path of each volume, until it fails.
each_volume() {
    eval "set -- $1 $volumes"
    action=$1
    shift
    for path; do "$action" "$path" || return; done
}
